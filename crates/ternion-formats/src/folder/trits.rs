//! Weights that are stored one to an element, packed into ternary codes as they are read.

use std::num::NonZero;
use std::sync::{Arc, Mutex};
use std::thread;

use ternion_plan::{DType, Layout, Matrix, TernaryScale};

use super::StackShape;
use crate::tensor::Tensor;
use crate::{Result, lazy, numbers};

/// Keeps the scale of a matrix of zeros finite.
const LEAST_MAGNITUDE: f32 = 1e-5;
/// The elements that a thread sums at once: few enough to stay in its cache.
const SLICE: usize = 64 << 10;
/// With less to do, a thread costs more than it saves.
const SLICES_PER_THREAD: usize = 8;
/// More would only wait for the disk or the memory.
const MAX_THREADS: usize = 16;

/// A matrix with an element of `dtype` for each weight.
pub(super) struct Unpacked {
    tensor: Arc<Tensor>,
    dtype: DType,
    shape: StackShape,
}

impl Unpacked {
    pub fn new(tensor: &Arc<Tensor>, dtype: DType, shape: StackShape) -> Result<Self> {
        tensor.expect_shape(&shape.dimensions())?;
        Ok(Self { tensor: tensor.clone(), dtype, shape })
    }

    /// The mean magnitude of master weights, as BitNet bounds it. This reads all of them.
    pub fn magnitude(&self) -> Result<f32> {
        let count = self.shape.rows * self.shape.cols;
        let mut sums: Vec<_> = (0..count.div_ceil(SLICE)).map(|_| Ok(0.0)).collect();
        let cores = thread::available_parallelism().map_or(1, NonZero::get);
        let threads = (sums.len() / SLICES_PER_THREAD).min(cores).min(MAX_THREADS);
        // Slices are taken in order, so the file is read ahead, and added in order, so threads change no bit.
        let slices = Mutex::new((0..count).step_by(SLICE).zip(&mut sums));
        let take = || slices.lock().ok()?.next();
        let work = || {
            while let Some((first, sum)) = take() {
                *sum = self.read(first, SLICE.min(count - first)).map(|weights| sum_of_magnitudes(&weights));
            }
        };
        thread::scope(|scope| {
            // If a thread cannot start, the others do its share.
            (1..threads).for_each(|_| _ = thread::Builder::new().spawn_scoped(scope, work));
            work();
        });
        let mean = (sums.into_iter().sum::<Result<f64>>()? / count as f64) as f32;
        if !mean.is_finite() {
            return Err(self.tensor.error("has a weight that is not finite, and cannot be made ternary"));
        }
        Ok(mean.max(LEAST_MAGNITUDE))
    }

    /// Master weights, each rounded to the nearest of `-magnitude`, zero and `magnitude`.
    pub fn rounded(self, magnitude: f32) -> Matrix {
        // Transformers multiplies by the reciprocal to round, and divides by it after.
        let factor = magnitude.recip();
        self.packed(TernaryScale { value: factor, inverted: true }, factor, |_| true)
    }

    /// Weights that must be -1, 0 or 1 already.
    pub fn exact(self, scale: TernaryScale) -> Matrix {
        self.packed(scale, 1.0, |weight| (weight == 0.0) | (weight.abs() == 1.0))
    }

    fn packed(self, scale: TernaryScale, factor: f32, allows: impl Fn(f32) -> bool + Send + Sync + 'static) -> Matrix {
        let StackShape { rows, cols, .. } = self.shape;
        let data = lazy::by_rows(cols, move |first, out| {
            out.fill(0);
            for (row, shift) in (first as usize..rows).step_by(rows.div_ceil(4)).zip([0, 2, 4, 6]) {
                let weights = self.read(row * cols, out.len().min((rows - row) * cols))?;
                if !weights.iter().fold(true, |all, &weight| all & allows(weight)) {
                    let problem = "has weights other than -1, 0 and 1; for master weights, set `quantization_mode` \
                                   to `online`";
                    return Err(self.tensor.error(problem).into());
                }
                out.iter_mut().zip(weights).for_each(|(byte, weight)| *byte |= code(weight * factor) << shift);
            }
            Ok(())
        });
        Matrix::new(rows, cols, Layout::Ternary(scale), data)
    }

    fn read(&self, first: usize, count: usize) -> Result<Vec<f32>> {
        numbers::read(self.dtype, first as u64, count, |offset, out| self.tensor.read(offset, out))
    }
}

/// One more than the nearest of -1, 0 and 1. Ties go to the even one, which is zero.
fn code(weight: f32) -> u8 {
    u8::from(weight >= -0.5) + u8::from(weight > 0.5)
}

/// Keeps eight sums, so that the loop vectorizes.
fn sum_of_magnitudes(weights: &[f32]) -> f64 {
    let (runs, rest) = weights.as_chunks::<8>();
    let magnitude = |weight: &f32| f64::from(weight.abs());
    let lanes = runs.iter().fold([0.0; 8], |sums, run| std::array::from_fn(|lane| sums[lane] + magnitude(&run[lane])));
    lanes.into_iter().chain(rest.iter().map(magnitude)).sum()
}
