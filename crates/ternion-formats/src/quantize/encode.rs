//! Floats to 4- or 8-bit affine codes, with the same bytes as MLX's `quantize` gives on a CPU.

use ternion_plan::{Affine, Error, Layout, Matrix};

use crate::{lazy, numbers};

/// Keeps the step of a constant group from being zero.
const LEAST_STEP: f32 = 1e-7;
/// Adding 2^23 to a small number rounds it, ties to even, into the low bits. Unlike a call, that vectorizes.
const ROUNDER: f32 = 8_388_608.0;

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
    let (codes, parameters) = out.split_at_mut(affine.row_parts(row.len())[0]);
    let top = ((1 << affine.bits) - 1) as f32;
    let groups = row.len() / affine.group;
    let mut scales_and_biases = vec![0.0; 2 * groups];
    let group_codes = codes.chunks_mut(affine.group * affine.bits / 8);
    for (index, (weights, codes)) in row.chunks(affine.group).zip(group_codes).enumerate() {
        // The codes are chosen before the scale and the bias are rounded to their type.
        let (scale, bias) = grid(weights, top);
        (scales_and_biases[index], scales_and_biases[groups + index]) = (scale.into(), bias.into());
        let code = |weight: f32| (((weight - bias) / scale).clamp(0.0, top) + ROUNDER).to_bits() as u8;
        if affine.bits == 8 {
            codes.iter_mut().zip(weights).for_each(|(byte, &weight)| *byte = code(weight));
        } else {
            let pairs = codes.iter_mut().zip(weights.as_chunks().0);
            pairs.for_each(|(byte, &[low, high])| *byte = code(low) | code(high) << 4);
        }
    }
    parameters.copy_from_slice(&affine.scales.encode(&scales_and_biases));
}

/// The scale and the bias of a group. Code 0 is its weight farthest from zero, and zero itself lies on the grid.
fn grid(weights: &[f32], top: f32) -> (f32, f32) {
    let (least, most) = (extreme(weights, |a, b| a < b), extreme(weights, |a, b| a > b));
    let step = ((most - least) / top).max(LEAST_STEP);
    let (edge, step) = if least.abs() > most.abs() { (least, step) } else { (most, -step) };
    match (edge / step).round_ties_even() {
        0.0 => (step, 0.0),
        steps => (edge / steps, edge),
    }
}

/// Keeps eight candidates, so that the loop vectorizes.
fn extreme(weights: &[f32], beats: impl Fn(f32, f32) -> bool) -> f32 {
    let better = |best: f32, weight: f32| if beats(weight, best) { weight } else { best };
    let runs = weights.as_chunks::<8>().0;
    let lanes = runs.iter().fold(runs[0], |best, run| std::array::from_fn(|lane| better(best[lane], run[lane])));
    lanes.into_iter().fold(lanes[0], better)
}
