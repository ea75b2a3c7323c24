//! Random weights must load a device as real ones do, or benchmarks mislead.

use serde_json::json;
use ternion_models::{Bits, ModelConfig, RandomFormat, RandomWeights};
use ternion_plan::{BasicOp, FusedOp, Op, Stage};

use crate::interpreter::interpret;
use crate::support::{copy_of, data, set_key};

const LAYERS: usize = 48;
const EXPERTS: usize = 16;

#[test]
fn deep_random_models_keep_their_size_and_use_all_their_experts() {
    let tokens: Vec<u32> = (0..200).map(|position| position * 7919 % 4096).collect();
    let four_bit = RandomFormat::Affine(Bits::Four);
    let mamba: Vec<_> = (0..LAYERS).map(|layer| if layer % 8 == 5 { "attention" } else { "mamba" }).collect();
    for (name, format, layer_types) in [
        ("qwen3-moe", four_bit, json!(null)),
        ("qwen2-moe", RandomFormat::Affine(Bits::Eight), json!(null)),
        ("qwen3.5-moe", RandomFormat::Bf16, json!(null)),
        ("granitehybrid-moe", four_bit, json!(mamba)),
    ] {
        let copy = copy_of(data(name));
        let keys = json!({"num_hidden_layers": LAYERS, "num_local_experts": EXPERTS, "vocab_size": 4096,
            "layer_types": layer_types});
        for (key, value) in keys.as_object().unwrap() {
            set_key(copy.path().join("config.json"), key, value.clone());
        }
        let config = ModelConfig::read(&copy.path().join("config.json")).unwrap();
        let (plan, mut values) = interpret(&config, &RandomWeights::new(format, format), &tokens);

        let mut used = Vec::new();
        for op in &plan.stages[Stage::Body as usize] {
            let Op::Fused(FusedOp::Moe(moe)) = op else { continue };
            values.run(&BasicOp::Route(moe.routing).into());
            let out = values.get(moe.out);
            let size = (out.iter().map(|x| x * x).sum::<f64>() / out.len() as f64).sqrt();
            assert!((0.1..3.0).contains(&size), "{name}: a mixture's output has size {size}");
            let chosen = values.get(moe.routing.chosen);
            let share = |expert| chosen.iter().filter(|&&it| it == expert as f64).count() as f64 / chosen.len() as f64;
            // How many experts, evenly used, would give two choices the same chance to coincide.
            used.push((0..EXPERTS).map(|expert| share(expert).powi(2)).sum::<f64>().recip());
        }
        let least = used.iter().copied().reduce(f64::min).unwrap();
        assert!(least > 0.75 * EXPERTS as f64, "{name} spreads its tokens over {used:.1?} experts");
    }
}
