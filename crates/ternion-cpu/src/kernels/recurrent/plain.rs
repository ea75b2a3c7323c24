//! The convolution and the scans as they are defined, in scalar loops that share no arithmetic with the fused kernels.

use ternion_plan::{Convolution, Result, Rule, Scan, ScanShape};

use super::States;
use crate::disjoint::Disjoint;
use crate::kernels::Context;
use crate::kernels::row::row;

/// A task takes a sequence.
pub fn convolve<S>(cx: Context<'_, S>, it: Convolution) -> Result<()> {
    let channels = it.x.width;
    let kept = it.taps().saturating_sub(1) * channels;
    let states = States::open(cx.frame, cx.ledger, it.state, cx.frame.rows(it.x), kept)?;
    let x = cx.frame.read::<f32>(it.x)?;
    let weights = cx.frame.read::<f32>(it.weights)?;
    let bias = it.bias.map(|bias| cx.frame.read::<f32>(bias)).transpose()?;
    let out = Disjoint::new(cx.frame.write::<f32>(it.out)?);
    let convolve_sequence = |sequence: usize, window: &mut [f32]| {
        // SAFETY: a sequence and those that continue it are one task.
        let state = unsafe { states.resume(sequence, 0, kept) };
        for token in states.tokens(sequence) {
            window[..kept].copy_from_slice(state);
            window[kept..].copy_from_slice(row(x, channels, token));
            state.copy_from_slice(&window[channels..]);
            // SAFETY: the token is of this sequence alone.
            for (channel, out) in unsafe { out.part(token * channels, channels) }.iter_mut().enumerate() {
                let terms = (channel..window.len()).step_by(channels).map(|at| weights[at] * window[at]);
                *out = terms.sum::<f32>() + bias.map_or(0.0, |bias| bias[channel]);
            }
        }
    };
    cx.pool.run_with_scratch(states.sequences(), [kept + channels], |lead, [window]| {
        states.led_by(lead).for_each(|sequence| convolve_sequence(sequence, window));
    })
}

/// A task takes one head of a sequence.
pub fn scan<S>(cx: Context<'_, S>, scan: &Scan) -> Result<()> {
    let ScanShape { heads, key_dim, value_dim, .. } = scan.shape;
    let states = States::open(cx.frame, cx.ledger, scan.state, cx.frame.rows(scan.x), heads * value_dim * key_dim)?;
    let (Rule::Selective { skip: of_rule, .. } | Rule::GatedDelta { beta: of_rule }) = scan.rule;
    let [x, steps, step_bias, rates, of_rule] =
        [scan.x, scan.steps, scan.step_bias, scan.rates, of_rule].map(|value| cx.frame.read::<f32>(value));
    let [x, steps, step_bias, rates, of_rule] = [x?, steps?, step_bias?, rates?, of_rule?];
    let out = Disjoint::new(cx.frame.write::<f32>(scan.out)?);
    let [queries, keys, values] = scan.starts();
    let scan_head = |sequence: usize, head: usize, query: &mut [f32], key: &mut [f32]| {
        // SAFETY: each head of a sequence and of those that continue it is one task.
        let state = unsafe { states.resume(sequence, head * value_dim * key_dim, value_dim * key_dim) };
        for token in states.tokens(sequence) {
            let x = row(x, scan.x.width, token);
            query.copy_from_slice(row(&x[queries..], key_dim, scan.shape.key_head(head)));
            key.copy_from_slice(row(&x[keys..], key_dim, scan.shape.key_head(head)));
            let raw_step = steps[token * heads + head] + step_bias[head];
            let mut step = raw_step.max(0.0) + (-raw_step.abs()).exp().ln_1p();
            match scan.rule {
                // These comparisons keep a NaN.
                Rule::Selective { step_limits: [least, _], .. } if step < least => step = least,
                Rule::Selective { step_limits: [_, most], .. } if step > most => step = most,
                Rule::Selective { .. } => {}
                Rule::GatedDelta { .. } => {
                    set_length(query, (key_dim as f32).sqrt().recip());
                    set_length(key, 1.0);
                }
            }
            let decay = (step * rates[head]).exp();
            // SAFETY: the token is of this sequence alone.
            let out = unsafe { out.part((token * heads + head) * value_dim, value_dim) };
            for ((state, &v), out) in state.chunks_mut(key_dim).zip(row(&x[values..], value_dim, head)).zip(out) {
                state.iter_mut().for_each(|element| *element *= decay);
                let (update, skipped) = match scan.rule {
                    Rule::Selective { .. } => (step * v, of_rule[head] * v),
                    Rule::GatedDelta { .. } => {
                        ((v - dot(state, key)) / (1.0 + (-of_rule[token * heads + head]).exp()), 0.0)
                    }
                };
                state.iter_mut().zip(key.iter()).for_each(|(element, key)| *element += update * key);
                *out = dot(state, query) + skipped;
            }
        }
    };
    cx.pool.run_with_scratch(states.sequences() * heads, [key_dim; 2], |task, [query, key]| {
        states.led_by(task / heads).for_each(|sequence| scan_head(sequence, task % heads, query, key));
    })
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn set_length(x: &mut [f32], length: f32) {
    let factor = length / (dot(x, x) + Scan::KEY_EPS).sqrt();
    x.iter_mut().for_each(|x| *x *= factor);
}
