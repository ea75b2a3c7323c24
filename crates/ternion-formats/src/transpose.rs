//! A matrix of floats that is stored with a row for each input, as GPT-2's are.

use ternion_plan::Matrix;

use crate::lazy;

/// `stored` must be dense, and no stack. Nothing is read until the result is.
pub fn transpose(stored: Matrix) -> Matrix {
    let Matrix { rows, cols, layout, .. } = stored;
    let size = layout.bytes(1, 1) as usize;
    let make = move |bytes: &Vec<u8>, first, out: &mut [u8]| match size {
        2 => gather_columns::<[u8; 2]>(bytes.as_chunks().0, cols, first, out.as_chunks_mut().0),
        _ => gather_columns::<[u8; 4]>(bytes.as_chunks().0, cols, first, out.as_chunks_mut().0),
    };
    Matrix::new(cols, rows, layout, lazy::by_scattered_rows([cols, rows * size], move || stored.read(), make))
}

/// Fills the rows of `out` with the columns of `stored`, which has so many `cols`, from the `first` on.
pub fn gather_columns<T: Copy>(stored: &[T], cols: usize, first: usize, out: &mut [T]) {
    /// The stored rows that are taken at once. Each of their columns fills a cache line or more.
    const BAND: usize = 32;
    let rows = stored.len() / cols;
    for (start, band) in (0..).step_by(BAND).zip(stored.chunks(BAND * cols)) {
        for (col, out) in (first..).zip(out.chunks_mut(rows)) {
            out[start..].iter_mut().zip(band[col..].iter().step_by(cols)).for_each(|(out, element)| *out = *element);
        }
    }
}
