//! A matrix of floats that is stored with a row for each input, as GPT-2's are.

use std::sync::{Arc, Mutex, PoisonError};

use ternion_plan::{ByteSource, Matrix, Result};

/// `stored` must be dense, and no stack. Nothing is read until the result is.
pub fn transpose(stored: Matrix) -> Matrix {
    let Matrix { rows, cols, layout, .. } = stored;
    Matrix::new(cols, rows, layout, Arc::new(Transposed { stored, reading: Mutex::default() }))
}

/// A row of it is scattered over the whole file. So all is read at first, and kept until as much has been handed out.
struct Transposed {
    stored: Matrix,
    /// The transposed bytes, and how many more are expected to be asked for.
    reading: Mutex<(Vec<u8>, usize)>,
}

impl ByteSource for Transposed {
    fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let (bytes, left) = &mut *self.reading.lock().unwrap_or_else(PoisonError::into_inner);
        if *left == 0 {
            *bytes = match self.stored.layout.bytes(1, 1) {
                2 => transposed::<2>(&self.stored)?,
                _ => transposed::<4>(&self.stored)?,
            };
            *left = bytes.len();
        }
        bytes.read_at(offset, out)?;
        *left = left.saturating_sub(out.len());
        if *left == 0 {
            *bytes = Vec::new();
        }
        Ok(())
    }
}

/// Of a matrix whose elements have `SIZE` bytes.
fn transposed<const SIZE: usize>(stored: &Matrix) -> Result<Vec<u8>> {
    /// The stored rows that are read at once. Each of their columns fills a cache line or more.
    const BAND: usize = 32;
    let Matrix { rows, cols, .. } = *stored;
    let mut all = vec![[0; SIZE]; rows * cols];
    let mut band = vec![[0; SIZE]; BAND * cols];
    for first in (0..rows).step_by(BAND) {
        let band = &mut band[..BAND.min(rows - first) * cols];
        stored.data.read_at((first * cols * SIZE) as u64, band.as_flattened_mut())?;
        for (col, out) in all.chunks_mut(rows).enumerate() {
            out[first..].iter_mut().zip(band[col..].iter().step_by(cols)).for_each(|(out, element)| *out = *element);
        }
    }
    Ok(all.into_flattened())
}
