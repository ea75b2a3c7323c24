//! Cases for sparse attention, and for the choice of what it sees.

use super::attention::{Heads, Sequences, one_store, plainly_attending};
use crate::verify::case::Case;
use crate::{Attention, BasicOp, CacheType, DType, FusedOp, Rows, Select, Selection};

/// The groups that a token keeps, and the positions in each.
type Budget = (usize, usize);

pub fn cases() -> Vec<Case> {
    let batch = Vec::from_iter((0..12).map(|sequence| (sequence * 29, 1)));
    let steps: [(Heads, Sequences<'_>, Budget, CacheType); 11] = [
        ((2, 1, 64), &[], (4, 4), CacheType::F16),
        ((4, 1, 128), &[(9, 1)], (4, 4), CacheType::F16),
        ((12, 1, 256), &[(702, 1)], (40, 4), CacheType::F16),
        ((4, 2, 64), &[(5003, 1)], (300, 2), CacheType::Int8),
        // With one head, half of the scores are zero, and the last that is kept is one of those.
        ((1, 1, 32), &[(400, 1), (299, 3)], (70, 4), CacheType::F16),
        ((6, 2, 128), &[(0, 70), (130, 1)], (6, 4), CacheType::F16),
        ((5, 1, 20), &[(60, 40)], (5, 3), CacheType::Int8),
        ((2, 1, 64), &[(100, 12)], (1, 48), CacheType::F16),
        ((2, 2, 64), &[(30, 600)], (9, 1), CacheType::F16),
        ((4, 1, 64), &batch, (16, 4), CacheType::F16),
        ((2, 1, 64), &[(0, 20), (2028, 20)], (512, 4), CacheType::F16),
    ];
    steps.into_iter().flat_map(of_step).collect()
}

pub fn quick() -> Vec<Case> {
    let steps: [Sequences<'_>; 2] = [&[(70, 1)], &[(33, 1), (10, 12)]];
    steps.into_iter().flat_map(|step| of_step(((2, 1, 64), step, (4, 4), CacheType::F16))).collect()
}

/// Those of Qwen3.8-Flash-Next.
pub fn at_model_shapes() -> Vec<Case> {
    let steps: [Sequences<'_>; 3] = [&[(575, 1)], &[(20_000, 1)], &[(2500, 1), (2030, 40)]];
    let of_model = |step| {
        [select((4, 128), step, (512, 4), CacheType::F16), attend((24, 2, 256), step, (512, 4), CacheType::F16, true)]
    };
    steps.into_iter().flat_map(of_model).collect()
}

fn of_step((heads, step, budget, cache_type): (Heads, Sequences<'_>, Budget, CacheType)) -> [Case; 3] {
    let [plain, fused] = [false, true].map(|is_fused| attend(heads, step, budget, cache_type, is_fused));
    [select((heads.0, heads.2), step, budget, cache_type), plain, fused]
}

fn select((heads, head_dim): (usize, usize), step: Sequences<'_>, (kept, size): Budget, cache_type: CacheType) -> Case {
    let (mut d, keys, batch) = one_store((heads, head_dim), step, cache_type, true);
    let q = d.input(heads * head_dim, DType::F32, 2.0);
    let selection = Selection { groups: d.typed_output(Rows::Tokens, kept + 1, DType::U32), size };
    labelled(d.finish(BasicOp::Select(Select { q, keys, batch, selection })), (kept, size))
}

fn attend(heads: Heads, step: Sequences<'_>, (kept, size): Budget, cache_type: CacheType, is_fused: bool) -> Case {
    let (mut d, attention) = plainly_attending(heads, step, cache_type);
    let mut all_groups = Vec::new();
    for position in step.iter().flat_map(|&(cached, new)| cached..cached + new) {
        let complete = (position + 1) / size;
        let mut groups = d.random.permutation(complete);
        groups.truncate(kept);
        groups.sort();
        all_groups.extend(groups.into_iter().chain(complete..).take(kept + 1));
    }
    let selection = Some(Selection { groups: d.indices(Rows::Tokens, kept + 1, &all_groups), size });
    let attention = Attention { selection, ..attention };
    let case = match is_fused {
        true => d.finish(FusedOp::Attention { attention, incoming: None }),
        false => d.finish(BasicOp::PlainAttention(attention)),
    };
    labelled(case, (kept, size))
}

fn labelled(case: Case, (kept, size): Budget) -> Case {
    Case { label: format!("{}, {kept} groups of {size}", case.label), ..case }
}
