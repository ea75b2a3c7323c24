//! Quantizing float weights while they are read.

mod encode;

use std::cell::Cell;

use ternion_plan::{
    Affine, Basis, ExpertShape, ExpertStacks, LatentShape, Layout, Matrix, Projection, Result, Stack, WeightSource,
};

use self::Sensitivity::{Extreme, High, Low, Middling};

/// A width to quantize to. Some matrices get more: see [`Quantizer`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bits {
    /// Codes from 0 to 15.
    Four = 4,
    /// Codes from 0 to 63.
    Six = 6,
    /// Codes from 0 to 255.
    Eight = 8,
}

/// How much a matrix's errors move a model's answers, for its size.
#[derive(Clone, Copy)]
enum Sensitivity {
    /// What widens the residual stream, whose errors are spread over many columns, and a table that is only looked up in.
    Low,
    /// Attention's projections, and those that write to the residual stream.
    Middling,
    /// The head, whose errors reach the logits as they are.
    High,
    /// A router, since a wrong expert costs much.
    Extreme,
}

/// The ends of the modules that widen the residual stream, apart from the gates and ups of gated blocks.
const WIDENING: [&str; 3] = ["up_proj", "c_fc", "in_proj"];

impl Bits {
    fn of(self, sensitivity: Sensitivity) -> usize {
        let by_sensitivity = match self {
            Self::Four => [4, 5, 6, 8],
            Self::Six => [6, 6, 8, 8],
            Self::Eight => [8; 4],
        };
        by_sensitivity[sensitivity as usize]
    }
}

/// The size of the groups in rows of `cols`, if there is one that divides them.
pub fn group_for(cols: usize) -> Option<usize> {
    [64, 32].into_iter().find(|&group| cols.is_multiple_of(group))
}

/// Another source, with its float matrices made affine. A matrix gets its width by its part in the model.
pub struct Quantizer<'a> {
    source: &'a dyn WeightSource,
    bits: Bits,
    tied_head: bool,
    checks_at_once: Cell<bool>,
    quantized: Cell<usize>,
    packed: Cell<usize>,
    indivisible: Cell<usize>,
}

impl<'a> Quantizer<'a> {
    /// Matrices that are packed already stay as they are. With a `tied_head`, the embedding counts as a head.
    pub fn new(source: &'a dyn WeightSource, bits: Bits, tied_head: bool) -> Self {
        let [quantized, packed, indivisible] = [0; 3].map(Cell::new);
        Self { source, bits, tied_head, checks_at_once: Cell::new(false), quantized, packed, indivisible }
    }

    /// From now on, a matrix that cannot be quantized is refused when it is asked for, and not in the middle of loading.
    /// That reads it twice, so it is for a small part that the model can do without.
    pub fn check_at_once(&self) {
        self.checks_at_once.set(true);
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

    fn matrix(&self, name: &str, matrix: Matrix, sensitivity: Sensitivity) -> Result<Matrix> {
        let bits = self.bits.of(sensitivity);
        let (count, matrix) = match (matrix.layout, group_for(matrix.cols)) {
            (Layout::Dense(scales), Some(group)) => {
                if self.checks_at_once.get() {
                    encode::check(name, &matrix, scales)?;
                }
                (&self.quantized, encode::lazily(name, matrix, Affine::plain(bits, group, scales)))
            }
            (Layout::Dense(_), None) => (&self.indivisible, matrix),
            (Layout::Ternary(_) | Layout::Affine(_) | Layout::Fp8(_), _) => (&self.packed, matrix),
        };
        count.update(|count| count + 1);
        Ok(matrix)
    }

    fn layer(&self, name: &str, projection: Projection, sensitivity: Sensitivity) -> Result<Projection> {
        Ok(Projection { matrix: self.matrix(name, projection.matrix, sensitivity)?, ..projection })
    }
}

impl WeightSource for Quantizer<'_> {
    fn projection(&self, module: &str, rows: usize, cols: usize, biased: bool) -> Result<Projection> {
        let sensitivity = match module {
            "lm_head" => High,
            _ if WIDENING.iter().any(|end| module.ends_with(end)) => Low,
            _ => Middling,
        };
        self.layer(module, self.source.projection(module, rows, cols, biased)?, sensitivity)
    }

    fn embedding(&self, module: &str, rows: usize, cols: usize) -> Result<Matrix> {
        let sensitivity = if self.tied_head && module == "model.embed_tokens" { High } else { Low };
        self.matrix(module, self.source.embedding(module, rows, cols)?, sensitivity)
    }

    fn shards(&self, module: &str, rows: usize, cols: usize) -> Result<Vec<Matrix>> {
        self.source.shards(module, rows, cols)?.into_iter().map(|shard| self.matrix(module, shard, Low)).collect()
    }

    fn table_basis(&self, module: &str, cols: usize) -> Result<Option<Basis>> {
        self.source.table_basis(module, cols)
    }

    fn router(&self, module: &str, rows: usize, cols: usize) -> Result<Matrix> {
        self.matrix(module, self.source.router(module, rows, cols)?, Extreme)
    }

    fn float_router(&self, module: &str, rows: usize, cols: usize) -> Result<Matrix> {
        self.source.float_router(module, rows, cols)
    }

    fn feed_forward(&self, block: &str, hidden: usize, inner: usize, biased: bool) -> Result<[Projection; 3]> {
        let [gate, up, down] = self.source.feed_forward(block, hidden, inner, biased)?;
        Ok([self.layer(block, gate, Low)?, self.layer(block, up, Low)?, self.layer(block, down, Middling)?])
    }

    fn experts(&self, block: &str, shape: ExpertShape) -> Result<ExpertStacks> {
        let ExpertStacks { gate, up, down } = self.source.experts(block, shape)?;
        let quantize = |stack: Stack, sensitivity| -> Result<Stack> {
            Ok(Stack { matrix: self.matrix(block, stack.matrix, sensitivity)?, ..stack })
        };
        Ok(ExpertStacks {
            gate: gate.map(|gate| quantize(gate, Low)).transpose()?,
            up: quantize(up, Low)?,
            down: quantize(down, Middling)?,
        })
    }

    fn latent_maps(&self, block: &str, shape: LatentShape) -> Result<[Matrix; 2]> {
        let [of_queries, of_values] = self.source.latent_maps(block, shape)?;
        Ok([self.matrix(block, of_queries, Middling)?, self.matrix(block, of_values, Middling)?])
    }

    fn convolution(&self, module: &str, channels: usize, taps: usize) -> Result<Vec<f32>> {
        self.source.convolution(module, channels, taps)
    }

    fn vector(&self, name: &str, len: usize) -> Result<Vec<f32>> {
        self.source.vector(name, len)
    }

    fn grid(&self, name: &str, rows: usize, cols: usize) -> Result<Vec<f32>> {
        self.source.grid(name, rows, cols)
    }

    fn longs(&self, name: &str) -> Result<Option<Vec<i64>>> {
        self.source.longs(name)
    }
}
