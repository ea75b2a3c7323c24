//! What the KV cache takes, and what its 8-bit form does to the answers.

use serde_json::{Value, json};
use ternion::KvCache;
use ternion_models::Checkpoint;
use ternion_plan::{Builder, CacheType};

use crate::architectures::tolerance;
use crate::commands::ternion;
use crate::interpreter::{self, interpret_on};
use crate::support::{Errors, builder, data, json, numbers};

/// The language model of Gemma 3 27B as it is published, with these further keys.
fn cache_bytes_of_gemma(keys: Value, options: &[&str]) -> f64 {
    let mut text = json!({"model_type": "gemma3_text", "hidden_size": 5376, "intermediate_size": 21_504, "head_dim": 128,
        "num_hidden_layers": 62, "num_attention_heads": 32, "num_key_value_heads": 16, "query_pre_attn_scalar": 168,
        "sliding_window": 1024, "rope_scaling": {"rope_type": "linear", "factor": 8.0}});
    text.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
    // Narrow layers leave the cache as it is, and let any machine plan the model.
    text["hidden_size"] = json!(64);
    text["intermediate_size"] = json!(64);
    text["num_key_value_heads"] = json!(1);
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, json!({"model_type": "gemma3", "text_config": text}).to_string()).unwrap();
    let args = ["plan", "--random", file.path().to_str().unwrap(), "--ctx-size", "32768", "--json"];
    let ran = ternion(&[&args, options].concat(), b"");
    assert_eq!(ran.status, 0, "{}", ran.stderr);
    ran.stdout.parse::<Value>().unwrap()["cache_bytes"].as_f64().unwrap()
}

#[test]
fn windows_take_a_fraction_of_the_memory_and_codes_about_half() {
    let full = cache_bytes_of_gemma(json!({"sliding_window_pattern": 1}), &[]);
    assert_eq!(full, 62.0 * 32_768.0 * 2.0 * 128.0 * 2.0);
    let windowed = cache_bytes_of_gemma(json!({}), &[]);
    assert!((10.0 / 62.0..0.3).contains(&(windowed / full)), "{}", windowed / full);
    assert_eq!(cache_bytes_of_gemma(json!({}), &["--kv-cache", "8bit"]) / windowed, 8.5 / 16.0);
}

/// A number near the middle of two codes may round either way, so the kernels are held to the scalar reference only
/// as closely as that is to the model without codes.
#[test]
fn with_codes_the_scores_are_those_of_the_scalar_reference_and_near_the_models() {
    for name in ["gemma3", "gemma3-vision", "gpt2", "mistral"] {
        let expected = json(data(name).join("expected.json"));
        let text = expected["text"].as_str().unwrap();
        let load = |no_fuse| {
            builder(data(name)).kv_cache(KvCache::EightBit).no_fuse(no_fuse).context_size(512).load().unwrap()
        };
        let mut models = ["bf16", "all"].map(load);
        let tokens = models[0].score(text).unwrap().tokens;

        let Checkpoint { config, weights, .. } = Checkpoint::open(&data(name)).unwrap();
        let (plan, values) =
            interpret_on(Builder::default().with_cache_type(CacheType::Int8), &config, &*weights, &tokens);
        let reference = interpreter::logprobs(&plan, &values);
        let narrowed = Vec::from_iter(reference.iter().map(|&logprob| logprob as f32));
        let drift = Errors::between(&narrowed, &numbers(&expected["logprobs"]));
        assert!((1e-3..0.03).contains(&drift.mean), "{name}: the codes move its scores by {drift:?}");
        for (model, chunk) in [(0, 512), (0, 7), (0, 1), (1, 50)] {
            let errors = Errors::between(&models[model].score_in_chunks(text, chunk).unwrap().logprobs, &reference);
            assert!(errors.are_within(tolerance(name).plus(drift)), "{name}: {errors:?} in chunks of {chunk}");
        }
    }
}
