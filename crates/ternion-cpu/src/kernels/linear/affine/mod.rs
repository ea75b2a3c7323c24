//! Products with affine weights, for any number of tokens.
//!
//! The [`input`] is int8 with a step for each run of 32 columns. A [`tile`] takes a run's integer dot products and
//! adds them, scaled, to float sums. It decodes the weights in registers, so one kernel streams them for a single token
//! and runs many tokens over them while they stay in the second-level cache. NVFP4 and the [lattices](symmetric) take
//! longer to decode, so that is done [a block at a time](block).

pub mod block;
pub mod codes;
pub mod input;
pub mod symmetric;
pub mod tile;

use std::ops::Range;

use bytemuck::cast;
use ternion_plan::{Affine, Form, Result, RowClass};

pub use self::input::rounding_of_input;

use self::codes::{Codes, Septets, with_codes};
use self::input::Input;
use super::format::Float;
use super::input::{InputRows, Scaling};
use super::output::{MAX_FACTORS, Output, Outputs};
use super::streams::{Breadth, Groups, for_groups, groups_per_task};
use crate::pool::Pool;
use crate::simd::{Line, Simd, align_spills, vectorized};
use crate::weights::PANEL_GROUP;
use crate::workspace::Workspace;

/// With two panels, the integer and the float sums take 24 of AVX-512's 32 registers.
const TILE_TOKENS: usize = 6;
/// With one panel, the integer sums take 8 of AVX2's 16. Twelve would leave too few for decoding.
const TIGHT_TILE_TOKENS: usize = 4;
/// Enough that fetching a task's weights costs little beside using them.
const BLOCK_TOKENS: usize = 24 * TILE_TOKENS;

/// By token and then by panel.
type Sums = [[Line; PANEL_GROUP]; TILE_TOKENS];
/// Takes panels and the first token.
type Kernel<S> = fn(S, Affine, &[&[Line]], &Input<'_>, usize, &mut Sums);

pub fn name(affine: Affine) -> String {
    match affine.form {
        Form::Plain | Form::ZeroPoint | Form::Trits | Form::Centred => format!("affine{}", affine.bits),
        Form::Nested(_) => format!("nested{}", affine.bits),
        Form::Iq4Nl | Form::Iq4Xs | Form::Mxfp4 => "tabled".into(),
        Form::Nvfp4 | Form::Lattice(_) => affine.to_string(),
    }
}

pub fn multiply<S: Simd>(
    s: S,
    pool: &mut Pool,
    workspace: &mut Workspace,
    source: InputRows<'_>,
    affine: Affine,
    outputs: &Outputs<'_>,
) -> Result<()> {
    let input = &Input::prepare(s, pool, workspace, source, affine)?;
    if let Some(decode) = symmetric::decoder(affine) {
        return block::multiply(s, pool, input, (affine, decode), outputs);
    }
    if outputs.token_counts().all(|count| RowClass::of(count) != RowClass::Many) {
        let stream = match Breadth::of(&pool.placement(), outputs) {
            Breadth::Narrow => stream::<S, 1>,
            Breadth::Paired => stream::<S, 2>,
            Breadth::Whole => stream::<S, PANEL_GROUP>,
        };
        stream(s, pool, affine, input, outputs);
        return Ok(());
    }
    let (blocks, block_tokens) =
        outputs.token_blocks(BLOCK_TOKENS, if S::ROOMY { TILE_TOKENS } else { TIGHT_TILE_TOKENS });
    let groups = outputs.groups(PANEL_GROUP);
    let batch = groups_per_task(outputs.shape().panel_lines(), PANEL_GROUP);
    pool.run(groups.div_ceil(batch) * blocks, |task| {
        for group in task / blocks * batch..groups.min((task / blocks + 1) * batch) {
            let (output, index) = outputs.group(PANEL_GROUP, group);
            let tokens = output.token_block(task % blocks, block_tokens);
            let panels = match RowClass::of(output.tokens.len()) {
                RowClass::One | RowClass::Few => {
                    Groups::streams(0..output.shape().panels() / PANEL_GROUP, index..index + 1)
                }
                // There is more to store than to stream, and neighbouring lines are stored faster.
                RowClass::Many => Groups::adjacent(index),
            };
            // SAFETY: each token and panel is in one task.
            unsafe { multiply_block::<S, PANEL_GROUP>(s, affine, input, &output, tokens, panels) };
        }
    });
    Ok(())
}

fn stream<S: Simd, const GROUP: usize>(
    s: S,
    pool: &mut Pool,
    affine: Affine,
    input: &Input<'_>,
    outputs: &Outputs<'_>,
) {
    // SAFETY: each panel is in one group, and each group in one task.
    for_groups::<GROUP>(pool, outputs, |output, groups| unsafe {
        multiply_block(s, affine, input, output, output.tokens.clone(), groups)
    });
}

/// Groups of two are those of [`Breadth::Paired`].
///
/// # Safety
/// No other thread may be working on the same tokens and panels.
unsafe fn multiply_block<S: Simd, const GROUP: usize>(
    s: S,
    affine: Affine,
    input: &Input<'_>,
    output: &Output<'_>,
    all_tokens: Range<usize>,
    groups: Groups<GROUP>,
) {
    let mut sums = [[[Line::ZERO; PANEL_GROUP]; TILE_TOKENS]; MAX_FACTORS];
    let next_tile = if const { S::CODE_BITS == Septets::LEVEL_BITS }
        && affine.bits == Septets::BITS
        && output.factors()[0].matrix.is_screen
    {
        next_tile::<S, Septets>
    } else {
        with_codes!(affine, C => next_tile::<S, C>)
    };
    for panels in groups.panels() {
        let mut tokens = all_tokens.clone();
        while !tokens.is_empty() {
            let (first, (count, kernel)) = (tokens.start, next_tile(tokens.len(), GROUP));
            (first..first + count).for_each(|token| output.prefetch(token, panels));
            if GROUP == 2 {
                let lines: [_; 4] = std::array::from_fn(|at| output.factors()[at / 2].matrix.panel(panels[at % 2]));
                kernel(s, affine, &lines, input, first, &mut sums[0]);
                [sums[1][0][0], sums[1][0][1]] = [sums[0][0][2], sums[0][0][3]];
            } else {
                for (factor, sums) in output.factors().iter().zip(&mut sums) {
                    kernel(s, affine, &panels.map(|panel| factor.matrix.panel(panel)), input, first, sums);
                }
            }
            let sums = &sums;
            vectorized!(s, {
                for t in 0..count {
                    for (p, &panel) in panels.iter().enumerate() {
                        let token = (first + t, Scaling::NONE);
                        let sums = [&sums[0][t][p], &sums[1][t][p]];
                        // SAFETY: the caller vouches for the token and the panel.
                        unsafe { output.finish::<S, Float>(s, token, panel, sums) };
                    }
                }
            });
            tokens.start += count;
        }
    }
}

/// How many of the tokens that are left to take next, and the kernel for that many with so many `panels`.
fn next_tile<S: Simd, C: Codes>(left: usize, panels: usize) -> (usize, Kernel<S>) {
    if panels == 1 {
        (1, sum::<S, C, 1, 1>)
    } else if const { S::ROOMY } {
        match left {
            1 => (1, sum::<S, C, 4, 1>),
            2 => (2, sum::<S, C, 4, 2>),
            3 | 5 => (3, sum::<S, C, 2, 3>),
            4 | 7 | 8 => (4, sum::<S, C, 2, 4>),
            _ => (TILE_TOKENS, sum::<S, C, 2, TILE_TOKENS>),
        }
    } else {
        match left {
            1 => (1, sum::<S, C, 2, 1>),
            2 | 3 => (2, sum::<S, C, 1, 2>),
            _ => (TIGHT_TILE_TOKENS, sum::<S, C, 1, TIGHT_TILE_TOKENS>),
        }
    }
}

/// Fills the sums of `T` tokens from `first`, taking `P` of the panels at a time.
fn sum<S: Simd, C: Codes, const P: usize, const T: usize>(
    s: S,
    affine: Affine,
    panels: &[&[Line]],
    input: &Input<'_>,
    first: usize,
    sums: &mut Sums,
) {
    let tokens = std::array::from_fn(|t| input.token(first + t));
    vectorized!(s, {
        align_spills();
        for (pass, &panels) in panels.as_chunks::<P>().0.iter().enumerate() {
            let products = tile::products::<S, C, P, T>(s, affine, panels, tokens);
            for t in 0..T {
                for p in 0..P {
                    sums[t][pass * P + p] = cast(products[t][p]);
                }
            }
        }
    })
}
