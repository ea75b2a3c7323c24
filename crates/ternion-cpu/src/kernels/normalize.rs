//! The norms that take any float types, and their gradients. A row is read once, and worked on in `f32` scratch.

use ternion_plan::{NormInput, NormKind, NormVjp, Result, Value};

use super::Context;
use super::reduce::{ColumnSums, Slices, mean};
use super::row::{FloatRows, Numbers, mean_product};
use crate::frame::Frame;
use crate::pool::row_tasks;
use crate::simd::{Simd, vectorized};

pub fn normalize<S: Simd>(cx: Context<'_, S>, input: NormInput, bias: Option<Value>, out: Value) -> Result<()> {
    let (s, width, (tasks, rows_of)) = (cx.simd, out.width, row_tasks(cx.frame.rows(out), out.width));
    let [weights, biases] = cx.workspace.slices([width; 2])?;
    let weights = vector(s, cx.frame, input.weight, 1.0, weights)?;
    let biases = vector(s, cx.frame, bias, 0.0, biases)?;
    let x = Numbers::read(cx.frame, input.x)?;
    let out = &FloatRows::write(cx.frame, out)?;
    cx.pool.run_with_scratch(tasks, [width], |task, [row]| {
        vectorized!(s, {
            for index in rows_of(task) {
                x.widen(s, index, row);
                let inverse_root = centre(s, input, row);
                for ((x, weight), bias) in row.iter_mut().zip(weights).zip(biases) {
                    *x = *x * inverse_root * weight + bias;
                }
                // SAFETY: each row belongs to one task.
                unsafe { out.row(index) }.store(s, row);
            }
        });
    })
}

pub fn norm_vjp<S: Simd>(cx: Context<'_, S>, vjp: NormVjp) -> Result<()> {
    let NormVjp { input, grad, dx, dweight, dbias } = vjp;
    let s = cx.simd;
    let width = dx.width;
    let slices = Slices::new(cx.frame.rows(dx), dx.width);
    let [weights, floats, of_weight, of_bias] = cx.workspace.slices([width, width, slices.words(), slices.words()])?;
    let weights = vector(s, cx.frame, input.weight, 1.0, weights)?;
    let sums = [of_weight, of_bias].map(|words| ColumnSums::new(words, slices));
    let separate_grad = (grad != dx).then(|| Numbers::read(cx.frame, grad)).transpose()?;
    let x = Numbers::read(cx.frame, input.x)?;
    let dx = &FloatRows::write(cx.frame, dx)?;
    cx.pool.run_with_scratch(slices.count, [width; 2], |slice, [row, grad]| {
        // SAFETY: each slice is one task.
        let [of_weight, of_bias] = sums.each_ref().map(|sums| unsafe { sums.of_slice(slice) });
        vectorized!(s, {
            for index in slices.rows_of(slice) {
                // SAFETY: each row belongs to one slice.
                let out = unsafe { dx.row(index) };
                match separate_grad {
                    Some(all) => all.widen(s, index, grad),
                    None => out.numbers().widen(s, 0, grad),
                }
                x.widen(s, index, row);
                let inverse_root = centre(s, input, row);
                let row = &mut row[..width];
                let grad = &mut grad[..width];
                let weights = &weights[..width];
                let of_weight = &mut of_weight[..width];
                let of_bias = &mut of_bias[..width];
                for at in 0..width {
                    row[at] *= inverse_root;
                    of_weight[at] += f64::from(grad[at] * row[at]);
                    of_bias[at] += f64::from(grad[at]);
                    grad[at] *= weights[at];
                }
                let shift = offset(s, input.kind, grad);
                let growth = mean_product(s, grad, row);
                for at in 0..width {
                    grad[at] = (grad[at] - shift - row[at] * growth) * inverse_root;
                }
                out.store(s, grad);
            }
        });
    })?;
    let mut wanted = sums.into_iter().zip([dweight, dbias]).filter_map(|(sums, out)| Some((sums, out?)));
    wanted.try_for_each(|(sums, out)| sums.store(s, cx.frame, out, floats))
}

/// A parameter as `f32`, or `otherwise` throughout if there is none.
fn vector<'a, S: Simd>(
    s: S,
    frame: &Frame<'_>,
    value: Option<Value>,
    otherwise: f32,
    floats: &'a mut [f32],
) -> Result<&'a [f32]> {
    match value {
        Some(value) => Numbers::read(frame, value)?.widen(s, 0, floats),
        None => floats.fill(otherwise),
    }
    Ok(floats)
}

/// Takes off the row's mean if the norm does, and returns what normalizes the rest.
#[inline(always)]
fn centre<S: Simd>(s: S, input: NormInput, row: &mut [f32]) -> f32 {
    let offset = offset(s, input.kind, row);
    row.iter_mut().for_each(|x| *x -= offset);
    (mean_product(s, row, row) + input.eps).sqrt().recip()
}

#[inline(always)]
fn offset<S: Simd>(s: S, kind: NormKind, row: &[f32]) -> f32 {
    match kind {
        NormKind::Layer => mean(s, row),
        NormKind::Rms => 0.0,
    }
}
