//! The size of a mixture of experts.

use ternion_formats::Result;
use ternion_formats::json::Object;
use ternion_plan::{Activation, ExpertGroups, Routing};

use super::values::{ExpertCount, Size, Width};
use crate::layers::Experts;

/// The routed experts, whose inner width is under `width_key`.
pub fn experts(json: &Object, width_key: &str, activation: Activation) -> Result<Experts> {
    experts_under(json, [count_key(json), "num_experts_per_tok", width_key], activation)
}

/// Likewise, in a family with its own keys for how many there are and how many a token takes.
pub fn experts_under(
    json: &Object,
    [count_key, per_token_key, width_key]: [&str; 3],
    activation: Activation,
) -> Result<Experts> {
    let count = json.require::<ExpertCount>(count_key)?.0;
    let per_token = json.size(per_token_key, count.min(Routing::MAX_CHOSEN))?;
    Ok(Experts::new(count, per_token, json.require::<Width>(width_key)?.0, activation))
}

/// As [`experts`], in a family that may have none.
pub fn optional_experts(json: &Object, width_key: &str, activation: Activation) -> Result<Option<Experts>> {
    let count = json.field::<Size<{ ExpertCount::MAX }, 0>>(count_key(json))?;
    count.filter(|count| count.0 > 0).map(|_| experts(json, width_key, activation)).transpose()
}

/// Transformers takes either spelling in every family.
fn count_key(json: &Object) -> &'static str {
    if json.mentions("num_local_experts") { "num_local_experts" } else { "num_experts" }
}

/// The groups that a router chooses among first, unless it keeps them all. Each count comes with its key in `source`.
pub fn expert_groups(
    source: &Object,
    experts: &Experts,
    (count_key, count): (&str, usize),
    (kept_key, kept): (&str, usize),
) -> Result<Option<ExpertGroups>> {
    if kept >= count {
        return Ok(None);
    }
    if !experts.count.is_multiple_of(count) || experts.count < 2 * count {
        return Err(source.error(
            count_key,
            format_args!("is {count}, but must divide the {} experts into groups of two or more", experts.count),
        ));
    }
    if kept * experts.count / count < experts.per_token {
        return Err(source.error(
            kept_key,
            format_args!("is {kept}, which leaves fewer than the {} experts that a token takes", experts.per_token),
        ));
    }
    Ok(Some(ExpertGroups { count, kept, sums_best_two: true }))
}
