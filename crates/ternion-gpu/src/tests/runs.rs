//! The kernels that the small ops of real models become.

use ternion_models::{Bits, RandomFormat, RandomWeights};
use ternion_plan::{FusedOp, Op, RowClass, Sizes};

use super::{GFX1151, HOPPER, model_ops};
use crate::launch::Launch;
use crate::select::Selector;
use crate::target::Target;

const MODELS: [&str; 2] = ["inkling-2-mini", "qwen3.8-flash-next"];

fn body(selector: Selector, name: &str) -> Vec<Op> {
    let four_bits = RandomFormat::Affine(Bits::Four);
    model_ops(selector, name, RandomWeights::new(four_bits, four_bits), 1).1
}

/// Those of the runs in the models that have most.
pub(super) fn run_launches(target: Target, class: RowClass) -> Vec<Launch> {
    let selector = Selector::new(target, class, Sizes::default());
    let runs =
        MODELS.iter().flat_map(|name| body(selector, name)).filter(|op| matches!(op, Op::Fused(FusedOp::Rowwise(_))));
    runs.map(|op| selector.launches(&op).unwrap().remove(0)).collect()
}

#[test]
fn no_run_of_a_decode_step_is_cut_in_two() {
    for (target, name) in [HOPPER, GFX1151].into_iter().flat_map(|target| MODELS.map(|name| (target, name))) {
        let ops = body(Selector::new(target, RowClass::One, Sizes::default()), name);
        for pair in ops.windows(2) {
            assert!(pair.iter().any(|op| op.name() != "rowwise"), "{name}: {} and then {}", pair[0], pair[1]);
        }
    }
}
