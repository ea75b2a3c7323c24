//! How the steps of a real model are spread over submissions, with no device.

use ternion_models::{Bits, ModelConfig, RandomFormat, RandomWeights};
use ternion_plan::{FusedOp, NoFuse, Op, RowClass, Sizes, Stage, lower_for};

use super::{APPLE, NVIDIA, RDNA3};
use crate::features::Features;
use crate::launch::RowSlice;
use crate::select::Selector;
use crate::watchdog::Load;

/// The multiply-adds in each submission of a step of Llama 8B, counted from its ops and not from their launches. A step
/// is either one prompt's, or all in decode.
fn submissions(features: Features, tokens: usize, sequences: usize, context: usize) -> Vec<f64> {
    let four_bits = RandomFormat::Affine(Bits::Four);
    let weights = RandomWeights::new(four_bits, four_bits);
    let mut plan = ternion_models::record(&ModelConfig::preset("llama-8b").unwrap(), &weights).unwrap();
    let class = RowClass::of(tokens);
    let singles = if tokens == sequences { tokens } else { 0 };
    let sizes = Sizes { tokens, sequences, singles, longest: context, ..Sizes::default() };
    let step = RowSlice { sizes, rows: tokens, is_first: true };
    let offered = |op: &Op| Selector::choices(features, class, op).next().map(|(_, kernel)| kernel);
    let body = &plan.stages[Stage::Body as usize];
    let mut all = vec![0.0];
    let mut load = Load::default();
    for lowered in lower_for(&mut plan.graph, body, class, features.api.kind(), offered, NoFuse::default()).unwrap() {
        let for_token = if let Op::Fused(FusedOp::Attention { attention, .. }) = lowered.op {
            2 * attention.q.width * context
        } else if let Op::Fused(FusedOp::Linear(linear)) = &lowered.op {
            linear.segments.iter().map(|it| it.weight.rows * it.weight.cols).sum()
        } else {
            0
        };
        for launch in Selector::choices(features, class, &lowered.op).next().unwrap().0 {
            let is_helper = ["prepare_input", "rope_append", "join_attention"].contains(&launch.name);
            for part in launch.parts(step, features.speed) {
                while !load.admit(&part) {
                    load = Load::default();
                    all.push(0.0);
                }
                let share = if is_helper { 0.0 } else { part.groups.len() as f64 / part.all_groups as f64 };
                *all.last_mut().unwrap() += share * (tokens * for_token) as f64;
            }
        }
    }
    all
}

#[test]
fn no_submission_of_a_long_step_outlasts_the_watchdog_on_a_slow_gpu() {
    // What two RDNA 2 compute units do in 2 s at a tenth of their peak, and likewise a GPU five times as fast.
    for (features, most) in [(RDNA3.plain(), 56e9), (RDNA3, 280e9), (APPLE, 280e9)] {
        for (tokens, sequences, context) in [(512, 1, 512), (512, 1, 120_000), (32, 32, 120_000), (1, 1, 1 << 20)] {
            let submissions = submissions(features, tokens, sequences, context);
            assert!(submissions.iter().sum::<f64>() > 250e9, "nothing was counted");
            let largest = submissions.into_iter().fold(0.0, f64::max);
            assert!(largest <= most, "{largest:e} multiply-adds for {tokens} tokens at {context}");
        }
    }
}

#[test]
fn a_discrete_gpu_still_gets_an_ordinary_step_of_decode_whole() {
    for (batch, context) in [(1, 32_000), (8, 2000), (32, 1000)] {
        assert_eq!(submissions(NVIDIA, batch, batch, context).len(), 1, "{batch} sequences at {context}");
    }
}
