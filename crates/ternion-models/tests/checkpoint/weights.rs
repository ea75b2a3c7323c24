//! From stored tensors to projections, embeddings and vectors.

use serde_json::{Value, json};
use ternion_formats::Weights;
use ternion_plan::DType::{BF16, F32};
use ternion_plan::{DType, InputPrecision, Layout, TernaryScale};

use crate::fixture::{Folder, Tensor, floats, raw, refused};

const UP: &str = "model.layers.1.mlp.up_proj";

fn open(keys: Value, tensors: &[Tensor]) -> Box<dyn Weights> {
    Folder::new(keys, tensors).open().unwrap().weights
}

fn ternary(key: &str, value: Value) -> Value {
    json!({"quantization_config": {"quant_method": "bitnet", key: value}})
}

/// Four rows and three columns.
fn packed(scale: f64) -> [Tensor; 3] {
    [
        raw(&format!("{UP}.weight"), "U8", &[1, 3], &[0xa4, 0x55, 0x00]),
        floats(&format!("{UP}.weight_scale"), BF16, &[1], &[scale]),
        floats(&format!("{UP}.bias"), BF16, &[4], &[1.0, 2.0, 3.0, -4.0]),
    ]
}

#[test]
fn floats_keep_their_type_and_bytes() {
    for dtype in DType::FLOATS {
        let values = [0.5, -1.0, 2.0, 3.0, 4.0, 96.0];
        let tensors = [
            raw("unaligned", "U8", &[1], &[7]),
            floats("layer.weight", dtype, &[2, 3], &values),
            floats("layer.bias", dtype, &[2], &[0.25, -8.0]),
        ];
        let checkpoint = open(json!({}), &tensors);
        let layer = checkpoint.projection("layer", 2, 3, true).unwrap();
        assert_eq!((layer.matrix.layout, layer.precision), (Layout::Dense(dtype), InputPrecision::Float));
        assert_eq!(dtype.decode(&layer.matrix.read().unwrap()), values);
        assert_eq!(layer.bias, Some(vec![0.25, -8.0]));
        assert_eq!(checkpoint.projection("layer", 2, 3, false).unwrap().bias, None);

        let mut element = vec![0; dtype.size()];
        layer.matrix.data.read_at(5 * dtype.size() as u64, &mut element).unwrap();
        assert_eq!(dtype.decode(&element), [96.0]);
        refused(layer.matrix.data.read_at(6 * dtype.size() as u64, &mut element), &["layer.weight", "past its end"]);
    }
}

#[test]
fn the_linear_class_decides_what_the_scale_means() {
    for (class, inverted, bias) in [
        (json!(null), true, [1.0, 2.0, 3.0, -4.0]),
        (json!("bitlinear"), true, [1.0, 2.0, 3.0, -4.0]),
        (json!("autobitlinear"), false, [0.5, 1.0, 1.5, -2.0]),
    ] {
        let layer = open(ternary("linear_class", class), &packed(0.5)).projection(UP, 4, 3, true).unwrap();
        assert_eq!(layer.matrix.layout, Layout::Ternary(TernaryScale { value: 0.5, inverted }));
        assert_eq!(layer.matrix.read().unwrap(), [0xa4, 0x55, 0x00]);
        assert_eq!((layer.bias, layer.precision), (Some(bias.to_vec()), InputPrecision::Int8));
    }
}

#[test]
fn a_scale_must_give_finite_products() {
    let load = |class, scale| open(ternary("linear_class", json!(class)), &packed(scale)).projection(UP, 4, 3, false);
    for scale in [f64::NAN, f64::INFINITY] {
        refused(load("bitlinear", scale), &["up_proj.weight_scale", "finite"]);
        refused(load("autobitlinear", scale), &["up_proj.weight_scale", "finite"]);
    }
    refused(load("bitlinear", 0.0), &["up_proj.weight_scale", "divide"]);
    assert!(load("autobitlinear", 0.0).is_ok());
}

#[test]
fn floats_are_accepted_only_where_transformers_leaves_them() {
    let stays_float = |module: &str, list: Value| {
        let tensors = [floats(&format!("{module}.weight"), BF16, &[4, 1], &[1.0; 4])];
        match open(ternary("modules_to_not_convert", list), &tensors).projection(module, 4, 1, false) {
            Ok(layer) => layer.precision == InputPrecision::Float,
            error => {
                refused(error, &[module, "BF16", "modules_to_not_convert"]);
                false
            }
        }
    };
    assert!(stays_float("lm_head", json!(null)) && !stays_float(UP, json!(null)));
    assert!(!stays_float("lm_head", json!(["up_proj"])));
    for entry in [UP, "up_proj", "_proj", "model.layers.1", "model.layers.", r"model\.layers\.[01]", ".*mlp", "x|model"]
    {
        assert!(stays_float(UP, json!([entry])), "{entry}");
    }
    assert!(stays_float(UP, json!(["(?!.*attn).*"])));
    for entry in ["mlp", "model.layers.11", "model.lay", ".*up", "model$", "(?!.*mlp).*"] {
        assert!(!stays_float(UP, json!([entry])), "{entry}");
    }
}

#[test]
fn a_mismatched_tensor_is_named() {
    let checkpoint = open(ternary("linear_class", json!("bitlinear")), &packed(1.0));
    refused(checkpoint.projection(UP, 8, 3, false), &["model.safetensors", "up_proj.weight`", "[1, 3]", "[2, 3]"]);
    refused(checkpoint.vector(&format!("{UP}.bias"), 5), &["up_proj.bias", "[4]", "[5]"]);
    refused(checkpoint.vector("model.norm.weight", 4), &["`model.norm.weight` is missing"]);
    refused(open(json!({}), &packed(1.0)).projection(UP, 4, 3, false), &["up_proj.weight`", "quantization_config"]);

    let unscaled = open(ternary("linear_class", json!("bitlinear")), &packed(1.0)[..1]);
    refused(unscaled.projection(UP, 4, 3, false), &["up_proj.weight_scale` is missing"]);
    let integers = open(json!({}), &[raw("table.weight", "I8", &[1, 1], &[0])]);
    refused(integers.embedding("table", 1, 1), &["`table.weight` is I8"]);
}

#[test]
fn other_quantization_methods_are_known_by_their_tensors() {
    for (method, parts) in [
        ("GPTQ", "g_idx:I32 qweight:I32 qzeros:I32 scales:F32"),
        ("AWQ or GPTQ", "qweight:I32 qzeros:I32 scales:F32"),
        ("FP8 with five bits of exponent", "weight:F8_E5M2 weight_scale_inv:F32"),
        ("ModelOpt's AWQ", "pre_quant_scale:F32 weight:U8 weight_scale:F8_E4M3"),
        ("bitsandbytes", "weight.absmax:F32 weight:U8"),
        ("bitsandbytes", "SCB:F32 weight:I8"),
        ("compressed-tensors", "weight_packed:I32 weight_scale:F32"),
        ("compressed-tensors", "weight:I8 weight_scale:F32"),
    ] {
        let parts: Vec<_> = parts.split(' ').filter_map(|part| part.split_once(':')).collect();
        let tensor = |&(part, dtype): &(_, _)| raw(&format!("{UP}.{part}"), dtype, &[0], &[]);
        let tensors: Vec<_> = parts.iter().map(tensor).collect();
        let message = format!("`{UP}.{}` shows that the weights are {method},", parts[0].0);
        // A block with no method looks like MLX's.
        for keys in [json!({}), json!({"quantization_config": {"bits": 4, "group_size": 128}})] {
            refused(Folder::new(keys, &tensors).open(), &[&message]);
        }
    }
}

#[test]
fn norms_that_mlx_lm_has_shifted_are_known_without_a_convolution() {
    let norm = |names: &[&str]| {
        let tensors: Vec<_> = names.iter().map(|name| floats(name, F32, &[1], &[0.5])).collect();
        open(json!({"model_type": "qwen3_5"}), &tensors).vector("model.norm.weight", 1).unwrap()[0]
    };
    assert_eq!(norm(&["model.language_model.norm.weight"]), 1.5);
    assert_eq!(norm(&["language_model.model.norm.weight"]), 0.5);
    assert_eq!(norm(&["model.norm.weight", "lm_head.scales"]), 0.5);
}

#[test]
fn a_tied_head_yields_to_what_is_stored() {
    let table = |module: &str, value| floats(&format!("{module}.weight"), F32, &[1, 1], &[value]);
    let load = |tensors: &[Tensor]| {
        let checkpoint = Folder::new(json!({"tie_word_embeddings": true}), tensors).open().unwrap();
        let embedding = checkpoint.weights.embedding("model.embed_tokens", 1, 1).unwrap();
        (checkpoint.config.tied_head, F32.decode(&embedding.read().unwrap())[0])
    };
    assert_eq!(load(&[table("model.embed_tokens", 1.0)]), (true, 1.0));
    assert_eq!(load(&[table("embed_tokens", 1.0)]), (true, 1.0));
    assert_eq!(load(&[table("lm_head", 2.0)]), (true, 2.0));
    assert_eq!(load(&[table("model.embed_tokens", 1.0), table("lm_head", 1.0)]), (true, 1.0));
    assert_eq!(load(&[table("model.embed_tokens", 1.0), table("lm_head", 2.0)]), (false, 1.0));
}
