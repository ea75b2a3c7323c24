//! A back end's own way from a head to its tokens, and the ops that it stands for.

use crate::{BasicOp, Epilogue, FusedOp, InputPrecision, Mask, Op, Penalize, SamplingRow, Segment, Value};

/// A back end's private fusion of the ops from a head to its tokens. It gives the same tokens, need not leave the
/// logits behind, and is used by any program that ends in those ops.
#[derive(Clone, Debug)]
pub struct Shortcut {
    /// The index of the first op that it takes. It takes all from there on as they are, with no merge or fallback.
    pub first_op: usize,
    /// What runs that op.
    pub kernel: String,
    /// The memory that it adds, and reads in place of that op's weights.
    pub bytes: u64,
    /// The most rows for which it is the faster way. With a small head there may be none.
    pub most_rows: usize,
    /// Whether it is the faster way for a row with these settings, and with this many logits.
    pub suits: fn(&SamplingRow, usize) -> bool,
}

impl Shortcut {
    /// Whether a step with so many `rows`, which have these `settings`, should take it.
    pub fn pays(&self, rows: usize, settings: &[SamplingRow], vocabulary: usize) -> bool {
        rows <= self.most_rows && settings.iter().all(|row| (self.suits)(row, vocabulary))
    }
}

/// The last ops of a program: a bare head, penalties, masks and sampling.
#[derive(Clone, Copy)]
pub struct SampledHead {
    /// The index of the head among the ops.
    pub first_op: usize,
    /// Its weights.
    pub segment: Segment,
    /// Its input.
    pub x: Value,
    /// The op after it, which names the logits.
    pub penalize: Penalize,
    /// The op after that.
    pub mask: Mask,
    /// Those of sampling.
    pub settings: Value,
}

impl SampledHead {
    /// How many they are.
    pub const OPS: usize = 4;

    /// Finds one at the end of `ops`.
    pub fn find(ops: &[Op]) -> Option<Self> {
        let &[
            Op::Fused(FusedOp::Linear(ref head)),
            Op::Basic(BasicOp::Penalize(penalize)),
            Op::Basic(BasicOp::Mask(mask)),
            Op::Fused(FusedOp::Sample { logits, settings, .. }),
        ] = ops.last_chunk::<{ Self::OPS }>()?
        else {
            return None;
        };
        let is_bare = head.norm.is_none()
            && head.extras.is_empty()
            && head.precision == InputPrecision::Float
            && head.epilogue == Epilogue::Store(vec![logits]);
        let segment = *head.segments.first().filter(|_| is_bare && [penalize.logits, mask.logits] == [logits; 2])?;
        Some(Self { first_op: ops.len() - Self::OPS, segment, x: head.x, penalize, mask, settings })
    }
}
