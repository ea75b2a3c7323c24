//! What a link of `ring_gemv.cu` is told of a product's extras, and which of them it takes.

use ternion_gpu_common::packing::COLUMN_MULTIPLE;
use ternion_plan::{Activation, DType, Extras, InputPrecision, Layout, Linear};

use super::activation_name;
use super::chain::WARPS;
use crate::launch::{Arg, Argument, args};
use crate::source::Source;

/// `StagedSpans` in `ring_rotation.cuh`, which hold whole blocks of the Hadamard transform.
const STAGED_SPANS: usize = 2 * WARPS;
/// `POSTED_WORDS` in `ring_chain.cuh`.
const MOST_RANKS: usize = 128;

/// Whether a link of so many `tokens` can have those of `linear`.
pub fn suit(linear: &Linear, tokens: usize) -> bool {
    let Extras { gating, change, adapters } = &linear.extras;
    // An activation's constants hold for a whole chain, and a head lies within a span.
    let takes_gating = gating.is_none_or(|it| {
        let divides_span = |width: usize| width >= 4 && COLUMN_MULTIPLE.is_multiple_of(width);
        it.activation.constants().is_none() && it.norm.is_none_or(|norm| divides_span(norm.weight.width))
    });
    let takes_change = change.is_none_or(|it| (2..=STAGED_SPANS).contains(&(it.block / COLUMN_MULTIPLE)));
    let mut weights = adapters.iter().flat_map(|it| [it.down, it.up]);
    let takes_adapters =
        weights.all(|it| it.layout == Layout::Dense(adapter_type(linear))) && ranks(linear) <= MOST_RANKS;
    let takes_tokens = tokens == 1 || !needs_whole_input(linear);
    linear.extras.is_empty()
        || linear.precision == InputPrecision::Float && takes_gating && takes_change && takes_adapters && takes_tokens
}

/// Whether its input cannot be taken in panels.
pub fn needs_whole_input(linear: &Linear) -> bool {
    linear.extras.change.is_some() || !linear.extras.adapters.is_empty()
}

/// Those of all its adapters together.
pub fn ranks(linear: &Linear) -> usize {
    linear.extras.adapters.iter().map(|it| it.down.rows).sum()
}

fn most_rank(linear: &Linear) -> usize {
    linear.extras.adapters.iter().map(|it| it.down.rows).max().unwrap_or(0)
}

/// Without a change of basis, one quad stands in for them.
pub fn staged_bytes(linear: &Linear) -> usize {
    (if linear.extras.change.is_some() { STAGED_SPANS * COLUMN_MULTIPLE } else { 4 }) * size_of::<f32>()
}

/// `InnerColumns` in `ring_adapters.cuh`.
pub fn inner_bytes(linear: &Linear) -> usize {
    Linear::MAX_SEGMENTS * most_rank(linear).next_multiple_of(8) * size_of::<f32>()
}

fn adapter_type(linear: &Linear) -> DType {
    if let Some(Layout::Dense(dtype)) = linear.extras.adapters.first().map(|it| it.down.layout) {
        dtype
    } else {
        DType::F16
    }
}

pub fn define(source: Source, linear: &Linear) -> Source {
    let Extras { gating, change, .. } = linear.extras;
    source
        .define("GATED", gating.is_some())
        .define("GATING", activation_name(gating.map_or(Activation::Silu, |it| it.activation)))
        .define("HEAD_COLS", format!("{}u", gating.and_then(|it| it.norm).map_or(0, |norm| norm.weight.width)))
        .define("ROTATED_SPANS", change.map_or(0, |it| it.block / COLUMN_MULTIPLE))
        .define("SIGNED", change.is_some_and(|it| it.signs.is_some()))
        .define("REORDERED", change.is_some_and(|it| it.order.is_some()))
        .define("RANKS", ranks(linear))
        .define("MOST_RANK", most_rank(linear))
        .define("ADAPTER", adapter_type(linear))
}

/// The fields of `Gating`, `Change` and each `Adapter` in `ring_link.cuh`.
pub fn args(linear: &Linear) -> Vec<Argument> {
    let Extras { gating, change, adapters } = &linear.extras;
    let norm = gating.and_then(|it| it.norm);
    let eps = norm.map_or(0.0, |it| it.eps);
    let of_gating = args![gate: gating.map(|it| it.gate), norm: norm.map(|it| it.weight), eps, padding: 0];
    let of_change = args![order: change.and_then(|it| it.order), signs: change.and_then(|it| it.signs)];
    let of_segment = |segment: usize| match adapters.iter().find(|it| it.segment == segment) {
        Some(it) => {
            let scale = it.down.multiplier() * it.up.multiplier();
            args![down: Arg::Weight(it.down), scales: it.scales, up: Arg::Weight(it.up), scale, rank: it.down.rows]
        }
        None => args![down: Arg::NULL, scales: Arg::NULL, up: Arg::NULL, scale: 0.0, rank: 0],
    };
    of_gating.into_iter().chain(of_change).chain((0..Linear::MAX_SEGMENTS).flat_map(of_segment)).collect()
}
