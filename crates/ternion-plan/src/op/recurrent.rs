//! The operands of the ops that carry a state from token to token.

use crate::Value;

/// In place of a source slot: the sequence starts here, from a state of zeros.
pub const NO_SLOT: u32 = u32::MAX;

/// One op's state for every sequence, and which of it a step uses.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct State {
    /// A row for each slot. One that no sequence has written may hold anything.
    pub store: Value,
    /// As in [`crate::Batch`]. No span is empty.
    pub spans: Value,
    /// For each sequence (`U32`), the slot that it reads or [`NO_SLOT`], and the slot that it writes. The two may be
    /// the same, but no sequence writes a slot that another uses.
    ///
    /// There is one exception, in a step whose sequences have one token each. A sequence that reads the slot which the one
    /// before it writes *continues* that one, from its new state. So a draft leaves a state after each of its tokens.
    pub slots: Value,
}

/// A causal convolution of each channel by itself: `bias + Σ weights[tap] * x[token - (taps - 1) + tap]`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Convolution {
    /// A column for each channel.
    pub x: Value,
    /// A vector laid out as `[tap][channel]`, with two taps or more.
    pub weights: Value,
    /// A vector as wide as `x`.
    pub bias: Option<Value>,
    /// The last `taps - 1` rows of `x`, oldest first.
    pub state: State,
    /// Shaped like `x`.
    pub out: Value,
}

impl Convolution {
    /// The tokens that an output draws on.
    pub fn taps(&self) -> usize {
        self.weights.width / self.x.width
    }
}

/// The heads of a [`Scan`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ScanShape {
    /// Heads of values, each with a state of its own.
    pub heads: usize,
    /// Heads of keys and of queries, each shared by as many value heads.
    pub key_heads: usize,
    /// Elements in a key or a query, at most [`Self::MAX_KEY_DIM`].
    pub key_dim: usize,
    /// Elements in a value.
    pub value_dim: usize,
    /// Whether the heads take the key heads in turn. If not, neighbours share one.
    pub alternating: bool,
}

impl ScanShape {
    /// The widest key.
    pub const MAX_KEY_DIM: usize = 1024;

    /// The width of a token's queries, keys and values together.
    pub fn input_width(self) -> usize {
        2 * self.key_heads * self.key_dim + self.heads * self.value_dim
    }

    /// The one whose query and key `head` uses.
    pub fn key_head(self, head: usize) -> usize {
        if self.alternating { head % self.key_heads } else { head / (self.heads / self.key_heads) }
    }
}

/// What a [`Scan`] writes into its state.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rule {
    /// Mamba2, where the keys and queries are called B and C. The step is clamped, `update = step * v`, and
    /// `skip * v` is added to the output. `x` is the values, the keys, and then the queries.
    Selective {
        /// A vector with an element for each head.
        skip: Value,
        /// The least step, and the most.
        step_limits: [f32; 2],
    },
    /// The gated delta rule: `update = sigmoid(beta) * (v - S k)`, with `S` already decayed. Each key and query is
    /// first divided by `sqrt(Σ x² + KEY_EPS)`, and the query by `sqrt(key_dim)` too. `x` is the queries, the keys,
    /// and then the values.
    GatedDelta {
        /// An element for each head of each token.
        beta: Value,
    },
}

/// A linear recurrence over each head's state `S`, a matrix of `value_dim` by `key_dim`. For each token in turn, with
/// `step = softplus(steps + step_bias)`: `S = exp(step * rate) * S + update kᵀ`, and the output is `S q`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Scan {
    /// The heads.
    pub shape: ScanShape,
    /// The update.
    pub rule: Rule,
    /// Queries, keys and values, head after head, in the rule's order.
    pub x: Value,
    /// An element for each head of each token.
    pub steps: Value,
    /// A vector with an element for each head.
    pub step_bias: Value,
    /// A vector with a negative element for each head.
    pub rates: Value,
    /// Laid out as `[head][value_dim][key_dim]`.
    pub state: State,
    /// Shaped like the values.
    pub out: Value,
}

impl Scan {
    /// Keeps a key of zeros finite under [`Rule::GatedDelta`].
    pub const KEY_EPS: f32 = 1e-6;

    /// The columns of `x` at which the queries, the keys and the values start.
    pub fn starts(&self) -> [usize; 3] {
        let keys = self.shape.key_heads * self.shape.key_dim;
        let values = self.out.width;
        match self.rule {
            Rule::Selective { .. } => [values + keys, values, 0],
            Rule::GatedDelta { .. } => [0, keys, 2 * keys],
        }
    }
}
