//! LoRA adapters, against the weights that PEFT merged and against mlx-lm. Each is named after its base.

use serde_json::json;
use ternion::{ModelBuilder, Quantization, Request};

use crate::architectures::{errors, score, tolerance};
use crate::support::{builder, copy_of, data, set_key};

pub fn adapter(name: &str) -> String {
    data("adapters").join(name).to_str().unwrap().into()
}

fn refusal(model: ModelBuilder) -> String {
    model.context_size(64).load().err().expect("it is refused").to_string()
}

#[test]
fn each_gives_its_references_scores_over_safetensors_and_over_gguf() {
    let peft = ["granite", "phi3-long", "glm4", "nemotron-h", "qwen3.5-moe"];
    let over_gguf = peft.map(|name| (name, format!("gguf-{name}"), ""));
    let own = peft.into_iter().chain(["qwen3", "gpt2", "mlx-qwen3"]).map(|name| (name, name.into(), ""));
    for (name, base, file) in own.chain(over_gguf).chain([("granite", "gguf-granite".into(), "/adapter.gguf")]) {
        let fixture = format!("adapters/{name}");
        let adapted = builder(data(&base)).adapter(adapter(&format!("{name}{file}")));
        for logprobs in score(adapted, &fixture, &[512, 7, 1]) {
            let errors = errors(&logprobs, &fixture);
            assert!(errors.are_within(tolerance(&fixture)), "{name}{file} over {base}: {errors:?}");
        }
        let without = errors(&score(builder(data(&base)), &fixture, &[512])[0], &fixture);
        assert!(without.mean > 5.0 * tolerance(&fixture).mean, "{name} hardly changes {base}: {without:?}");
    }
}

#[test]
fn several_add_up_whatever_their_types_and_ranks() {
    let opposite = copy_of(adapter("mlx-qwen3"));
    set_key(opposite.path().join("adapter_config.json"), "lora_parameters", json!({"scale": -0.5}));
    let places = [adapter("mlx-qwen3"), adapter("qwen3"), opposite.path().to_str().unwrap().into()];
    let model = places.into_iter().fold(builder(data("qwen3")), ModelBuilder::adapter);
    let errors = errors(&score(model, "adapters/qwen3", &[512])[0], "adapters/qwen3");
    assert!(errors.are_within(tolerance("adapters/qwen3")), "{errors:?}");
}

#[test]
fn one_applies_over_weights_that_are_quantized_as_they_load() {
    let converted = score(builder(data("mlx-qwen3")).adapter(adapter("qwen3")), "qwen3", &[512]);
    let quantized = builder(data("qwen3")).quantize(Quantization::EightBit).adapter(adapter("qwen3"));
    assert_eq!(score(quantized, "qwen3", &[512]), converted);
}

#[test]
fn requests_in_one_batch_get_their_own_and_share_no_prefix_with_others() {
    let base = || builder(data("qwen3")).context_size(256);
    let request =
        || Request::raw("the quick brown fox jumps over the lazy dog, ".repeat(3)).temperature(0.0).max_tokens(6);
    let alone = |model: ModelBuilder| {
        let mut model = model.load().unwrap();
        let mut generation = model.generate(&request()).unwrap();
        generation.by_ref().for_each(|text| drop(text.unwrap()));
        generation.tokens().to_vec()
    };
    let expected = [base(), base().adapter(adapter("qwen3")), base().adapter(adapter("mlx-qwen3"))].map(alone);
    assert!(expected[0] != expected[1] && expected[1] != expected[2] && expected[2] != expected[0], "{expected:?}");

    let with_both = || base().named_adapter("peft", adapter("qwen3")).named_adapter("mlx", adapter("mlx-qwen3"));
    let model = with_both().prompt_lookup(true).load_shared().unwrap();
    for cached in [0, 128] {
        let requests = [request(), request().adapter("peft"), request().adapter("mlx")];
        for (mut reply, expected) in requests.map(|it| model.generate(&it).unwrap()).into_iter().zip(&expected) {
            reply.blocking().for_each(|text| drop(text.unwrap()));
            assert_eq!((reply.tokens(), reply.cached_tokens()), (&expected[..], cached));
        }
    }
    assert!(model.generate(&request().adapter("other")).err().unwrap().to_string().contains("no adapter `other`"));
    let unchosen = errors(&score(with_both(), "qwen3", &[512])[0], "qwen3");
    assert!(unchosen.are_within(tolerance("qwen3")), "{unchosen:?}");
}

#[test]
fn a_setting_that_is_not_applied_is_refused_by_its_name() {
    for (name, key, value) in [
        ("qwen3", "use_dora", json!(true)),
        ("qwen3", "modules_to_save", json!(["lm_head"])),
        ("qwen3", "target_parameters", json!(["mlp.experts.down_proj"])),
        ("qwen3", "bias", json!("all")),
        ("qwen3", "peft_type", json!("IA3")),
        ("qwen3", "init_lora_weights", json!("pissa_niter_4")),
        ("qwen3", "init_lora_weights", json!("astra")),
        ("mlx-qwen3", "fine_tune_type", json!("dora")),
    ] {
        let copy = copy_of(adapter(name));
        set_key(copy.path().join("adapter_config.json"), key, value);
        let refusal = refusal(builder(data("qwen3")).adapter(copy.path().to_str().unwrap()));
        assert!(refusal.contains(&format!("`{key}` is ")) && refusal.contains("not applied"), "{refusal}");
    }
}

#[test]
fn one_that_does_not_fit_its_base_is_refused() {
    for (base, place, cause) in [
        ("gemma3", adapter("qwen3"), "another model's adapter"),
        ("qwen3", adapter("gpt2"), "adapts none of this model's projections"),
        ("granite", adapter("granite/adapter.gguf"), "needs its base model as GGUF"),
        ("gguf-glm4", adapter("granite/adapter.gguf"), "is `granite`, but the model's is `glm4`"),
        ("gguf-granite", adapter("../gguf-granite/model.gguf"), "is no adapter"),
        ("qwen3", adapter("../qwen3"), "is no adapter"),
    ] {
        let refusal = refusal(builder(data(base)).adapter(place));
        assert!(refusal.contains(cause), "{refusal}");
    }
    let twice = builder(data("qwen3")).named_adapter("a", adapter("qwen3")).named_adapter("a", adapter("qwen3"));
    assert!(refusal(twice).contains("a name of its own"));
}
