//! How a model asks for its weights.

use crate::{InputPrecision, Matrix, Result};

/// A linear layer as a checkpoint holds it.
#[derive(Clone)]
pub struct Projection {
    /// The weights.
    pub matrix: Matrix,
    /// Added to the product, after the matrix's scale.
    pub bias: Option<Vec<f32>>,
    /// How the layer was trained to see its input.
    pub precision: InputPrecision,
    /// A norm of its own, which the input passes through first.
    pub norm: Option<InputNorm>,
    /// What the matrix expects to have been done to its input, after any norm.
    pub basis: Option<Basis>,
    /// What adapters add to the result. They read the input as it comes.
    pub low_rank: Option<LowRank>,
}

impl Projection {
    /// One that is no more than a product and a bias.
    pub fn new(matrix: Matrix, bias: Option<Vec<f32>>) -> Self {
        Self { matrix, bias, precision: InputPrecision::Float, norm: None, basis: None, low_rank: None }
    }
}

/// The steps of a [`crate::BasicOp::ChangeBasis`].
#[derive(Clone, Debug, PartialEq)]
pub struct Basis {
    /// The column of the input that each of the matrix's takes, if they are in another order.
    pub order: Option<Vec<u32>>,
    /// Then a factor for each.
    pub signs: Option<Vec<f32>>,
    /// Then the size of the Hadamard transform's blocks, which is one if there is none.
    pub block: usize,
}

impl Basis {
    /// The largest block. It is what every GPU's shared memory holds.
    pub const MAX_BLOCK: usize = 4096;

    /// Whether rows of `cols` can be transformed in blocks of this size.
    pub fn suits(block: usize, cols: usize) -> bool {
        block.is_power_of_two() && block <= Self::MAX_BLOCK && cols.is_multiple_of(block)
    }
}

/// `up(down(x))`, in which each of some adapters has a run of the inner columns.
#[derive(Clone)]
pub struct LowRank {
    /// To the sum of their ranks.
    pub down: Matrix,
    /// Back from it.
    pub up: Matrix,
    /// In the order of their runs.
    pub terms: Vec<Term>,
}

/// One adapter's part of a [`LowRank`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Term {
    /// The length of its run.
    pub rank: usize,
    /// Multiplies it.
    pub scale: f32,
    /// The number, from one, that a token must have in [`crate::Ports::adapters`] to get it. With none, all tokens do.
    pub number: Option<usize>,
}

/// The RMS norm inside a [`Projection`].
#[derive(Clone, Debug, PartialEq)]
pub struct InputNorm {
    /// A factor for each column.
    pub weight: Vec<f32>,
    /// Added to the mean square.
    pub eps: f32,
}

/// One projection of all of a layer's experts.
#[derive(Clone)]
pub struct Stack {
    /// The weights.
    pub matrix: Matrix,
    /// Each expert's bias in turn.
    pub biases: Option<Vec<f32>>,
}

/// A layer's routed experts.
#[derive(Clone)]
pub struct ExpertStacks {
    /// Absent if they have no gates.
    pub gate: Option<Stack>,
    /// To their inner width.
    pub up: Stack,
    /// Back from it.
    pub down: Stack,
}

/// What a model expects of a layer's experts.
#[derive(Clone, Copy, Debug)]
pub struct ExpertShape {
    /// How many there are.
    pub count: usize,
    /// The width of their input and their output.
    pub hidden: usize,
    /// Their inner width.
    pub inner: usize,
    /// Whether they have gates.
    pub gated: bool,
    /// Whether their projections have biases.
    pub biased: bool,
}

impl ExpertShape {
    /// Loads each projection, given its index among the gate, the up and the down, and its rows and columns.
    pub fn load<E>(self, load: impl Fn(usize, usize, usize) -> Result<Stack, E>) -> Result<ExpertStacks, E> {
        let Self { hidden, inner, .. } = self;
        let gate = self.gated.then(|| load(0, inner, hidden)).transpose()?;
        Ok(ExpertStacks { gate, up: load(1, inner, hidden)?, down: load(2, hidden, inner)? })
    }
}

/// The sizes of what turns a latent into each head's key and value.
#[derive(Clone, Copy, Debug)]
pub struct LatentShape {
    /// Query heads.
    pub heads: usize,
    /// The width of the latent.
    pub latent: usize,
    /// That of the part of a key that is not rotated.
    pub key: usize,
    /// That of a value.
    pub value: usize,
}

/// Named weights. A model asks with the shape that it expects, and a mismatch is an error that names the tensor.
pub trait WeightSource {
    /// The linear layer `module` (such as `model.layers.0.mlp.up_proj`), with its bias if `biased`.
    fn projection(&self, module: &str, rows: usize, cols: usize, biased: bool) -> Result<Projection>;

    /// The embedding table `module` (such as `model.embed_tokens`), one row per token.
    fn embedding(&self, module: &str, rows: usize, cols: usize) -> Result<Matrix>;

    /// A table that may be stored in runs of its rows.
    fn shards(&self, module: &str, rows: usize, cols: usize) -> Result<Vec<Matrix>> {
        Ok(vec![self.embedding(module, rows, cols)?])
    }

    /// The basis that the rows of the table `module` are in, if it is not the residual stream's.
    fn table_basis(&self, _module: &str, _cols: usize) -> Result<Option<Basis>> {
        Ok(None)
    }

    /// The linear layer `module`, whose outputs choose or weigh experts.
    fn router(&self, module: &str, rows: usize, cols: usize) -> Result<Matrix>;

    /// Likewise, for a family whose routers stay in floats when the rest is quantized.
    fn float_router(&self, module: &str, rows: usize, cols: usize) -> Result<Matrix> {
        self.router(module, rows, cols)
    }

    /// The gate, up and down projections of `block` (such as `model.layers.0.mlp`), however they are stored.
    fn feed_forward(&self, block: &str, hidden: usize, inner: usize, biased: bool) -> Result<[Projection; 3]>;

    /// The routed experts of `block`, however they are stored.
    fn experts(&self, block: &str, shape: ExpertShape) -> Result<ExpertStacks>;

    /// Two stacks with a matrix for each head of the attention `block`, however they are stored: from a query to the latent's
    /// space, which is the transpose of what makes keys, and from that space to a value.
    fn latent_maps(&self, block: &str, shape: LatentShape) -> Result<[Matrix; 2]>;

    /// The weights of the convolution `module`, as `[channel][tap]`.
    fn convolution(&self, module: &str, channels: usize, taps: usize) -> Result<Vec<f32>>;

    /// The one-dimensional tensor `name` (such as `model.norm.weight`). A norm's is what it multiplies by.
    fn vector(&self, name: &str, len: usize) -> Result<Vec<f32>>;

    /// The small tensor `name`, which has these `rows` and `cols`.
    fn grid(&self, name: &str, rows: usize, cols: usize) -> Result<Vec<f32>> {
        self.vector(name, rows * cols)
    }

    /// The 64-bit integers of the tensor `name`, if there is one.
    fn longs(&self, _name: &str) -> Result<Option<Vec<i64>>> {
        Ok(None)
    }
}
