//! Weights with no scales among their columns: ternary and bf16. Four tiles hold the sums of 32 tokens and two panels. A decoded *stretch* of the panels stays in the
//! first-level cache, while the tokens stream past it from the second.

use std::ops::Range;

use bytemuck::cast;
use ternion_plan::Result;

use super::Lookahead;
use crate::kernels::linear::format::{Format, Math};
use crate::kernels::linear::gemm::blocked;
use crate::kernels::linear::input::{Coding, Input, InputRows, SLAB_STEPS, Slab};
use crate::kernels::linear::output::Outputs;
use crate::pool::Pool;
use crate::simd::{Amx, Line, Simd, TILE_ROWS, Tiles, vectorized};
use crate::weights::Packed;
use crate::workspace::Workspace;

const P: usize = 2;
const PASS_TOKENS: usize = 2 * TILE_ROWS;
/// Both panels' take 24 KB of the first-level cache's 48.
const STRETCH_STEPS: usize = 3 * SLAB_STEPS;
/// How much of the input a block may take. This is a third of the second-level cache, which two threads may share.
const BLOCK_BYTES: usize = 680 << 10;

/// Each tile of weights is a run of steps.
type Stretch = [[[Line; TILE_ROWS]; STRETCH_STEPS / TILE_ROWS]; P];

pub fn multiply<F: Format>(
    amx: Amx,
    pool: &mut Pool,
    workspace: &mut Workspace,
    (source, coding): (InputRows<'_>, Coding),
    outputs: &Outputs<'_>,
) -> Result<()> {
    let input = &Input::prepare(amx.simd(), pool, workspace, source, coding)?;
    let most_tokens = (BLOCK_BYTES / (outputs.shape().cols * coding.bytes()).max(1))
        .clamp(2 * PASS_TOKENS, 8 * PASS_TOKENS)
        / PASS_TOKENS
        * PASS_TOKENS;
    let blocks = outputs.token_blocks(most_tokens, PASS_TOKENS);
    blocked::<_, F::Math, Stretch, P>(
        amx.simd(),
        pool,
        input.scalings,
        outputs,
        blocks,
        &|matrix, block, stretch, sums| sum::<F>(amx, input, matrix, block, stretch, sums),
    )
}

fn sum<F: Format>(
    amx: Amx,
    input: &Input<'_>,
    matrix: &Packed<'_>,
    [tokens, panels]: [Range<usize>; 2],
    stretch: &mut Stretch,
    sums: &mut [[Line; P]],
) {
    let mut tiles = amx.tiles();
    let panel_lines = matrix.shape.panel_lines();
    // With one pass the sums never leave their tiles, so short stretches cost nothing, and keep reads of memory even.
    let is_one_pass = tokens.len() <= PASS_TOKENS;
    let slabs = if is_one_pass { 1 } else { STRETCH_STEPS / SLAB_STEPS };
    let lines = slabs * SLAB_STEPS / F::STEPS;
    for (first, sums) in panels.step_by(P).zip(sums.chunks_mut(tokens.len())) {
        let panels = [matrix.panel(first), matrix.panel(first + 1)];
        for start in (0..panel_lines).step_by(lines) {
            let end = panel_lines.min(start + lines);
            decode::<_, F>(amx.simd(), panels.map(|panel| &panel[start..end]), stretch);
            let runs = ((end - start) * F::STEPS).div_ceil(TILE_ROWS);
            let mut lookahead = Lookahead::new(panels, end, lines, runs * tokens.len().div_ceil(PASS_TOKENS));
            let moves = [start == 0, end == panel_lines].map(|is_end| is_end || !is_one_pass);
            for (token, sums) in tokens.clone().step_by(PASS_TOKENS).zip(sums.chunks_mut(PASS_TOKENS)) {
                let slab = |index| &input.slab(start / lines * slabs + index)[token..];
                pass::<F>(&mut tiles, slab, stretch, runs, sums, moves, &mut lookahead);
            }
        }
    }
}

fn decode<S: Simd, F: Format>(s: S, panels: [&[Line]; P], stretch: &mut Stretch) {
    vectorized!(s, {
        for (lines, decoded) in panels.into_iter().zip(stretch) {
            let (steps, decoded) = (lines.len() * F::STEPS, decoded.as_flattened_mut());
            // Past the last line the input is zero, but zero times a leftover NaN would still count.
            decoded[steps..steps.next_multiple_of(TILE_ROWS)].fill(Line::ZERO);
            for (line, decoded) in lines.iter().zip(decoded.chunks_exact_mut(F::STEPS)) {
                for (step, decoded) in decoded.iter_mut().enumerate() {
                    *decoded = cast(F::decode(s, line, step));
                }
            }
        }
    })
}

/// # Safety
/// As for [`Tiles::dot`].
#[inline(always)]
unsafe fn dot<F: Format, const SUMS: u8, const X: u8, const WEIGHTS: u8>(tiles: &mut Tiles) {
    // SAFETY: the caller vouches for it.
    unsafe { if F::Math::INTEGER { tiles.dot::<SUMS, X, WEIGHTS>() } else { tiles.dot_pairs::<SUMS, X, WEIGHTS>() } }
}

/// Adds the first `runs` of a stretch to the sums of up to 32 tokens. `slab` gives each of its slabs, from the first of them.
/// Unless it `loads` and `stores` the sums, they stay in the tiles.
fn pass<'a, F: Format>(
    tiles: &mut Tiles,
    slab: impl Fn(usize) -> &'a [Slab],
    stretch: &Stretch,
    runs: usize,
    sums: &mut [[Line; P]],
    [loads, stores]: [bool; 2],
    lookahead: &mut Lookahead<P>,
) {
    const SLAB_RUNS: usize = SLAB_STEPS / TILE_ROWS;
    const LINE: usize = size_of::<Line>();
    let count = sums.len();
    let sums = sums.as_mut_ptr().cast::<Line>();
    let [early, late, weights] =
        [count.min(TILE_ROWS), count.saturating_sub(TILE_ROWS), TILE_ROWS].map(|rows| (rows, LINE));
    tiles.shape([early, early, late, late, early, late, weights, weights]);
    let has_late = count > TILE_ROWS;
    // SAFETY: the tiles of sums and of tokens have a row for each of `count` tokens, which both slices hold, and the
    // late ones are used only if they have any. A run is one line of a slab, and fills a tile of weights.
    unsafe {
        if loads {
            tiles.stream::<0>(sums, P * LINE);
            tiles.stream::<1>(sums.add(1), P * LINE);
        }
        if loads && has_late {
            tiles.stream::<2>(sums.add(P * TILE_ROWS), P * LINE);
            tiles.stream::<3>(sums.add(P * TILE_ROWS + 1), P * LINE);
        }
        for index in 0..runs.div_ceil(SLAB_RUNS) {
            let slab = slab(index)[..count].as_ptr();
            for run in index * SLAB_RUNS..runs.min((index + 1) * SLAB_RUNS) {
                let x = slab.byte_add(run % SLAB_RUNS * LINE);
                tiles.stream::<4>(x, size_of::<Slab>());
                tiles.load::<6>(&raw const stretch[0][run], LINE);
                dot::<F, 0, 4, 6>(tiles);
                tiles.load::<7>(&raw const stretch[1][run], LINE);
                dot::<F, 1, 4, 7>(tiles);
                if has_late {
                    tiles.stream::<5>(x.add(TILE_ROWS), size_of::<Slab>());
                    dot::<F, 2, 5, 6>(tiles);
                    dot::<F, 3, 5, 7>(tiles);
                }
                lookahead.turn();
            }
        }
        if stores {
            tiles.store::<0>(sums, P * LINE);
            tiles.store::<1>(sums.add(1), P * LINE);
        }
        if stores && has_late {
            tiles.store::<2>(sums.add(P * TILE_ROWS), P * LINE);
            tiles.store::<3>(sums.add(P * TILE_ROWS + 1), P * LINE);
        }
    }
}
