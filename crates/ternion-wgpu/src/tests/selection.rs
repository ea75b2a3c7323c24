//! What can be checked about the choice of shaders with no device.

use ternion_gpu_common::packing;
use ternion_models::{Bits, ModelConfig, RandomFormat, RandomWeights};
use ternion_plan::{NoFuse, Op, RowClass, Stage, lower_for};

use super::{APPLE, NVIDIA};
use crate::features::Features;
use crate::launch::Binding;
use crate::select::Selector;

const MODELS: &[&str] = &["bitnet-2b", "qwen3-30b-a3b"];

/// The distinct ops of real `models`, each after the name of its model.
pub(super) fn model_ops(features: Features, class: RowClass, models: &[&'static str]) -> Vec<(&'static str, Op)> {
    let mut all = Vec::<(_, Op)>::new();
    for &name in models {
        let weights = match name {
            "bitnet-2b" => RandomWeights::new(RandomFormat::Ternary, RandomFormat::Bf16),
            _ => RandomWeights::new(RandomFormat::Affine(Bits::Four), RandomFormat::Affine(Bits::Four)),
        };
        let mut plan = ternion_models::record(&ModelConfig::preset(name).unwrap(), &weights).unwrap();
        let offered = |op: &Op| Selector::choices(features, class, op).next().map(|(_, kernel)| kernel);
        let ops = plan.stages[..Stage::Shortcut as usize].concat();
        for step in lower_for(&mut plan.graph, &ops, class, features.api.kind(), offered, NoFuse::default()).unwrap() {
            assert!(step.fallback_of.is_none() || !MODELS.contains(&name), "{}", step.op);
            if all.iter().all(|(_, seen)| seen.to_string() != step.op.to_string()) {
                all.push((name, step.op));
            }
        }
    }
    all
}

/// `UPDATE_EXPECT=1 cargo test` accepts a change.
#[test]
fn each_device_chooses_the_shaders_of_its_snapshot() {
    for (name, features) in [("apple", APPLE), ("nvidia", NVIDIA)] {
        let mut lines = String::new();
        for class in RowClass::ALL {
            for (model, op) in model_ops(features, class, MODELS) {
                let (_, kernel) = Selector::choices(features, class, &op).next().unwrap();
                lines += &format!("{model} {class:?}: {op}: {kernel}\n");
            }
        }
        expect_test::expect_file![format!("{}/tests/snapshots/{name}.txt", env!("CARGO_MANIFEST_DIR"))]
            .assert_eq(&lines);
    }
}

#[test]
fn bitnets_head_is_read_once_in_pieces_that_fit_a_binding() {
    let features = Features { binding_bytes: 128 << 20, ..NVIDIA };
    let is_large = |op: &Op| op.operands().weights.iter().any(|&it| packing::bytes(it) > 600_000_000);
    let ops = Vec::from_iter(model_ops(features, RowClass::One, MODELS).into_iter().map(|(_, op)| op).filter(is_large));
    assert_eq!(Vec::from_iter(ops.iter().map(Op::name)), ["embed", "linear"]);
    for op in ops {
        let (launches, _) = Selector::choices(features, RowClass::One, &op).next().unwrap();
        let mut rows = 0;
        for binding in launches.iter().flat_map(|launch| &launch.bindings) {
            if let Binding::Weights(piece) = binding {
                assert_eq!(piece.first, rows);
                assert!(piece.count * packing::row_bytes(piece.weight.layout, piece.weight.cols) <= 128 << 20);
                rows += piece.count;
            }
        }
        assert_eq!((launches.len(), rows), (5, 128_256));
    }
}
