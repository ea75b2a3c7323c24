//! Floats to affine codes. Eight bits get the bytes that MLX's `quantize` gives on a CPU. With fewer, each group's scale
//! and bias are fitted by least squares.

use half::{bf16, f16};
use ternion_plan::{Affine, DType, Error, Layout, Matrix};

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
        if weights.iter().fold(false, |found, weight| found | !weight.is_finite()) {
            return Err(Error::Weights(format!("`{name}` has a weight that is not finite, and cannot be quantized")));
        }
        weights.chunks(cols).zip(out.chunks_mut(row_bytes)).for_each(|(row, out)| encode_row(row, affine, out));
        Ok(())
    });
    Matrix { layout: Layout::Affine(affine), data, ..matrix }
}

fn encode_row(row: &[f32], affine: Affine, out: &mut [u8]) {
    let (stream, parameters) = out.split_at_mut(affine.row_parts(row.len())[0]);
    let top = ((1 << affine.bits) - 1) as f32;
    let groups = row.len() / affine.group;
    let mut scales_and_biases = vec![0.0; 2 * groups];
    let mut codes = vec![0; row.len()];
    for (index, (weights, codes)) in row.chunks(affine.group).zip(codes.chunks_mut(affine.group)).enumerate() {
        let pairs = codes.iter_mut().zip(weights);
        let (scale, bias) = if affine.bits == 8 { grid(range(weights), top) } else { fit(weights, top, affine.scales) };
        (scales_and_biases[index], scales_and_biases[groups + index]) = (scale.into(), bias.into());
        pairs.for_each(|(code, weight)| *code = (((weight - bias) / scale).clamp(0.0, top) + ROUNDER).to_bits() as u8);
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

/// The means of the codes, of their squares, of the weights in steps, and of the products of the two. Each sum has lanes, to
/// vectorize, which the compiler no longer does once this is inlined.
#[inline(never)]
fn moments(weights: &[f32], step: f32, bias: f32, top: f32) -> [f32; 4] {
    let per_step = step.recip();
    let mut sums = [[0.0; 8]; 4];
    for run in weights.as_chunks::<8>().0 {
        for (lane, weight) in run.iter().enumerate() {
            let steps = (weight - bias) * per_step;
            let code = (steps.clamp(0.0, top) + ROUNDER) - ROUNDER;
            sums[0][lane] += code;
            sums[1][lane] += code * code;
            sums[2][lane] += steps;
            sums[3][lane] += code * steps;
        }
    }
    sums.map(|lanes| lanes.iter().sum::<f32>() / weights.len() as f32)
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

fn range(weights: &[f32]) -> [f32; 2] {
    [extreme(weights, |a, b| a < b), extreme(weights, |a, b| a > b)]
}

/// Keeps eight candidates, so that the loop vectorizes.
fn extreme(weights: &[f32], beats: impl Fn(f32, f32) -> bool) -> f32 {
    let better = |best: f32, weight: f32| if beats(weight, best) { weight } else { best };
    let runs = weights.as_chunks::<8>().0;
    let lanes = runs.iter().fold(runs[0], |best, run| std::array::from_fn(|lane| better(best[lane], run[lane])));
    lanes.into_iter().fold(lanes[0], better)
}
