//! Quantizing float weights while they are read.

mod encode;

use std::cell::Cell;

use ternion_plan::{Affine, ExpertShape, ExpertStacks, Layout, Matrix, Projection, Result, Stack, WeightSource};

/// A width to quantize to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bits {
    /// Codes from 0 to 15.
    Four = 4,
    /// Codes from 0 to 255.
    Eight = 8,
}

/// The size of the groups in rows of `cols`, if there is one that divides them.
pub fn group_for(cols: usize) -> Option<usize> {
    [64, 32].into_iter().find(|&group| cols.is_multiple_of(group))
}

/// Another source, with its float matrices made affine. Routers get 8 bits, since a wrong expert costs much.
pub struct Quantizer<'a> {
    source: &'a dyn WeightSource,
    bits: Bits,
    quantized: Cell<usize>,
    packed: Cell<usize>,
    indivisible: Cell<usize>,
}

impl<'a> Quantizer<'a> {
    /// Matrices that are packed already stay as they are.
    pub fn new(source: &'a dyn WeightSource, bits: Bits) -> Self {
        Self { source, bits, quantized: Cell::new(0), packed: Cell::new(0), indivisible: Cell::new(0) }
    }

    /// Warns of the matrices asked for so far that were left as they are.
    pub fn report(&self) {
        let [quantized, packed, indivisible] = [&self.quantized, &self.packed, &self.indivisible].map(Cell::get);
        let all = quantized + packed + indivisible;
        if packed > 0 {
            tracing::warn!("{packed} of the {all} matrices are already quantized, and stay as they are");
        }
        if indivisible > 0 {
            tracing::warn!("{indivisible} of the {all} matrices stay in floats: their widths are not multiples of 32");
        }
    }

    fn matrix(&self, name: &str, matrix: Matrix, bits: Bits) -> Matrix {
        let (count, matrix) = match (matrix.layout, group_for(matrix.cols)) {
            (Layout::Dense(scales), Some(group)) => {
                (&self.quantized, encode::lazily(name, matrix, Affine::plain(bits as usize, group, scales)))
            }
            (Layout::Dense(_), None) => (&self.indivisible, matrix),
            (Layout::Ternary(_) | Layout::Affine(_) | Layout::Fp8(_), _) => (&self.packed, matrix),
        };
        count.update(|count| count + 1);
        matrix
    }

    fn layer(&self, name: &str, projection: Projection) -> Projection {
        Projection { matrix: self.matrix(name, projection.matrix, self.bits), ..projection }
    }
}

impl WeightSource for Quantizer<'_> {
    fn projection(&self, module: &str, rows: usize, cols: usize, biased: bool) -> Result<Projection> {
        Ok(self.layer(module, self.source.projection(module, rows, cols, biased)?))
    }

    fn embedding(&self, module: &str, rows: usize, cols: usize) -> Result<Matrix> {
        Ok(self.matrix(module, self.source.embedding(module, rows, cols)?, self.bits))
    }

    fn router(&self, module: &str, rows: usize, cols: usize) -> Result<Matrix> {
        Ok(self.matrix(module, self.source.router(module, rows, cols)?, Bits::Eight))
    }

    fn float_router(&self, module: &str, rows: usize, cols: usize) -> Result<Matrix> {
        self.source.float_router(module, rows, cols)
    }

    fn feed_forward(&self, block: &str, hidden: usize, inner: usize, biased: bool) -> Result<[Projection; 3]> {
        Ok(self.source.feed_forward(block, hidden, inner, biased)?.map(|part| self.layer(block, part)))
    }

    fn experts(&self, block: &str, shape: ExpertShape) -> Result<ExpertStacks> {
        let ExpertStacks { gate, up, down } = self.source.experts(block, shape)?;
        let quantize = |stack: Stack| Stack { matrix: self.matrix(block, stack.matrix, self.bits), ..stack };
        Ok(ExpertStacks { gate: gate.map(quantize), up: quantize(up), down: quantize(down) })
    }

    fn convolution(&self, module: &str, channels: usize, taps: usize) -> Result<Vec<f32>> {
        self.source.convolution(module, channels, taps)
    }

    fn vector(&self, name: &str, len: usize) -> Result<Vec<f32>> {
        self.source.vector(name, len)
    }
}
