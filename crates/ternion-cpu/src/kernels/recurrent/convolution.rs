//! The causal convolution, and any SiLU after it. A task takes a *band* of channels through all of one sequence's tokens.

use ternion_plan::{Activation, Convolution, Result};

use super::States;
use crate::disjoint::Disjoint;
use crate::kernels::Context;
use crate::kernels::activation::activate;
use crate::kernels::row::row;
use crate::simd::{LANES, Simd, VectorMath, prefetch, vectorized};

/// Narrow enough that the weights and the rows in the window stay in the first-level cache.
const BAND: usize = 512;

pub fn convolve<S: Simd>(cx: Context<'_, S>, it: Convolution, has_silu: bool) -> Result<()> {
    let s = cx.simd;
    let channels = it.x.width;
    let kept = it.taps().saturating_sub(1);
    let states = &States::open(cx.frame, cx.ledger, it.state, cx.frame.rows(it.x), kept * channels)?;
    let x = cx.frame.read::<f32>(it.x)?;
    let weights = cx.frame.read::<f32>(it.weights)?;
    let bias = it.bias.map(|bias| cx.frame.read::<f32>(bias)).transpose()?;
    let out = Disjoint::new(cx.frame.write(it.out)?);
    let bands = channels.div_ceil(BAND);
    let convolve_band = |sequence: usize, start: usize, earlier: &mut [f32]| {
        let tokens = states.tokens(sequence);
        let len = BAND.min(channels - start);
        // SAFETY: each band of a sequence and of those that continue it is one task, which holds one row of it at a time.
        let state_row = |index: usize| unsafe { states.resume(sequence, index * channels + start, len) };
        for (index, earlier) in earlier.chunks_mut(BAND).enumerate() {
            earlier[..len].copy_from_slice(state_row(index));
        }
        // The rows of the state, followed by those of the step.
        let input = |index: usize| match index.checked_sub(kept) {
            Some(token) => &row(x, channels, tokens.start + token)[start..][..len],
            None => &row(earlier, BAND, index)[..len],
        };
        for (index, token) in tokens.clone().enumerate() {
            // SAFETY: the token is of this sequence alone.
            let out = unsafe { out.part(token * channels + start, len) };
            match bias {
                Some(bias) => out.copy_from_slice(&bias[start..][..len]),
                None => out.fill(0.0),
            }
            for tap in 0..=kept {
                add_products(s, &row(weights, channels, tap)[start..][..len], input(index + tap), out);
            }
            let newest = input(index + kept).as_ptr();
            vectorized!(s, {
                for at in (0..len).step_by(LANES) {
                    // A band's rows are too far apart for the hardware to guess the next.
                    prefetch(newest.wrapping_add(channels + at));
                    prefetch(out.as_ptr().wrapping_add(channels + at));
                    if has_silu {
                        s.store(activate(s, Activation::Silu, s.load(&out[at..])), &mut out[at..]);
                    }
                }
            });
        }
        (0..kept).for_each(|index| state_row(index).copy_from_slice(input(tokens.len() + index)));
    };
    cx.pool.run_with_scratch(states.sequences() * bands, [kept * BAND], |task, [earlier]| {
        states.led_by(task / bands).for_each(|sequence| convolve_band(sequence, task % bands * BAND, earlier));
    })
}

fn add_products<S: Simd>(s: S, a: &[f32], b: &[f32], sums: &mut [f32]) {
    vectorized!(s, sums.iter_mut().zip(a).zip(b).for_each(|((sum, a), b)| *sum += a * b))
}
