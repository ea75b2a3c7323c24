//! Ternary products with many tokens, by table look-up, for processors with no instruction for int8 dot products.
//!
//! A byte of weights covers four columns, and has 81 possible values. For 32 tokens at a time, a table holds all 81
//! signed sums of those columns as vectors of 16-bit lanes. Adding one entry to a row's sums then does the work of 128
//! multiply-adds, and many rows share the cost of the table.

use std::ops::Range;

use bytemuck::{Pod, Zeroable, bytes_of, cast, cast_slice_mut, pod_read_unaligned};
use ternion_plan::Result;

use super::format::Integer;
use super::input::{Input, SLAB_STEPS, Scaling, Slab};
use super::output::{Output, Outputs};
use crate::pool::Pool;
use crate::simd::{LANES, Line, Simd, prefetch, vectorized};
use crate::weights::{Encoding, PANEL_GROUP, Packed, Shape};

const BLOCK_TOKENS: usize = 2 * LANES;
/// With fewer panels in a task, building the tables costs more than they save.
const MIN_PANELS: usize = 32;
/// With more, the 16-bit sums would crowd the second-level cache.
const MAX_PANELS: usize = 160;
const TASKS_PER_THREAD: usize = 8;

/// The lines of each panel that one pass over the rows takes. Its tables about fill the first-level cache.
const PASS_LINES: usize = 2;
const PASS_STEPS: usize = 4 * PASS_LINES;
const ENTRIES: usize = 81;
/// The lines of a pass's tables, with room for any 16-bit offset into the last, so that look-ups need no checks.
const TABLE_LINES: usize = (PASS_STEPS - 1) * ENTRIES + (1 << 16) / size_of::<Line>() + 1;
/// How many panels ahead the weights are prefetched.
const PREFETCH_PANELS: usize = 4;

/// One number for each token of a block.
type Shorts = [i16; BLOCK_TOKENS];

/// The sums of one panel, by row and then by token.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Totals([[i32; BLOCK_TOKENS]; LANES]);

pub fn suits<S: Simd>(shape: Shape) -> bool {
    !S::HAS_DOT_PRODUCT && shape.encoding == Encoding::Ternary && shape.panels() >= MIN_PANELS
}

/// Whether this kernel would beat [`super::gemm`], which it does by about half when its blocks are full.
pub fn pays<S: Simd>(threads: usize, tokens: usize, outputs: &Outputs<'_>) -> bool {
    let blocks = tokens.div_ceil(BLOCK_TOKENS);
    suits::<S>(outputs.shape())
        && 4 * tokens >= 3 * blocks * BLOCK_TOKENS
        && blocks * outputs.groups(MIN_PANELS) >= threads
        && !outputs.has_spare_code()
}

pub fn multiply<S: Simd>(s: S, pool: &mut Pool, input: &Input<'_>, outputs: &Outputs<'_>) -> Result<()> {
    let (blocks, panels) = (input.tokens().div_ceil(BLOCK_TOKENS), outputs.shape().panels());
    let parts = (TASKS_PER_THREAD * pool.threads()).div_ceil(blocks).min(panels / MIN_PANELS);
    let task_panels = panels.div_ceil(parts.max(panels.div_ceil(MAX_PANELS))).next_multiple_of(PANEL_GROUP);
    let (groups, totals_len) = (outputs.groups(task_panels), task_panels * size_of::<Totals>() / 4);
    let scratch = [TABLE_LINES * LANES, totals_len / 2, totals_len, totals_len];
    pool.run_with_scratch(blocks * groups, scratch, |task, [tables, runs, first_totals, second_totals]| {
        let (first_token, (output, group)) = (task % blocks * BLOCK_TOKENS, outputs.group(task_panels, task / blocks));
        let tokens = first_token..input.tokens().min(first_token + BLOCK_TOKENS);
        let panels = group * task_panels..output.shape().panels().min((group + 1) * task_panels);
        let (tables, runs) = (&mut cast_slice_mut(tables)[0], &mut cast_slice_mut(runs)[..panels.len()]);
        let mut totals = [first_totals, second_totals].map(cast_slice_mut::<_, Totals>);
        for (factor, totals) in output.factors().iter().zip(&mut totals) {
            sum(s, input, &factor.matrix, (tokens.clone(), panels.start), tables, runs, totals);
        }
        // SAFETY: each token and panel is in one task's block.
        unsafe { finish(s, &output, input.scalings, tokens, panels, totals.map(|totals| &*totals)) };
    })
}

/// Fills `totals` for as many panels as `runs` has room for.
fn sum<S: Simd>(
    s: S,
    input: &Input<'_>,
    matrix: &Packed<'_>,
    (tokens, first_panel): (Range<usize>, usize),
    tables: &mut [Line; TABLE_LINES],
    runs: &mut [[Line; LANES]],
    totals: &mut [Totals],
) {
    // A token's sums cannot exceed the total magnitude of its codes, so a run lasts until that would pass 16 bits.
    let (mut reach, mut flushed) = ([0u16; BLOCK_TOKENS], false);
    runs.fill([Line::ZERO; LANES]);
    for line in (0..matrix.shape.panel_lines()).step_by(PASS_LINES) {
        let (slab, step) = (4 * line / SLAB_STEPS, 4 * line % SLAB_STEPS);
        let magnitudes = tabulate(s, &input.slab(slab)[tokens.clone()], step, tables);
        if reach.iter().zip(magnitudes).any(|(reach, more)| reach + more > i16::MAX as u16) {
            flush(s, runs, totals, flushed);
            (reach, flushed) = ([0; BLOCK_TOKENS], true);
        }
        reach.iter_mut().zip(magnitudes).for_each(|(reach, more)| *reach += more);
        add_entries(s, tables, matrix, (first_panel, line), runs);
    }
    flush(s, runs, totals, flushed);
}

/// Builds the tables of the pass that starts at `first_step`, and returns the total magnitude of each token's codes.
fn tabulate<S: Simd>(
    s: S,
    tokens: &[Slab],
    first_step: usize,
    tables: &mut [Line; TABLE_LINES],
) -> [u16; BLOCK_TOKENS] {
    vectorized!(s, {
        let mut words = [[0; BLOCK_TOKENS]; PASS_STEPS];
        for (token, slab) in (0..BLOCK_TOKENS).zip(tokens) {
            for (words, &word) in words.iter_mut().zip(&slab[first_step..][..PASS_STEPS]) {
                words[token] = word;
            }
        }
        let mut magnitudes = [0; BLOCK_TOKENS];
        for (index, table) in tables.as_chunks_mut::<ENTRIES>().0[..PASS_STEPS].iter_mut().enumerate() {
            // Byte `j` of a line's word has a code from byte `j` of each of the line's four steps.
            let (steps, shift) = (&words[index / 4 * 4..][..4], index % 4 * 8);
            let mut columns = [Shorts::zeroed(); 4];
            for (column, words) in columns.iter_mut().zip(steps) {
                for token in 0..BLOCK_TOKENS {
                    column[token] = ((words[token] >> shift) as i8).into();
                    magnitudes[token] += column[token].unsigned_abs();
                }
            }
            let [a, b, c, d]: [S::Words; 4] = cast(columns);
            let (lows, highs) = (signed_sums(s, a, b), signed_sums(s, c, d));
            for (entries, high) in table.as_chunks_mut::<9>().0.iter_mut().zip(highs) {
                for (entry, low) in entries.iter_mut().zip(lows) {
                    *entry = cast(s.add_shorts(high, low));
                }
            }
        }
        magnitudes
    })
}

/// Entry `i + 3 * j` is `(i - 1) * a + (j - 1) * b`.
#[inline(always)]
fn signed_sums<S: Simd>(s: S, a: S::Words, b: S::Words) -> [S::Words; 9] {
    let zero = S::Words::zeroed();
    let (minus_a, minus_b) = (s.sub_shorts(zero, a), s.sub_shorts(zero, b));
    let (sum, difference) = (s.add_shorts(a, b), s.sub_shorts(a, b));
    [s.sub_shorts(zero, sum), minus_b, difference, minus_a, zero, a, s.sub_shorts(b, a), b, sum]
}

/// Adds to each row's run the entries that its weights pick in the pass that starts at `line`.
fn add_entries<S: Simd>(
    s: S,
    tables: &[Line; TABLE_LINES],
    matrix: &Packed<'_>,
    (first_panel, line): (usize, usize),
    runs: &mut [[Line; LANES]],
) {
    vectorized!(s, {
        let bytes = bytes_of(tables);
        for (panel, runs) in (first_panel..).zip(runs) {
            let lines = &matrix.panel(panel)[line..];
            // Past the last line the input is zero, so that every entry is.
            let mut offsets = [[0u16; 4 * LANES]; PASS_LINES];
            for (offsets, codes) in offsets.iter_mut().zip(lines) {
                prefetch(std::ptr::from_ref(codes).wrapping_add(PREFETCH_PANELS * matrix.shape.panel_lines()));
                let mut indices = codes.0;
                indices.iter_mut().for_each(|codes| *codes = base_three(*codes));
                for (offset, index) in offsets.iter_mut().zip(cast::<_, [u8; 4 * LANES]>(indices)) {
                    *offset = u16::from(index) * size_of::<Line>() as u16;
                }
            }
            // Loads are the bottleneck, so each fetches four offsets.
            let offsets: [[u64; LANES]; PASS_LINES] = cast(offsets);
            for (row, run) in runs.iter_mut().enumerate() {
                let mut sums: S::Words = cast(*run);
                for table in 0..PASS_STEPS {
                    let offset = usize::from((offsets[table / 4][row] >> (table % 4 * 16)) as u16);
                    let entry = &bytes[table * ENTRIES * size_of::<Line>() + offset..][..size_of::<Line>()];
                    sums = s.add_shorts(sums, pod_read_unaligned(entry));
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
fn flush<S: Simd>(s: S, runs: &mut [[Line; LANES]], totals: &mut [Totals], again: bool) {
    vectorized!(s, {
        for (runs, totals) in runs.iter_mut().zip(totals) {
            for (run, totals) in runs.iter_mut().zip(&mut totals.0) {
                let (mut sums, shorts): (_, Shorts) = (if again { *totals } else { [0; BLOCK_TOKENS] }, cast(*run));
                for token in 0..BLOCK_TOKENS {
                    sums[token] = sums[token].wrapping_add(shorts[token].into());
                }
                (*totals, *run) = (sums, Line::ZERO);
            }
        }
    })
}

/// # Safety
/// No other thread may be working on the same tokens and panels.
unsafe fn finish<S: Simd>(
    s: S,
    output: &Output<'_>,
    scalings: &[Scaling],
    tokens: Range<usize>,
    panels: Range<usize>,
    totals: [&[Totals]; 2],
) {
    vectorized!(s, {
        let mut by_token = [[Line::ZERO; BLOCK_TOKENS]; 2];
        for (index, panel) in panels.enumerate() {
            for (totals, by_token) in totals.iter().zip(&mut by_token).take(output.factors().len()) {
                for (row, totals) in totals[index].0.iter().enumerate() {
                    for (line, &total) in by_token.iter_mut().zip(totals) {
                        line.0[row] = total as u32;
                    }
                }
            }
            for (t, token) in tokens.clone().enumerate() {
                let sums = [&by_token[0][t], &by_token[1][t]];
                // SAFETY: the caller vouches for the token and the panel.
                unsafe { output.finish::<S, Integer>(s, (token, scalings[token]), panel, sums) };
            }
        }
    })
}
