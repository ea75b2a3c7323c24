//! Floats to affine codes. Eight bits get the bytes that MLX's `quantize` gives on a CPU. With fewer, each group's scale
//! and bias are fitted by least squares.

use half::{bf16, f16};
use ternion_plan::{Affine, DType, Error, Layout, Matrix, Result};
use wide::f32x8;

use crate::codes::write_stream;
use crate::{lazy, numbers};

/// Keeps the step of a constant group from being zero.
const LEAST_STEP: f32 = 1e-7;
/// Adding 2^23 to a small number rounds it, ties to even, into the low bits. Unlike a call, that vectorizes.
const ROUNDER: f32 = 8_388_608.0;
/// A fit starts from a grid that falls short of a group's extremes by this part of a step. Few weights lie out there.
const OVERHANG: f32 = 0.3;

/// `matrix`, whose floats are of the type of the scales, as `affine`. Errors call it `name`.
pub fn lazily(name: &str, matrix: Matrix, affine: Affine) -> Matrix {
    let name = name.to_owned();
    let floats = matrix.clone();
    let cols = matrix.cols;
    let row_bytes = affine.row_bytes(cols);
    let data = lazy::by_rows(row_bytes, move |first, out| {
        let read_at = |offset, bytes: &mut [u8]| floats.data.read_at(offset, bytes);
        let weights = numbers::read(affine.scales, first * cols as u64, out.len() / row_bytes * cols, read_at)?;
        expect_finite(&name, &weights)?;
        weights.chunks(cols).zip(out.chunks_mut(row_bytes)).for_each(|(row, out)| encode_row(row, affine, out));
        Ok(())
    });
    Matrix { layout: Layout::Affine(affine), data, ..matrix }
}

/// Reads all of a `matrix` of floats, and fails where reading what [`lazily`] makes of it would.
pub fn check(name: &str, matrix: &Matrix, dtype: DType) -> Result<()> {
    const SLAB_WEIGHTS: usize = 1 << 20;
    let (step, rows) = (SLAB_WEIGHTS.div_ceil(matrix.cols.max(1)), matrix.experts * matrix.rows);
    (0..rows).step_by(step).try_for_each(|first| {
        let read_at = |offset, bytes: &mut [u8]| matrix.data.read_at(offset, bytes);
        let count = step.min(rows - first) * matrix.cols;
        expect_finite(name, &numbers::read(dtype, first as u64 * matrix.cols as u64, count, read_at)?)
    })
}

fn expect_finite(name: &str, weights: &[f32]) -> Result<()> {
    if weights.iter().fold(false, |found, weight| found | !weight.is_finite()) {
        return Err(Error::Weights(format!("`{name}` has a weight that is not finite, and cannot be quantized")));
    }
    Ok(())
}

fn encode_row(row: &[f32], affine: Affine, out: &mut [u8]) {
    let (stream, parameters) = out.split_at_mut(affine.row_parts(row.len())[0]);
    let top = ((1 << affine.bits) - 1) as f32;
    let groups = row.len() / affine.group;
    let mut scales_and_biases = vec![0.0; 2 * groups];
    let mut codes = vec![0; row.len()];
    for (index, (weights, codes)) in row.chunks(affine.group).zip(codes.chunks_mut(affine.group)).enumerate() {
        let (scale, bias) = if affine.bits == 8 { grid(range(weights), top) } else { fit(weights, top, affine.scales) };
        (scales_and_biases[index], scales_and_biases[groups + index]) = (scale.into(), bias.into());
        for (codes, run) in codes.as_chunks_mut().0.iter_mut().zip(runs(weights)) {
            *codes = rounded((run - bias) / scale, top).to_array().map(|code| code.to_bits() as u8);
        }
    }
    write_stream(&codes, affine.bits, stream);
    parameters.copy_from_slice(&affine.scales.encode(&scales_and_biases));
}

/// The scale and the bias of a group: the line through its weights by their codes on a first grid. Of two such grids, one
/// suits a bell curve, and the other, which has zero on it, a group with an outlier. More rounds gain next to nothing.
fn fit(weights: &[f32], top: f32, dtype: DType) -> (f32, f32) {
    let range @ [least, most] = range(weights);
    let step = (most - least) / (top + 2.0 * OVERHANG);
    if step < LEAST_STEP {
        return (LEAST_STEP, least);
    }
    let [even, with_zero] = [(step, least + OVERHANG * step), grid(range, top)].map(|it| Line::new(weights, it, top));
    let Line { scale, mean_code, mean_weight, .. } = if with_zero.error < even.error { with_zero } else { even };
    // They are rounded to their type here, so that the final codes make up for that.
    let stored = |number: f32| match dtype {
        DType::F16 => f16::from_f32(number).to_f32(),
        DType::BF16 => bf16::from_f32(number).to_f32(),
        DType::F32 | DType::I8 | DType::U32 => number,
    };
    (stored(scale), stored(mean_weight - mean_code * stored(scale)))
}

/// The least-squares line through some weights, by their codes.
struct Line {
    scale: f32,
    mean_code: f32,
    mean_weight: f32,
    /// Its mean squared error, less the weights' variance.
    error: f32,
}

impl Line {
    /// With the codes of a grid that has this step and this bias.
    fn new(weights: &[f32], (step, bias): (f32, f32), top: f32) -> Self {
        let [code, square, steps, product] = moments(weights, step, bias, top);
        let covariance = (product - code * steps) * step;
        let scale = covariance / (square - code * code);
        Self { scale, mean_code: code, mean_weight: bias + steps * step, error: -scale * covariance }
    }
}

/// The means of the codes, of their squares, of the weights in steps, and of the products of the two.
fn moments(weights: &[f32], step: f32, bias: f32, top: f32) -> [f32; 4] {
    let per_step = step.recip();
    let [mut codes, mut squares, mut all_steps, mut products] = [f32x8::ZERO; 4];
    for run in runs(weights) {
        let steps = (run - bias) * per_step;
        let code = rounded(steps, top) - ROUNDER;
        codes += code;
        squares += code * code;
        all_steps += steps;
        products += code * steps;
    }
    [codes, squares, all_steps, products].map(|lanes| lanes.to_array().iter().sum::<f32>() / weights.len() as f32)
}

fn runs(weights: &[f32]) -> impl Iterator<Item = f32x8> {
    weights.as_chunks().0.iter().map(|&run| f32x8::from_array(run))
}

/// The nearest code plus [`ROUNDER`].
fn rounded(steps: f32x8, top: f32) -> f32x8 {
    steps.max(f32x8::ZERO).fast_min(f32x8::splat(top)) + ROUNDER
}

/// The scale and the bias that MLX gives a group, before they are rounded. Code 0 is its weight farthest from zero, and zero itself lies on the grid.
fn grid([least, most]: [f32; 2], top: f32) -> (f32, f32) {
    let step = ((most - least) / top).max(LEAST_STEP);
    let (edge, step) = if least.abs() > most.abs() { (least, step) } else { (most, -step) };
    match (edge / step).round_ties_even() {
        0.0 => (step, 0.0),
        steps => (edge / steps, edge),
    }
}

/// The least and the most.
fn range(weights: &[f32]) -> [f32; 2] {
    let first = f32x8::splat(weights[0]);
    let (least, most) =
        runs(weights).fold((first, first), |(least, most), run| (least.fast_min(run), most.fast_max(run)));
    [least.to_array().into_iter().fold(weights[0], f32::min), most.to_array().into_iter().fold(weights[0], f32::max)]
}
