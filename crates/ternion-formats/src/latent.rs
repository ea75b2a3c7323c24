//! The matrix that expands a latent into each head's key and value, cut into the stacks that attention absorbs.

use ternion_plan::reference::unpack;
use ternion_plan::{DType, LatentShape, Layout, Matrix};

use crate::{lazy, rows, transpose};

/// See [`ternion_plan::WeightSource::latent_maps`]. `whole` has the rows of each head's key and then of its value, and is not ternary.
pub fn split(whole: &Matrix, LatentShape { heads, key, value, .. }: LatentShape) -> [Matrix; 2] {
    let of_head = |part, head: usize| rows::select(whole, &rows::of_part(heads, &[key, value], part)[head..=head]);
    let keys = Vec::from_iter((0..heads).map(|head| transpose(in_floats(of_head(0, head)))));
    [rows::stack(&keys), rows::stack(&Vec::from_iter((0..heads).map(|head| of_head(1, head))))]
}

/// Codes share their scales along a row, so they cannot be transposed. Half floats hold what they stand for to a part in 2,000.
fn in_floats(matrix: Matrix) -> Matrix {
    let Matrix { rows: count, cols, layout: Layout::Affine(_) | Layout::Fp8(_) | Layout::Ternary(_), .. } = matrix
    else {
        return matrix;
    };
    let row_bytes = cols * DType::F16.size();
    let data = lazy::by_rows(row_bytes, move |first, out| {
        let wanted = first as usize..first as usize + out.len() / row_bytes;
        out.copy_from_slice(&DType::F16.encode(&unpack(&rows::select(&matrix, &[wanted]))?));
        Ok(())
    });
    Matrix::new(count, cols, Layout::Dense(DType::F16), data)
}
