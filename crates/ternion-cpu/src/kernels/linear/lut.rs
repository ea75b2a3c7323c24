//! Ternary products with many tokens, by table look-up, for processors with no instruction for int8 dot products.
//!
//! A byte of weights covers four columns, and has 81 possible values. For a *block* of `N` tokens, a table holds all 81
//! signed sums of those columns in 16-bit lanes. With 32 tokens, adding one entry to a row's sums then does the work of
//! 128 multiply-adds, and many rows share the cost of the table. With 16, a vector holds two tables or two rows.

use std::ops::Range;

use bytemuck::{Zeroable, bytes_of, cast, cast_mut, cast_slice_mut};
use ternion_plan::Result;

use super::format::Integer;
use super::input::{Input, SLAB_STEPS, Slab};
use super::output::{Output, Outputs};
use crate::pool::Pool;
use crate::simd::{LANES, Line, Simd, align_spills, prefetch, prefetch_early, vectorized};
use crate::weights::{Encoding, MatrixShape, PANEL_GROUP, Packed};

/// The 16-bit lanes in a vector, and the tokens in a whole block.
const SHORTS: usize = 2 * LANES;
/// Building a task's tables takes as long as using them for this many panels.
const TABLE_PANELS: usize = 12;
/// With more in a task, the 16-bit sums would crowd the second-level cache.
const MAX_PANELS: usize = 160;
/// How much longer [`super::gemm`] takes than the look-ups do.
const GAIN: f32 = 1.7;

/// The lines of each panel that one pass over the rows takes. Its tables about fill the first-level cache.
const PASS_LINES: usize = 2;
const PASS_STEPS: usize = 4 * PASS_LINES;
const ENTRIES: usize = 81;
/// The lines of a pass's tables, with room for any 16-bit offset into the last, so that look-ups need no checks.
const TABLE_LINES: usize = (PASS_STEPS - 1) * ENTRIES + (1 << 16) / size_of::<Line>() + 1;
/// How many panels ahead the weights are brought to the first-level cache. They reach the second a pass ahead.
const PREFETCH_PANELS: usize = 4;

type Shorts = [i16; SHORTS];
type Tables = [Line; TABLE_LINES];
/// The 16-bit sums of one panel, by row and then by token.
type Runs<const N: usize> = [[i16; N]; LANES];
/// Likewise in full.
type Totals<const N: usize> = [[i32; N]; LANES];

pub fn suits<S: Simd>(shape: MatrixShape) -> bool {
    !S::HAS_DOT_PRODUCT && shape.encoding == Encoding::Ternary && shape.panels() > 2 * TABLE_PANELS
}

/// How many panels to put in a task, unless [`super::gemm`] would be faster. Large tasks share their tables among more
/// rows, and small ones keep more threads busy to the end.
pub fn task_panels<S: Simd>(threads: usize, tokens: usize, outputs: &Outputs<'_>) -> Option<usize> {
    if !suits::<S>(outputs.shape()) || outputs.has_spare_code() {
        return None;
    }
    let blocks = tokens.div_ceil(SHORTS);
    let lanes = tokens.next_multiple_of(LANES);
    // Times are in panels for one token. Threads are never quite in step, and the last ends about half a task late.
    let time = |panels: usize| {
        let rounds = (blocks * outputs.groups(panels)).div_ceil(threads) as f32 + if threads > 1 { 0.5 } else { 0.0 };
        rounds * (panels + TABLE_PANELS) as f32 * lanes as f32 / blocks as f32
    };
    let choices = (PANEL_GROUP..=outputs.shape().panels().min(MAX_PANELS)).step_by(PANEL_GROUP);
    let (panels, time) = choices.map(|panels| (panels, time(panels))).min_by(|a, b| a.1.total_cmp(&b.1))?;
    (time < GAIN * (tokens * outputs.groups(1)) as f32 / threads as f32).then_some(panels)
}

pub fn multiply<S: Simd>(
    s: S,
    pool: &mut Pool,
    input: &Input<'_>,
    outputs: &Outputs<'_>,
    task_panels: usize,
) -> Result<()> {
    let blocks = input.tokens().div_ceil(SHORTS);
    let totals_len = task_panels * size_of::<Totals<SHORTS>>() / 4;
    let scratch = [TABLE_LINES * LANES, totals_len / 2, totals_len, totals_len];
    pool.run_with_scratch(blocks * outputs.groups(task_panels), scratch, |task, scratch| {
        let (first_token, (output, group)) = (task % blocks * SHORTS, outputs.group(task_panels, task / blocks));
        let tokens = first_token..input.tokens().min(first_token + SHORTS);
        let panels = group * task_panels..output.shape().panels().min((group + 1) * task_panels);
        let multiply = if tokens.len() > LANES { multiply_block::<S, SHORTS> } else { multiply_block::<S, LANES> };
        // SAFETY: each token and panel is in one task's block.
        unsafe { multiply(s, input, &output, [tokens, panels], scratch) };
    })
}

/// # Safety
/// No other thread may be working on the same tokens and panels.
unsafe fn multiply_block<S: Simd, const N: usize>(
    s: S,
    input: &Input<'_>,
    output: &Output<'_>,
    [tokens, panels]: [Range<usize>; 2],
    [tables, runs, first_totals, second_totals]: [&mut [f32]; 4],
) {
    let tables = &mut cast_slice_mut(tables)[0];
    let runs = &mut cast_slice_mut(runs)[..panels.len()];
    let mut totals = [first_totals, second_totals].map(cast_slice_mut::<_, Totals<N>>);
    for (factor, totals) in output.factors().iter().zip(&mut totals) {
        sum(s, input, &factor.matrix, (tokens.clone(), panels.start), tables, runs, totals);
    }
    vectorized!(s, {
        let mut by_token = [[Line::ZERO; N]; 2];
        for (index, panel) in panels.enumerate() {
            for (totals, by_token) in totals.iter().zip(&mut by_token).take(output.factors().len()) {
                for (row, totals) in totals[index].iter().enumerate() {
                    for (line, &total) in by_token.iter_mut().zip(totals) {
                        line.0[row] = total as u32;
                    }
                }
            }
            for (t, token) in tokens.clone().enumerate() {
                let token = (token, input.scalings[token]);
                let sums = [&by_token[0][t], &by_token[1][t]];
                // SAFETY: the caller vouches for the token and the panel.
                unsafe { output.finish::<S, Integer>(s, token, panel, sums) };
            }
        }
    })
}

/// Fills `totals` for as many panels as `runs` has room for.
fn sum<S: Simd, const N: usize>(
    s: S,
    input: &Input<'_>,
    matrix: &Packed<'_>,
    (tokens, first_panel): (Range<usize>, usize),
    tables: &mut Tables,
    runs: &mut [Runs<N>],
    totals: &mut [Totals<N>],
) {
    // A token's sums cannot exceed the total magnitude of its codes, so a run lasts until that would pass 16 bits.
    let (mut reach, mut flushed) = ([0u16; N], false);
    runs.fill(Zeroable::zeroed());
    for line in (0..matrix.shape.panel_lines()).step_by(PASS_LINES) {
        let slab = 4 * line / SLAB_STEPS;
        let step = 4 * line % SLAB_STEPS;
        let magnitudes = tabulate::<S, N>(s, &input.slab(slab)[tokens.clone()], step, tables);
        if reach.iter().zip(magnitudes).any(|(reach, more)| reach + more > i16::MAX as u16) {
            flush(s, runs, totals, flushed);
            (reach, flushed) = ([0; N], true);
        }
        reach.iter_mut().zip(magnitudes).for_each(|(reach, more)| *reach += more);
        add_entries(s, tables, matrix, (first_panel, line), runs);
    }
    flush(s, runs, totals, flushed);
}

/// How many of a pass's tables lie end to end. Any others are in the upper halves of the same lines.
const fn stacked_tables(tokens: usize) -> usize {
    PASS_STEPS * tokens / SHORTS
}

/// Builds the tables of the pass that starts at `first_step`, and returns the total magnitude of each token's codes.
fn tabulate<S: Simd, const N: usize>(s: S, tokens: &[Slab], first_step: usize, tables: &mut Tables) -> [u16; N] {
    vectorized!(s, {
        let (mut words, stacked) = ([[0; SHORTS]; PASS_STEPS], stacked_tables(N));
        for (token, slab) in (0..N).zip(tokens) {
            for (step, &word) in slab[first_step..][..PASS_STEPS].iter().enumerate() {
                words[step % stacked][step / stacked * N + token] = word;
            }
        }
        let mut magnitudes = [0; SHORTS];
        for (index, table) in tables.as_chunks_mut::<ENTRIES>().0[..stacked].iter_mut().enumerate() {
            // Byte `j` of a line's word has a code from byte `j` of each of the line's four steps.
            let steps = &words[index / 4 * 4..][..4];
            let shift = index % 4 * 8;
            let mut columns = [Shorts::zeroed(); 4];
            for (column, words) in columns.iter_mut().zip(steps) {
                for lane in 0..SHORTS {
                    column[lane] = ((words[lane] >> shift) as i8).into();
                    magnitudes[lane] += column[lane].unsigned_abs();
                }
            }
            let [a, b, c, d]: [S::Words; 4] = cast(columns);
            let lows = signed_sums(s, a, b);
            let highs = signed_sums(s, c, d);
            for (entries, high) in table.as_chunks_mut::<9>().0.iter_mut().zip(highs) {
                for (entry, low) in entries.iter_mut().zip(lows) {
                    *entry = cast(s.add_shorts(high, low));
                }
            }
        }
        let mut by_token = [0; N];
        for lane in 0..SHORTS {
            by_token[lane % N] += magnitudes[lane];
        }
        by_token
    })
}

/// Entry `i + 3 * j` is `(i - 1) * a + (j - 1) * b`.
#[inline(always)]
fn signed_sums<S: Simd>(s: S, a: S::Words, b: S::Words) -> [S::Words; 9] {
    let zero = S::Words::zeroed();
    let minus_a = s.sub_shorts(zero, a);
    let minus_b = s.sub_shorts(zero, b);
    let sum = s.add_shorts(a, b);
    let difference = s.sub_shorts(a, b);
    [s.sub_shorts(zero, sum), minus_b, difference, minus_a, zero, a, s.sub_shorts(b, a), b, sum]
}

/// Adds to each row's run the entries that its weights pick in the pass that starts at `line`.
fn add_entries<S: Simd, const N: usize>(
    s: S,
    tables: &Tables,
    matrix: &Packed<'_>,
    (first_panel, line): (usize, usize),
    runs: &mut [Runs<N>],
) {
    vectorized!(s, {
        align_spills();
        let (bytes, stacked, entry_len) = (bytes_of(tables), stacked_tables(N), size_of::<[i16; N]>());
        for (panel, runs) in (first_panel..).zip(runs) {
            let panel = matrix.panel(panel);
            // Past the last line the input is zero, so that every entry is.
            let mut offsets = [[Line::ZERO; 2]; PASS_LINES];
            for (offsets, codes) in offsets.iter_mut().zip(&panel[line..]) {
                prefetch(std::ptr::from_ref(codes).wrapping_add(PREFETCH_PANELS * panel.len()));
                prefetch_early(std::ptr::from_ref(codes).wrapping_add(PASS_LINES));
                let offsets: &mut [u16; 4 * LANES] = cast_mut(offsets);
                let mut indices = codes.0;
                indices.iter_mut().for_each(|codes| *codes = base_three(*codes));
                for (offset, index) in offsets.iter_mut().zip(cast::<_, [u8; 4 * LANES]>(indices)) {
                    *offset = u16::from(index) * size_of::<Line>() as u16;
                }
            }
            // Loads are the bottleneck, so each fetches four offsets.
            let offsets: [[u64; LANES]; PASS_LINES] = cast(offsets);
            for (index, run) in runs.as_flattened_mut().as_chunks_mut::<SHORTS>().0.iter_mut().enumerate() {
                let mut sums: S::Words = cast(*run);
                for table in 0..PASS_STEPS {
                    let start = table % stacked * ENTRIES * size_of::<Line>() + table / stacked * entry_len;
                    let mut entries = [0u8; size_of::<Line>()];
                    for part in 0..SHORTS / N {
                        let offset = (offsets[table / 4][index * (SHORTS / N) + part] >> (table % 4 * 16)) as u16;
                        let entry = &bytes[start + usize::from(offset)..][..entry_len];
                        entries[part * entry_len..][..entry_len].copy_from_slice(entry);
                    }
                    sums = s.add_shorts(sums, cast(entries));
                }
                *run = cast(sums);
            }
        }
    })
}

/// Reads the four codes in each byte as the digits of a number in base three.
#[inline(always)]
fn base_three(codes: u32) -> u32 {
    let base_nine = codes.wrapping_sub(codes >> 2 & 0x3333_3333);
    base_nine.wrapping_sub((base_nine >> 4 & 0x0f0f_0f0f) * (16 - 9))
}

/// Empties the runs into `totals`, on top of what is there if `again`.
fn flush<S: Simd, const N: usize>(s: S, runs: &mut [Runs<N>], totals: &mut [Totals<N>], again: bool) {
    vectorized!(s, {
        for (run, totals) in runs.as_flattened_mut().iter_mut().zip(totals.as_flattened_mut()) {
            let mut sums = if again { *totals } else { [0; N] };
            for token in 0..N {
                sums[token] = sums[token].wrapping_add(run[token].into());
            }
            (*totals, *run) = (sums, [0; N]);
        }
    })
}
