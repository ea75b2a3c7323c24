//! Ternary weights. Four tiles hold the sums of 32 tokens and two panels. A decoded *stretch* of the panels stays in the
//! first-level cache, while the tokens stream past it from the second.

use std::ops::Range;

use bytemuck::cast;
use ternion_plan::Result;

use super::Lookahead;
use crate::kernels::linear::format::{Format, Integer, TernaryByInt8};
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

pub fn multiply(
    amx: Amx,
    pool: &mut Pool,
    workspace: &mut Workspace,
    source: InputRows<'_>,
    outputs: &Outputs<'_>,
) -> Result<()> {
    let input = &Input::prepare(amx.simd(), pool, workspace, source, Coding::Int8)?;
    let most_tokens =
        (BLOCK_BYTES / outputs.shape().cols.max(1)).clamp(2 * PASS_TOKENS, 8 * PASS_TOKENS) / PASS_TOKENS * PASS_TOKENS;
    let blocks = outputs.token_blocks(most_tokens, PASS_TOKENS);
    blocked::<_, Integer, Stretch, P>(
        amx.simd(),
        pool,
        input.scalings,
        outputs,
        blocks,
        &|matrix, block, stretch, sums| sum(amx, input, matrix, block, stretch, sums),
    )
}

fn sum(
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
    let lines = slabs * SLAB_STEPS / TernaryByInt8::STEPS;
    for (first, sums) in panels.step_by(P).zip(sums.chunks_mut(tokens.len())) {
        let panels = [matrix.panel(first), matrix.panel(first + 1)];
        for start in (0..panel_lines).step_by(lines) {
            let end = panel_lines.min(start + lines);
            decode(amx.simd(), panels.map(|panel| &panel[start..end]), stretch);
            // Past the last line the input is zero, so what the stretch holds there does not count.
            let runs = ((end - start) * TernaryByInt8::STEPS).div_ceil(TILE_ROWS);
            let mut lookahead = Lookahead::new(panels, end, lines, runs * tokens.len().div_ceil(PASS_TOKENS));
            let moves = [start == 0, end == panel_lines].map(|is_end| is_end || !is_one_pass);
            for (token, sums) in tokens.clone().step_by(PASS_TOKENS).zip(sums.chunks_mut(PASS_TOKENS)) {
                let slab = |index| &input.slab(start / lines * slabs + index)[token..];
                pass(&mut tiles, slab, stretch, runs, sums, moves, &mut lookahead);
            }
        }
    }
}

fn decode<S: Simd>(s: S, panels: [&[Line]; P], stretch: &mut Stretch) {
    vectorized!(s, {
        for (lines, decoded) in panels.into_iter().zip(stretch) {
            for (line, decoded) in
                lines.iter().zip(decoded.as_flattened_mut().as_chunks_mut::<{ TernaryByInt8::STEPS }>().0)
            {
                for (step, decoded) in decoded.iter_mut().enumerate() {
                    *decoded = cast(TernaryByInt8::decode(s, line, step));
                }
            }
        }
    })
}

/// Adds the first `runs` of a stretch to the sums of up to 32 tokens. `slab` gives each of its slabs, from the first of them.
/// Unless it `loads` and `stores` the sums, they stay in the tiles.
fn pass<'a>(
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
                tiles.dot::<0, 4, 6>();
                tiles.load::<7>(&raw const stretch[1][run], LINE);
                tiles.dot::<1, 4, 7>();
                if has_late {
                    tiles.stream::<5>(x.add(TILE_ROWS), size_of::<Slab>());
                    tiles.dot::<2, 5, 6>();
                    tiles.dot::<3, 5, 7>();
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
