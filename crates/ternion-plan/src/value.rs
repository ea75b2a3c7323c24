//! The operands of ops: values, whose row count is known only when a step runs, and weights.

use crate::{DType, Layout};

/// Tokens in one block of the paged KV cache.
pub const BLOCK_TOKENS: usize = 32;

/// Layers whose caches are handed out together. Each pool has blocks and block tables of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CachePool {
    /// Those that attend to the whole context.
    Full,
    /// Those with a sliding window, whose blocks are freed once the widest window has passed them.
    Window,
}

impl CachePool {
    /// Both, in the order of [`Sizes::blocks`].
    pub const ALL: [Self; 2] = [Self::Full, Self::Window];
}

/// What a value has one row for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rows {
    /// Each token of the step.
    Tokens,
    /// Each sequence of the step.
    Sequences,
    /// Each token whose logits are wanted, or each sequence whose rows are pooled.
    Outputs,
    /// Each block in a pool of the KV cache.
    Blocks(CachePool),
    /// Each entry of the step's block tables.
    TableEntries,
    /// Each copy of a recurrent state.
    Slots,
    /// Each [`crate::TokenRecord`] of the step.
    Records,
    /// Nothing: it is a vector.
    One,
}

/// A row-major tensor with no padding between rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Value {
    /// Its index in the plan.
    pub id: usize,
    /// What its rows stand for.
    pub rows: Rows,
    /// Elements in a row.
    pub width: usize,
    /// The type of each.
    pub dtype: DType,
}

impl Value {
    /// The most elements in a row, since kernels index within one in 32 bits.
    pub const MAX_WIDTH: usize = 1 << 30;

    /// Bytes in a row.
    pub fn row_bytes(self) -> usize {
        self.width * self.dtype.size()
    }

    /// The elements from one row to the next. A vector serves every row.
    pub fn row_stride(self) -> usize {
        if self.rows == Rows::One { 0 } else { self.width }
    }
}

/// A matrix that the back end holds in a packing of its own.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Weight {
    /// Its index in the plan.
    pub id: usize,
    /// The matrices in the stack. Only the ops that choose among experts take more than one.
    pub experts: usize,
    /// Outputs, of each.
    pub rows: usize,
    /// Inputs.
    pub cols: usize,
    /// The layout at its source.
    pub layout: Layout,
    /// Multiplies every weight in this use of the matrix.
    pub scale: f32,
}

impl Weight {
    /// Its size at its source.
    pub fn bytes(self) -> u64 {
        self.experts as u64 * self.layout.bytes(self.rows, self.cols)
    }

    /// The same matrix times `factor`, which costs a kernel nothing.
    #[must_use]
    pub fn scaled(self, factor: f32) -> Self {
        Self { scale: self.scale * factor, ..self }
    }

    /// What sums over its stored elements are multiplied by.
    pub fn multiplier(self) -> f32 {
        match self.layout {
            Layout::Dense(_) | Layout::Affine(_) | Layout::Fp8(_) => self.scale,
            Layout::Ternary(scale) => self.scale * scale.multiplier(),
        }
    }
}

/// The run-time sizes of a step, or the most that they may be.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Sizes {
    /// Tokens, over all sequences.
    pub tokens: usize,
    /// Sequences that have a token in the step.
    pub sequences: usize,
    /// How many sequences, from the first on, are known to have one token each. They may take decode's kernels.
    pub singles: usize,
    /// Tokens whose logits are wanted.
    pub outputs: usize,
    /// The length that the longest sequence has after the step. It chooses kernels and bounds their work.
    pub longest: usize,
    /// Blocks in each [`CachePool`]. The same in every step.
    pub blocks: [usize; 2],
    /// Room in the block tables. The same in every step.
    pub table_entries: usize,
    /// Copies of each recurrent state. The same in every step.
    pub slots: usize,
    /// Room for token records. The same in every step.
    pub records: usize,
}

impl Sizes {
    /// How many rows `value` has.
    pub fn rows(&self, value: Value) -> usize {
        match value.rows {
            Rows::Tokens => self.tokens,
            Rows::Sequences => self.sequences,
            Rows::Outputs => self.outputs,
            Rows::Blocks(pool) => self.blocks[pool as usize],
            Rows::TableEntries => self.table_entries,
            Rows::Slots => self.slots,
            Rows::Records => self.records,
            Rows::One => 1,
        }
    }

    /// How many bytes `value` takes.
    pub fn bytes(&self, value: Value) -> u64 {
        self.rows(value) as u64 * value.row_bytes() as u64
    }
}

/// How many rows a program runs on. Merges and kernels are chosen for each class.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum RowClass {
    /// Decode of one sequence: bound by latency and by reading the weights.
    One,
    /// Up to [`RowClass::FEW`] rows: still bound by reading the weights.
    Few,
    /// Prefill and large batches: bound by arithmetic.
    Many,
}

impl RowClass {
    /// The most rows that count as few.
    pub const FEW: usize = 8;
    /// Every class, from the fewest rows.
    pub const ALL: [Self; 3] = [Self::One, Self::Few, Self::Many];

    /// The class of `rows` rows.
    pub fn of(rows: usize) -> Self {
        match rows {
            0 | 1 => Self::One,
            2..=Self::FEW => Self::Few,
            _ => Self::Many,
        }
    }

    /// The fewest rows in the class.
    pub fn least(self) -> usize {
        match self {
            Self::One => 1,
            Self::Few => 2,
            Self::Many => Self::FEW + 1,
        }
    }

    /// The most rows in the class.
    pub fn most(self) -> usize {
        match self {
            Self::One => 1,
            Self::Few => Self::FEW,
            Self::Many => usize::MAX,
        }
    }
}
