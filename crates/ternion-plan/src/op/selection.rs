//! The operands of sparse attention, in which a token sees only some groups of neighbouring positions.

use crate::{Batch, Store, Value};

/// The groups that each token sees.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Selection {
    /// For each token (`U32`), in rising order: the complete groups that it keeps, and then the one after its last complete one.
    /// Until it has more than it keeps, they are simply the first of all. It sees no position after its own.
    pub groups: Value,
    /// The positions in a group.
    pub size: usize,
}

impl Selection {
    /// The most complete groups that a token sees.
    pub fn kept(self) -> usize {
        self.groups.width - 1
    }

    /// How many positions a token at `position` sees.
    #[inline]
    pub fn seen(self, position: usize) -> usize {
        (position + 1).min(self.kept() * self.size + (position + 1) % self.size)
    }
}

/// Keeps the complete groups with the highest scores: a NaN first, and the earlier of equals. A group's key is that of its
/// last position, and its score is the sum over the heads of `max(q · key, 0)`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Select {
    /// Queries, head after head: at most [`Self::MAX_QUERY_WIDTH`] numbers.
    pub q: Value,
    /// It has one head.
    pub keys: Store,
    /// The step's layout.
    pub batch: Batch,
    /// The result.
    pub selection: Selection,
}

impl Select {
    /// What fits in every GPU's shared memory.
    pub const MAX_QUERY_WIDTH: usize = 8192;

    /// Query heads.
    pub fn heads(&self) -> usize {
        self.q.width / self.keys.head_dim
    }
}
