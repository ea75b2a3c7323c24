//! The bytes that decode has to read, which are the denominator of its speed.

use std::ops::RangeInclusive;

use ternion_plan::{Backend, BasicOp, FusedOp, Moe, Op, Routing, RowClass, Rows, SamplingRow, Segment, Select, Stage};

use crate::{Blueprint, Model};

impl Blueprint {
    /// The mean bytes read for each token, when `batch` sequences decode together and attend over each of `lengths`
    /// in turn. They share the matrices, and each has its own cache and states. What little a shortcut reads of the
    /// head itself is not counted, and neither are drafts.
    pub fn bytes_per_token(
        &self,
        backend: &dyn Backend,
        batch: usize,
        lengths: RangeInclusive<usize>,
        settings: &SamplingRow,
    ) -> u64 {
        let programs =
            self.programs.iter().filter(|program| program.model == Model::Main && program.streaming.is_none());
        let mut shortcuts = programs.clone().flat_map(|program| &program.shortcut);
        let takes_shortcut = shortcuts.any(|shortcut| shortcut.pays(batch, &[*settings], self.resources.vocabulary));
        let idle = if takes_shortcut { Stage::Head } else { Stage::Shortcut };
        let mut bytes = 0.0;
        for program in programs.filter(|it| it.class == RowClass::of(batch) && it.stage != idle) {
            for (index, step) in program.steps.iter().enumerate() {
                let shortcut = program.shortcut.as_ref().filter(|shortcut| shortcut.first_op == index);
                let weights = shortcut.map_or_else(|| weight_bytes(&step.op, batch, backend), |it| it.bytes as f64);
                bytes += weights / batch as f64 + cache_bytes(&step.op, lengths.clone()) + state_bytes(&step.op) as f64;
            }
        }
        bytes as u64
    }
}

/// The weights that `op` reads for `batch` tokens.
pub fn weight_bytes(op: &Op, batch: usize, backend: &dyn Backend) -> f64 {
    let weights: u64 = op.operands().weights.iter().map(|&weight| backend.packed_bytes(weight)).sum();
    weights as f64 * share_read(op, batch)
}

/// The share of its matrices that `op` reads for `batch` tokens, if they choose their experts independently and evenly.
pub fn share_read(op: &Op, batch: usize) -> f64 {
    if let Op::Basic(BasicOp::Embed { table, .. }) = op {
        batch as f64 / table.rows as f64
    } else if let Op::Basic(BasicOp::IndexedMatMul { weight, chosen, .. })
    | Op::Fused(FusedOp::Moe(Moe { up: Segment { weight, .. }, routing: Routing { chosen, .. }, .. })) = op
    {
        1.0 - (1.0 - chosen.width as f64 / weight.experts as f64).powi(batch as i32)
    } else {
        1.0
    }
}

/// The keys and values that one token of `op` sees, as a mean over `lengths`.
pub fn cache_bytes(op: &Op, lengths: RangeInclusive<usize>) -> f64 {
    let (cache, window) = match op {
        Op::Basic(BasicOp::PlainAttention(attention)) | Op::Fused(FusedOp::Attention { attention, .. }) => {
            (attention.cache, attention.selection.map(|it| it.kept() * it.size).or(attention.window))
        }
        Op::Fused(FusedOp::LatentAttention(attention)) => (attention.cache(), None),
        Op::Basic(BasicOp::Select(Select { keys, selection, .. })) => {
            let groups = lengths.clone().map(|length| length / selection.size).filter(|&it| it > selection.kept());
            return (keys.token_bytes() * groups.sum::<usize>()) as f64 / lengths.count() as f64;
        }
        Op::Basic(_) | Op::Fused(_) => return 0.0,
    };
    let seen: usize = lengths.clone().map(|length| length.min(window.unwrap_or(length))).sum();
    let bytes_each = cache.keys.token_bytes() + if cache.values == cache.keys { 0 } else { cache.values.token_bytes() };
    bytes_each as f64 * seen as f64 / lengths.count() as f64
}

/// The recurrent state that `op` reads for one sequence.
pub fn state_bytes(op: &Op) -> usize {
    op.operands().reads.into_iter().filter(|value| value.rows == Rows::Slots).map(|state| state.row_bytes()).sum()
}
