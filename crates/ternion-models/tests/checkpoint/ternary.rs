//! BitNet's weights in the forms that are not packed, and the norms inside its projections.

use serde_json::{Value, json};
use ternion_formats::rows::select_rows;
use ternion_models::Checkpoint;
use ternion_plan::DType::{BF16, F32, I8};
use ternion_plan::{DType, InputNorm, InputPrecision, Layout, Matrix};

use crate::fixture::{Folder, Tensor, assert_slices_agree, floats, raw, refused, values};

fn open(mut block: Value, tensors: &[Tensor]) -> Checkpoint {
    (block["quant_method"], block["linear_class"]) = ("bitnet".into(), "autobitlinear".into());
    Folder::new(json!({"tie_word_embeddings": true, "quantization_config": block}), tensors).open().unwrap()
}

fn online(tensors: &[Tensor]) -> Checkpoint {
    open(json!({"quantization_mode": "online"}), tensors)
}

fn scale(matrix: &Matrix) -> f32 {
    let Layout::Ternary(scale) = matrix.layout else { panic!("the matrix is {}", matrix.layout) };
    scale.multiplier()
}

fn trits(matrix: &Matrix) -> Vec<f64> {
    values(matrix).iter().map(|value| (value / f64::from(scale(matrix))).round()).collect()
}

#[test]
fn masters_are_rounded_by_their_mean_magnitude_with_ties_to_zero() {
    let masters = [1.0, -1.0, 1.125, -1.125, 0.0, 0.875, 9.0, -3.875, 0.25, -1.75];
    for dtype in DType::FLOATS {
        let tensors = [floats("up.weight", dtype, &[5, 2], &masters), floats("up.bias", dtype, &[5], &[3.0; 5])];
        let up = online(&tensors).weights.projection("up", 5, 2, true).unwrap();
        assert_eq!(values(&up.matrix), [0.0, 0.0, 2.0, -2.0, 0.0, 0.0, 2.0, -2.0, 0.0, -2.0]);
        assert_eq!((up.bias, up.precision, up.norm), (Some(vec![3.0; 5]), InputPrecision::Int8, None));
        assert_slices_agree(&up.matrix);
    }
    let tiny = online(&[floats("up.weight", F32, &[1, 3], &[0.0, 4e-6, -6e-6])]);
    let tiny = tiny.weights.projection("up", 1, 3, false).unwrap().matrix;
    assert_eq!((trits(&tiny), scale(&tiny)), (vec![0.0, 0.0, -1.0], 1e-5));
}

#[test]
fn every_weight_of_a_large_matrix_counts_once() {
    let rows = 1171;
    let cols = 901;
    let masters: Vec<_> = (0..rows * cols).map(|at| ((at * 31 + at / 977) % 251) as f64 - 100.0).collect();
    let mean = masters.iter().map(|weight| weight.abs()).sum::<f64>() / masters.len() as f64;
    let checkpoint = online(&[floats("up.weight", BF16, &[rows, cols], &masters)]);
    let matrix = checkpoint.weights.projection("up", rows, cols, false).unwrap().matrix;
    assert_eq!(scale(&matrix), (mean as f32).recip().recip());
    assert!(trits(&matrix).iter().zip(masters).all(|(&trit, weight)| trit == (weight / mean).round().clamp(-1.0, 1.0)));
}

#[test]
fn masters_must_be_finite_floats() {
    let load = |tensor| online(&[tensor]).weights.projection("up", 4, 1, false);
    for weight in [f64::NAN, f64::NEG_INFINITY] {
        refused(load(floats("up.weight", BF16, &[4, 1], &[1.0, weight, 1.0, 1.0])), &["`up.weight`", "not finite"]);
    }
    refused(load(raw("up.weight", "U8", &[1, 1], &[0])), &["`up.weight` is packed", "`offline`"]);
    refused(load(floats("up.weight", BF16, &[1, 4], &[1.0; 4])), &["`up.weight` has shape [1, 4]"]);
}

#[test]
fn an_outline_does_not_read_the_masters() {
    let mut weights = online(&[floats("up.weight", F32, &[1, 1], &[f64::NAN])]).weights;
    weights.outline();
    assert!(matches!(weights.projection("up", 1, 1, false).unwrap().matrix.layout, Layout::Ternary(_)));
}

#[test]
fn a_tied_head_is_rounded_if_a_list_leaves_it_out() {
    let table = || [floats("model.embed_tokens.weight", F32, &[1, 2], &[0.5, -3.5])];
    assert!(online(&table()).config.tied_head);
    let Checkpoint { config, weights, .. } =
        open(json!({"quantization_mode": "online", "modules_to_not_convert": []}), &table());
    assert!(!config.tied_head);
    assert_eq!(values(&weights.embedding("model.embed_tokens", 1, 2).unwrap()), [0.5, -3.5]);
    assert_eq!(values(&weights.projection("lm_head", 1, 2, false).unwrap().matrix), [0.0, -2.0]);
}

#[test]
fn routers_and_experts_cannot_be_masters() {
    let tensors = ["gate", "experts.0.gate_proj", "experts.0.up_proj", "experts.0.down_proj"]
        .map(|module| floats(&format!("mlp.{module}.weight"), F32, &[1, 1], &[0.5]));
    let weights = online(&tensors).weights;
    refused(weights.router("mlp.gate", 1, 1), &["`mlp.gate`", "modules_to_not_convert"]);
    refused(crate::fixture::experts(&*weights, "mlp", [1; 3]), &["`mlp.experts`", "modules_to_not_convert"]);
    let weights = open(json!({"quantization_mode": "online", "modules_to_not_convert": ["mlp"]}), &tensors).weights;
    assert!(weights.router("mlp.gate", 1, 1).is_ok() && crate::fixture::experts(&*weights, "mlp", [1; 3]).is_ok());
}

#[test]
fn unpacked_trits_are_packed_and_nothing_else_is() {
    let load = |dtype, column: [f64; 4]| {
        let tensors = [floats("up.weight", dtype, &[4, 1], &column), floats("up.weight_scale", F32, &[1], &[0.25])];
        open(json!({}), &tensors).weights.projection("up", 4, 1, false).unwrap().matrix
    };
    for dtype in DType::FLOATS.into_iter().chain([I8]) {
        let matrix = load(dtype, [-1.0, -0.0, 1.0, 1.0]);
        assert_eq!((matrix.read().unwrap(), scale(&matrix)), (vec![0xa4], 0.25));
    }
    for other in [0.5, -2.0, f64::NAN] {
        refused(load(BF16, [0.0, 0.0, 0.0, other]).read(), &["`up.weight`", "other than -1, 0 and 1", "`online`"]);
    }
    let unscaled = open(json!({}), &[floats("up.weight", BF16, &[1, 1], &[1.0])]);
    refused(unscaled.weights.projection("up", 1, 1, false), &["`up.weight` is BF16", "`weight_scale`", "`online`"]);
}

#[test]
fn an_inner_norm_has_its_own_epsilon_and_stays_with_selected_rows() {
    let tensors = [
        raw("up.weight", "U8", &[1, 2], &[0; 2]),
        floats("up.weight_scale", F32, &[1], &[1.0]),
        floats("up.rms_norm.weight", BF16, &[2], &[0.5, 3.0]),
        floats("lm_head.weight", F32, &[1, 1], &[1.0]),
    ];
    for (given, eps) in [(json!(null), 1e-6), (json!(0.25), 0.25)] {
        let weights = open(json!({"use_rms_norm": true, "rms_norm_eps": given}), &tensors).weights;
        let up = weights.projection("up", 4, 2, false).unwrap();
        assert_eq!(select_rows(&up, &[3..4, 0..1]).norm, Some(InputNorm { weight: vec![0.5, 3.0], eps }));
        assert_eq!(weights.projection("lm_head", 1, 1, false).unwrap().norm, None);
    }
    let lacking = open(json!({"use_rms_norm": true}), &tensors[..2]);
    refused(lacking.weights.projection("up", 4, 2, false), &["`up.rms_norm.weight` is missing"]);
}

#[test]
fn unconverted_modules_are_listed_by_their_own_names() {
    let block = json!({"quant_method": "bitnet", "modules_to_not_convert": ["backbone.layers.0"]});
    let tensors = [floats("backbone.layers.0.mixer.in_proj.weight", F32, &[1, 1], &[1.0])];
    let weights = Folder::new(json!({"model_type": "mamba2", "quantization_config": block}), &tensors).open().unwrap();
    let layer = weights.weights.projection("model.layers.0.mixer.in_proj", 1, 1, false).unwrap();
    assert_eq!(layer.precision, InputPrecision::Float);
}

#[test]
fn a_pattern_cannot_take_forever() {
    let weights = open(json!({"modules_to_not_convert": ["(.*(?=.))*(.*)*!"]}), &[]).weights;
    refused(weights.projection("model.layers.0.mlp.up_proj", 1, 1, false), &["modules_to_not_convert", "too slow"]);
}
