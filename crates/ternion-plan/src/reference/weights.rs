//! The numbers that each layout's bytes stand for.

use super::map_rows;
use crate::{Affine, DType, Form, Fp8, Layout, Matrix, Result};

/// Every weight of `matrix`, row after row.
pub fn unpack(matrix: &Matrix) -> Result<Vec<f64>> {
    let bytes = matrix.read()?;
    Ok(match matrix.layout {
        Layout::Dense(dtype) => dtype.decode(&bytes),
        Layout::Ternary(scale) => {
            let multiplier = if scale.inverted { 1.0 / f64::from(scale.value) } else { scale.value.into() };
            // Each shift holds the next quarter of the rows.
            let codes = [0, 2, 4, 6].into_iter().flat_map(|shift| bytes.iter().map(move |byte| (byte >> shift) & 3));
            codes.take(matrix.rows * matrix.cols).map(|code| (f64::from(code) - 1.0) * multiplier).collect()
        }
        Layout::Affine(affine) => map_rows(&bytes, matrix.layout.bytes(1, matrix.cols) as usize, |row| {
            unpack_affine(affine, row, matrix.cols)
        }),
        Layout::Fp8(fp8) => map_rows(&bytes, fp8.row_bytes(matrix.cols), |row| {
            let (codes, scales) = row.split_at(matrix.cols);
            let scales = DType::F32.decode(scales);
            let scale = |col: usize| scales[if fp8.blocked { col / Fp8::BLOCK } else { 0 }];
            Vec::from_iter(codes.iter().enumerate().map(|(col, &code)| f64::from(Fp8::decode(code)) * scale(col)))
        }),
    })
}

fn unpack_affine(affine: Affine, row: &[u8], cols: usize) -> Vec<f64> {
    let [codes, scales, biases, factors] = affine.split_row(row, cols);
    let record_bytes = 4 * affine.record_words().unwrap_or(0);
    let record = |col: usize| &factors[col / affine.span() * record_bytes..][..record_bytes];
    if let Form::Lattice(lattice) = affine.form {
        let units = codes.chunks(4 * affine.bits).enumerate();
        return units
            .flat_map(|(unit, words)| lattice.weights(words, record(32 * unit), unit % 4))
            .map(f64::from)
            .collect();
    }
    let [scales, biases] = [scales, biases].map(|bytes| affine.scales.decode(bytes));
    let bit = |at: usize| codes[at / 8] >> (at % 8) & 1;
    let code = |col: usize| (0..affine.bits).map(|place| bit(col * affine.bits + place) << place).sum::<u8>();
    let weight = |col: usize| {
        let level = f64::from(affine.level(code(col)));
        if let Some([scale, zero]) = affine.read_record(record(col), col % affine.span() / affine.group) {
            return f64::from(scale) * (level - f64::from(zero));
        }
        let [of_scale, of_bias] =
            affine.factors().map_or([1; 2], |it| it.of(factors, col / affine.group)).map(f64::from);
        let stored = col / affine.span();
        let of_bias = if affine.form == Form::ZeroPoint { scales[stored] } else { of_bias };
        scales[stored] * of_scale * level + biases[stored] * of_bias
    };
    (0..cols).map(weight).collect()
}
