//! The bytes that decode has to read, which are the denominator of its speed.

use std::ops::RangeInclusive;

use ternion_plan::{
    Attention, BLOCK_TOKENS, Backend, Moe, Op, Routing, RowClass, Rows, SamplingRow, ScreenedHead, Stage,
};

use crate::{Blueprint, Model};

impl Blueprint {
    /// The mean bytes read for each token, when `batch` sequences decode together and attend over each of `lengths`
    /// in turn. They share the matrices, and each has its own cache and states. The few rows that a screen lets
    /// through are not counted, and neither are drafts.
    pub fn bytes_per_token(
        &self,
        backend: &dyn Backend,
        batch: usize,
        lengths: RangeInclusive<usize>,
        settings: &SamplingRow,
    ) -> u64 {
        let routines = self.routines.iter().filter(|routine| routine.model == Model::Main);
        let has_screen = routines.clone().any(|routine| routine.stage == Stage::Screen);
        let screens = has_screen && ScreenedHead::suits(settings, self.plan.vocabulary);
        let idle = if screens { Stage::Head } else { Stage::Screen };
        let routines = routines.filter(|it| it.class == RowClass::of(batch) && it.stage != idle);
        let bytes = |op: &Op| {
            let operands = op.operands();
            let states = operands.reads.iter().filter(|value| value.rows == Rows::Slots);
            let states: usize = states.map(|state| state.row_bytes()).sum();
            weight_bytes(op, batch, backend) / batch as f64 + cache_bytes(op, lengths.clone()) + states as f64
        };
        routines.flat_map(|routine| &routine.steps).map(|step| bytes(&step.op)).sum::<f64>() as u64
    }
}

/// The weights that `op` reads for `batch` tokens.
pub fn weight_bytes(op: &Op, batch: usize, backend: &dyn Backend) -> f64 {
    let size = if op.is_shortcut() { Backend::screen_bytes } else { Backend::packed_bytes };
    let weights: u64 = op.operands().weights.iter().map(|&weight| size(backend, weight)).sum();
    weights as f64 * share_read(op, batch)
}

/// The share of its matrices that `op` reads for `batch` tokens, if they choose their experts independently and evenly.
fn share_read(op: &Op, batch: usize) -> f64 {
    if let Op::Embed { table, .. } = op {
        batch as f64 / table.rows as f64
    } else if let Op::IndexedMatMul { weight, chosen, .. }
    | Op::Moe(Moe { gate: weight, routing: Routing { chosen, .. }, .. }) = op
    {
        1.0 - (1.0 - chosen.width as f64 / weight.experts as f64).powi(batch as i32)
    } else {
        1.0
    }
}

/// The keys and values that one token of `op` sees, as a mean over `lengths`.
pub fn cache_bytes(op: &Op, lengths: RangeInclusive<usize>) -> f64 {
    let (Op::PlainAttention(attention) | Op::Attention { attention, .. }) = op else { return 0.0 };
    let Attention { cache, window, .. } = *attention;
    let seen: usize = lengths.clone().map(|length| length.min(window.unwrap_or(length))).sum();
    let bytes_each = (cache.keys.row_bytes() + cache.values.row_bytes()) / BLOCK_TOKENS;
    bytes_each as f64 * seen as f64 / lengths.count() as f64
}
