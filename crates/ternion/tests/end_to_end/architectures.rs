//! A tiny checkpoint of each architecture, against what transformers or mlx-lm gave in f32.

use std::path::Path;

use serde_json::json;
use ternion::{BackendKind, ModelBuilder, Quantization};
use ternion_cpu::{CpuBackend, Isa};
use ternion_models::Checkpoint;
use ternion_service::Prompter;

use crate::interpreter::{self, interpret};
use crate::support::{Errors, builder, copy_of, data, device, json, model_in, numbers, set_key};

/// The errors in log-probabilities that the f16 cache explains.
const CACHE_ERROR: Errors = Errors::with_mean(0.002);

/// The tolerance where products round their inputs: to int8 for packed weights, and else to the weights' type.
/// A fixture's `drift` is how far that moved its reference. Other roundings of that size move it about as far, though
/// the largest move varies more than the mean.
fn with_rounded_inputs(name: &str) -> Errors {
    let expected = json(data(name).join("expected.json"));
    let drifts = expected.get("with_fp8_inputs").filter(|_| device() == "cuda").unwrap_or(&expected);
    let [mean, largest] = ["drift", "largest_drift"].map(|key| drifts[key].as_f64().unwrap());
    CACHE_ERROR.plus(Errors { mean: 1.5 * mean, largest: 3.0 * largest })
}

pub fn tolerance(name: &str) -> Errors {
    let packed = [
        "mlx-",
        "ternary-",
        "gguf-llama-mixed",
        "gguf-qwen3-moe-",
        "gguf-nvfp4",
        "nvfp4-",
        "gguf-bonsai",
        "gguf-maple",
        "gpt-oss-mxfp4",
        "gguf-gpt-oss",
    ];
    let integers = ["awq", "gptq-", "compressed-", "adapters/mlx-"];
    let has_int8_inputs = packed.iter().chain(&integers).any(|start| name.starts_with(start));
    if device() == "cpu" && !has_int8_inputs { CACHE_ERROR } else { with_rounded_inputs(name) }
}

/// The log-probabilities of the text of the fixture `name`.
pub fn score(model: ModelBuilder, name: &str, chunks: &[usize]) -> Vec<Vec<f32>> {
    let mut model = model.context_size(512).load().unwrap();
    let expected = json(data(name).join("expected.json"));
    let text = expected["text"].as_str().unwrap();
    chunks.iter().map(|&chunk| model.score_in_chunks(text, chunk).unwrap().logprobs).collect()
}

pub fn errors(logprobs: &[f32], name: &str) -> Errors {
    Errors::between(logprobs, &numbers(&json(data(name).join("expected.json"))["logprobs"]))
}

/// The same, with no kernel and no rounding but the cache's.
fn interpreted_score(folder: &Path, name: &str) -> Vec<f32> {
    let checkpoint = Checkpoint::open(&model_in(folder)).unwrap();
    let expected = json(data(name).join("expected.json"));
    let prompter = Prompter::open(&checkpoint.text, checkpoint.generation).unwrap();
    let tokens = prompter.tokenizer().encode(expected["text"].as_str().unwrap());
    let (plan, values) = interpret(&checkpoint.config, &*checkpoint.weights, &tokens.unwrap());
    interpreter::logprobs(&plan, &values).into_iter().map(|logprob| logprob as f32).collect()
}

fn assert_scores_as_expected(name: &str) {
    let interpreted = errors(&interpreted_score(&data(name), name), name);
    println!("{name}: {interpreted:.5?} on the scalar reference");
    // A ternary model's input is rounded to int8, so a sum's last bit can move a token as far as other roundings do.
    let largest = if name.starts_with("ternary-") { tolerance(name).largest } else { CACHE_ERROR.largest };
    assert!(interpreted.are_within(Errors { largest, ..CACHE_ERROR }), "{name} is wrong before any kernel runs");
    let chunks = [512, 7, 1];
    for no_fuse in ["bf16", "all"] {
        for (chunk, logprobs) in chunks.iter().zip(score(builder(data(name)).no_fuse(no_fuse), name, &chunks)) {
            let errors = errors(&logprobs, name);
            println!("{name}: {errors:.5?} of {:.5?} in chunks of {chunk}, with `{no_fuse}` unfused", tolerance(name));
            assert!(errors.are_within(tolerance(name)), "{name} differs by too much");
        }
    }
    if device() == "cpu" {
        let errors = errors(&score(builder(data(name)).no_fuse(""), name, &[512])[0], name);
        assert!(errors.are_within(with_rounded_inputs(name)), "{name} differs by {errors:?} with products of bf16");
    }
}

#[test]
fn a_processor_with_bf16_products_takes_them_for_long_steps_alone() {
    let on_cpu = |no_fuse| score(builder(data("glm4")).device(BackendKind::Cpu).no_fuse(no_fuse), "glm4", &[512, 64]);
    let [rounded, exact] = ["", "bf16"].map(on_cpu);
    assert_eq!(rounded[0] != exact[0], CpuBackend::new(Some(1), Some(Isa::Avx512Bf16)).is_ok());
    assert_eq!(rounded[1], exact[1]);
}

macro_rules! fixtures {
    ($($test:ident: $name:literal,)*) => {$(
        #[test]
        fn $test() {
            assert_scores_as_expected($name);
        }
    )*};
}

fixtures! {
    gemma3: "gemma3",
    gemma3_beside_a_vision_tower: "gemma3-vision",
    gpt2: "gpt2",
    granite: "granite",
    granite_moe: "granitemoe",
    granite_hybrid: "granitehybrid",
    granite_hybrid_moe: "granitehybrid-moe",
    mamba2: "mamba2",
    mistral: "mistral",
    mixtral: "mixtral",
    qwen2: "qwen2",
    qwen2_moe: "qwen2-moe",
    qwen3: "qwen3",
    qwen3_moe: "qwen3-moe",
    qwen3_next: "qwen3-next",
    qwen3_5_beside_a_vision_tower: "qwen3.5-vision",
    qwen3_5_moe: "qwen3.5-moe",
    qwen4: "qwen4",
    qwen4_exp: "qwen4-exp",
    qwen4_moe: "qwen4-moe",
    inkling: "inkling",
    gemma2: "gemma2",
    gemma4: "gemma4",
    gemma4_e: "gemma4-e",
    gemma4_moe: "gemma4-moe",
    gemma4_unified: "gemma4-unified",
    glm4: "glm4",
    gpt_oss: "gpt-oss",
    gpt_oss_mxfp4: "gpt-oss-mxfp4",
    lfm2: "lfm2",
    lfm2_moe: "lfm2-moe",
    maple: "maple",
    ministral3: "ministral3",
    mistral3_vision: "mistral3-vision",
    muse_glimmer: "muse-glimmer",
    deepseek_v2: "deepseek-v2",
    deepseek_v3: "deepseek-v3",
    glm4_moe: "glm4-moe",
    glm4_moe_lite: "glm4-moe-lite",
    minimax_m2: "minimax-m2",
    mistral4: "mistral4",
    nemotron_h: "nemotron-h",
    nemotron_h_latent: "nemotron-h-latent",
    nemotron_h_moe: "nemotron-h-moe",
    olmo2: "olmo2",
    olmo3: "olmo3",
    phi3_long: "phi3-long",
    phi3_short: "phi3-short",
    smollm3: "smollm3",
    ternary_1bitllm: "ternary-1bitllm",
    ternary_experts: "ternary-experts",
    ternary_masters_with_inner_norms: "ternary-masters",
    ternary_unpacked_with_split_rows: "ternary-unpacked",
    fp8_in_blocks: "fp8-blocks",
    fp8_in_fused_experts: "fp8-fused-experts",
    fp8_by_compressed_tensors: "fp8-compressed-tensors",
    fp8_by_modelopt: "fp8-modelopt",
    nvfp4_by_modelopt: "nvfp4-modelopt",
    nvfp4_and_mxfp8_as_inkling_has_them: "nvfp4-inkling",
    small_floats_by_compressed_tensors: "compressed-floats",
    mlx_nvfp4_and_mxfp8: "mlx-nvfp4-mxfp8",
    awq_with_experts: "awq",
    gptq_with_act_order: "gptq-act-order",
    gptq_in_its_second_format: "gptq-v2",
    integers_by_compressed_tensors: "compressed-integers",
    mlx_like_ternary_bonsai_2: "mlx-bonsai2",
    mlx_with_every_width_and_group: "mlx-mixed",
    mlx_mxfp4: "mlx-mxfp4",
    mlx_gemma3: "mlx-gemma3",
    mlx_gemma4_e: "mlx-gemma4-e",
    mlx_gemma4_moe: "mlx-gemma4-moe",
    mlx_glm4: "mlx-glm4",
    mlx_gpt_oss: "mlx-gpt-oss",
    mlx_lfm2_moe: "mlx-lfm2-moe",
    mlx_maple_with_a_scale_for_each_row: "mlx-maple",
    mlx_muse_glimmer: "mlx-muse-glimmer",
    mlx_deepseek_v2: "mlx-deepseek-v2",
    mlx_glm4_moe_lite: "mlx-glm4-moe-lite",
    mlx_minimax_m2: "mlx-minimax-m2",
    mlx_nemotron_h: "mlx-nemotron-h",
    mlx_phi3: "mlx-phi3",
    mlx_granite_moe: "mlx-granitemoe",
    mlx_granite_hybrid: "mlx-granitehybrid",
    mlx_granite_hybrid_moe: "mlx-granitehybrid-moe",
    mlx_mamba2: "mlx-mamba2",
    mlx_mixtral: "mlx-mixtral",
    mlx_qwen2_moe: "mlx-qwen2-moe",
    mlx_qwen3: "mlx-qwen3",
    mlx_qwen3_moe: "mlx-qwen3-moe",
    mlx_qwen3_next: "mlx-qwen3-next",
    mlx_qwen3_5: "mlx-qwen3.5-vision",
    mlx_qwen3_5_moe: "mlx-qwen3.5-moe",
    gguf_llama_in_three_parts: "gguf-llama-split",
    gguf_gemma3: "gguf-gemma3",
    gguf_gpt2: "gguf-gpt2",
    gguf_granite: "gguf-granite",
    gguf_granite_moe: "gguf-granitemoe",
    gguf_granite_hybrid_moe: "gguf-granitehybrid-moe",
    gguf_mamba2: "gguf-mamba2",
    gguf_mixtral: "gguf-mixtral",
    gguf_qwen2_moe: "gguf-qwen2-moe",
    gguf_qwen3_next: "gguf-qwen3-next",
    gguf_qwen3_5_moe: "gguf-qwen3.5-moe",
    gguf_qwen4_exp: "gguf-qwen4-exp",
    gguf_inkling: "gguf-inkling",
    gguf_gemma2: "gguf-gemma2",
    gguf_gemma4: "gguf-gemma4",
    gguf_gemma4_e: "gguf-gemma4-e",
    gguf_gemma4_moe: "gguf-gemma4-moe",
    gguf_glm4: "gguf-glm4",
    gguf_gpt_oss: "gguf-gpt-oss",
    gguf_lfm2: "gguf-lfm2",
    gguf_lfm2_moe: "gguf-lfm2-moe",
    gguf_maple_with_ternary_experts: "gguf-maple",
    gguf_ministral3: "gguf-ministral3",
    gguf_muse_glimmer: "gguf-muse-glimmer",
    gguf_deepseek_v2: "gguf-deepseek-v2",
    gguf_deepseek_v3: "gguf-deepseek-v3",
    gguf_glm4_moe: "gguf-glm4-moe",
    gguf_glm4_moe_lite: "gguf-glm4-moe-lite",
    gguf_minimax_m2: "gguf-minimax-m2",
    gguf_mistral4: "gguf-mistral4",
    gguf_nemotron_h: "gguf-nemotron-h",
    gguf_nemotron_h_moe: "gguf-nemotron-h-moe",
    gguf_olmo2: "gguf-olmo2",
    gguf_olmo3: "gguf-olmo3",
    gguf_phi3_long: "gguf-phi3-long",
    gguf_phi3_short: "gguf-phi3-short",
    gguf_smollm3: "gguf-smollm3",
    gguf_with_a_type_for_each_matrix: "gguf-llama-mixed",
    gguf_with_experts_in_k_quants: "gguf-qwen3-moe-k",
    gguf_with_every_lattice_and_one_bit: "gguf-qwen3-moe-iq",
    gguf_nvfp4: "gguf-nvfp4",
    gguf_like_ternary_bonsai: "gguf-bonsai",
    gguf_like_ternary_bonsai_2: "gguf-bonsai2",
}

#[test]
fn a_small_change_in_a_formula_is_far_outside_every_tolerance() {
    let yarn = json!({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "truncate": false});
    let usual_epsilon = json!({"quant_method": "bitnet", "linear_class": "autobitlinear", "use_rms_norm": true});
    for (name, key, value) in [
        ("gemma3", "sliding_window", json!(38)),
        ("gemma3", "query_pre_attn_scalar", json!(200)),
        ("gemma3", "final_logit_softcapping", json!(3.3)),
        ("gemma2", "attn_logit_softcapping", json!(2.5)),
        ("gemma4", "sliding_window", json!(38)),
        ("gemma4-moe", "top_k_experts", json!(3)),
        ("gpt-oss", "swiglu_limit", json!(1.7)),
        ("gpt-oss", "swiglu_alpha", json!(1.702)),
        ("gpt-oss-mxfp4", "swiglu_limit", json!(9)),
        ("gpt-oss", "sliding_window", json!(24)),
        ("maple", "sliding_window", json!(24)),
        ("maple", "partial_rotary_factor", json!(1.0)),
        ("phi3-short", "original_max_position_embeddings", json!(319)),
        ("smollm3", "no_rope_layers", json!([1, 1])),
        ("lfm2-moe", "use_expert_bias", json!(false)),
        ("nemotron-h-moe", "topk_group", json!(3)),
        ("deepseek-v2", "topk_method", json!("greedy")),
        ("deepseek-v3", "topk_group", json!(2)),
        ("deepseek-v3", "rope_interleave", json!(false)),
        ("glm4-moe", "routed_scaling_factor", json!(1.5)),
        ("minimax-m2", "rotary_dim", json!(32)),
        ("gpt2", "scale_attn_by_inverse_layer_idx", json!(false)),
        ("mistral", "sliding_window", json!(21)),
        ("qwen2", "max_window_layers", json!(2)),
        ("qwen2", "rope_scaling", json!({"type": "linear", "factor": 2.4})),
        ("qwen3", "rope_scaling", yarn),
        ("qwen2-moe", "norm_topk_prob", json!(true)),
        ("mixtral", "num_experts_per_tok", json!(3)),
        ("granite", "attention_multiplier", json!(0.25)),
        ("granitemoe", "residual_multiplier", json!(0.5)),
        ("granitehybrid-moe", "position_embedding_type", json!("rope")),
        ("mamba2", "time_step_limit", json!([0.0, 0.9])),
        ("qwen3-next", "partial_rotary_factor", json!(0.5)),
        ("qwen4", "indexer_budget", json!(21)),
        ("qwen4", "indexer_compress_ratio", json!(2)),
        ("qwen4-exp", "output_gate_type", json!("silu")),
        ("qwen4-exp", "eos_token_id", json!(27)),
        ("ternary-1bitllm", "hidden_act", json!("relu2")),
        ("ternary-unpacked", "quantization_config", usual_epsilon),
    ] {
        let copy = copy_of(data(name));
        set_key(copy.path().join("config.json"), key, value);
        let error = errors(&interpreted_score(copy.path(), name), name).mean;
        println!("{name}: {error:.5} with another `{key}`");
        assert!(error > 2.0 * with_rounded_inputs(name).mean, "{name} hardly depends on `{key}`");
    }
}

#[test]
fn one_wrong_token_is_noticed_though_the_mean_hides_it() {
    let mut logprobs = score(builder(data("qwen3")), "qwen3", &[512]).remove(0);
    logprobs[100] += 0.1;
    let errors = errors(&logprobs, "qwen3");
    assert!(errors.mean <= tolerance("qwen3").mean && !errors.are_within(tolerance("qwen3")), "{errors:?}");
}

#[test]
fn modules_that_the_config_does_not_list_have_the_packing_of_their_shapes() {
    for name in ["mlx-mixed", "mlx-qwen3-moe"] {
        let copy = copy_of(data(name));
        set_key(copy.path().join("config.json"), "quantization", json!({"bits": 4, "group_size": 64}));
        assert_eq!(score(builder(copy.path()), name, &[512]), score(builder(data(name)), name, &[512]));
    }
}

#[test]
fn eight_bits_while_loading_give_the_model_that_mlx_lm_converts() {
    let converted = score(builder(data("mlx-qwen3")), "qwen3", &[512, 1]);
    assert_eq!(score(builder(data("qwen3")).quantize(Quantization::EightBit), "qwen3", &[512, 1]), converted);
}
