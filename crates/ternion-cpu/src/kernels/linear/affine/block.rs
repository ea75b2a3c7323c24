//! Products with affine weights that are first decoded to bytes, a block of 256 columns at a time. A block stays in the first-level
//! cache while all of a task's tokens run over it.

use std::array::from_fn;
use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast};
use ternion_plan::{Affine, Result, RowClass};

use super::codes::Septets;
use super::input::{Input, Run};
use super::tile::add_digit;
use super::{TIGHT_TILE_TOKENS, TILE_TOKENS};
use crate::kernels::linear::format::Float;
use crate::kernels::linear::gemm::{BLOCK_TOKENS, blocked};
use crate::kernels::linear::output::Outputs;
use crate::pool::Pool;
use crate::simd::{Line, Simd, VectorMath, vectorized};
use crate::weights::Packed;
use crate::weights::affine::{RUN_COLUMNS, RUN_STEPS, span_lines};

pub const BLOCK_RUNS: usize = Affine::BLOCK / RUN_COLUMNS;
/// Here a *group* is the columns whose dot products are scaled together: a run, or for some formats half of one.
pub const MAX_GROUPS: usize = 2 * BLOCK_RUNS;

/// One panel's weights for a block.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Decoded {
    pub codes: [[Line; RUN_STEPS]; BLOCK_RUNS],
    /// By group, as are the biases.
    pub scales: [Line; MAX_GROUPS],
    pub biases: [Line; MAX_GROUPS],
}

/// Takes the lines of up to a block.
pub type Decode<S> = fn(S, Affine, &[Line], &mut Decoded);

/// The format must decode to codes of seven bits, and its groups must be no longer than a run.
pub fn multiply<S: Simd>(
    s: S,
    pool: &mut Pool,
    input: &Input<'_>,
    format: (Affine, Decode<S>),
    outputs: &Outputs<'_>,
) -> Result<()> {
    let blocks = outputs.token_blocks(BLOCK_TOKENS, TILE_TOKENS);
    // One panel after another makes one stream, while two share their loads of many tokens.
    if const { S::ROOMY } && RowClass::of(outputs.token_counts().max().unwrap_or(0)) == RowClass::Many {
        blocked::<S, Float, _, 2>(s, pool, input.scalings, outputs, blocks, &|matrix, block, decoded, sums| {
            sum(s, input, (format, matrix), block, decoded, sums)
        })
    } else {
        blocked::<S, Float, _, 1>(s, pool, input.scalings, outputs, blocks, &|matrix, block, decoded, sums| {
            sum(s, input, (format, matrix), block, decoded, sums)
        })
    }
}

fn sum<S: Simd, const P: usize>(
    s: S,
    input: &Input<'_>,
    ((affine, decode), matrix): ((Affine, Decode<S>), &Packed<'_>),
    [tokens, panels]: [Range<usize>; 2],
    decoded: &mut [Decoded; P],
    sums: &mut [[Line; P]],
) {
    let (panel_lines, block_lines) = (matrix.shape.panel_lines(), Affine::BLOCK / affine.span() * span_lines(affine));
    let sweep = if affine.unit_groups() == 1 { sweep::<S, 1, P> } else { sweep::<S, 2, P> };
    for (first, sums) in panels.step_by(P).zip(sums.chunks_mut(tokens.len())) {
        for (block, start) in (0..panel_lines).step_by(block_lines).enumerate() {
            for (panel, decoded) in (first..).zip(&mut *decoded) {
                decode(s, affine, &matrix.panel(panel)[start..panel_lines.min(start + block_lines)], decoded);
            }
            sweep(s, input, [tokens.start, block * BLOCK_RUNS], decoded, sums);
        }
    }
}

/// Runs the tokens from `token` on over the block that starts at `run`.
fn sweep<S: Simd, const GROUPS: usize, const P: usize>(
    s: S,
    input: &Input<'_>,
    [mut token, run]: [usize; 2],
    decoded: &[Decoded; P],
    mut sums: &mut [[Line; P]],
) {
    macro_rules! tiles_of {
        ($tokens:expr) => {
            while let Some(tile) = sums.split_off_mut(..$tokens) {
                let x = from_fn(|t| &input.token(token + t)[run..]);
                add_tile::<S, GROUPS, P, $tokens>(s, decoded, x, tile.try_into().expect("it has so many"));
                token += $tokens;
            }
        };
    }
    if const { S::ROOMY } {
        tiles_of!(TILE_TOKENS);
    }
    tiles_of!(TIGHT_TILE_TOKENS);
    tiles_of!(2);
    tiles_of!(1);
}

fn add_tile<S: Simd, const GROUPS: usize, const P: usize, const T: usize>(
    s: S,
    weights: &[Decoded; P],
    x: [&[Run]; T],
    stored: &mut [[Line; P]; T],
) {
    let runs = x[0].len().min(BLOCK_RUNS);
    let x = x.map(|token| &token[..runs]);
    vectorized!(s, {
        let mut sums = [[s.zero(); P]; T];
        for at in 0..T * P {
            sums[at / P][at % P] = cast(stored[at / P][at % P]);
        }
        for run in 0..runs {
            let (codes, x): ([&[Line]; P], [&[Run]; T]) =
                (from_fn(|p| &weights[p].codes[run][..]), from_fn(|t| &x[t][run..=run]));
            macro_rules! add_group {
                ($half:literal) => {{
                    let (mut dots, steps) = ([[Line::ZERO; P]; T], RUN_STEPS / GROUPS);
                    add_digit::<S, Septets, P, T>(
                        s,
                        codes,
                        x,
                        &($half * steps..($half + 1) * steps),
                        (0, 7),
                        &mut dots,
                    );
                    for p in 0..P {
                        let [scales, biases]: [S::Floats; 2] =
                            cast([weights[p].scales[run * GROUPS + $half], weights[p].biases[run * GROUPS + $half]]);
                        for t in 0..T {
                            let biased = s.mul_add(biases, s.splat(x[t][0].totals[$half]), sums[t][p]);
                            sums[t][p] =
                                s.mul_add(s.to_floats(cast(dots[t][p])), scales * s.splat(x[t][0].step), biased);
                        }
                    }
                }};
            }
            add_group!(0);
            if GROUPS == 2 {
                add_group!(1);
            }
        }
        for at in 0..T * P {
            stored[at / P][at % P] = cast(sums[at / P][at % P]);
        }
    })
}
