//! FP8 weights, in each program's spelling.

use serde_json::{Value, json};
use ternion_plan::DType::{BF16, F32};
use ternion_plan::reference::unpack;
use ternion_plan::{Fp8, Layout, Matrix};

use crate::fixture::{Folder, Tensor, floats, raw, refused};

const UP: &str = "model.layers.1.mlp.up_proj";
const ROWS: usize = 130;
const COLS: usize = 300;

/// Every code stands for minus three.
fn codes() -> Tensor {
    raw(&format!("{UP}.weight"), "F8_E4M3", &[ROWS, COLS], &[0xc4; ROWS * COLS])
}

/// One, two, three and so on.
fn scales(suffix: &str, shape: &[usize]) -> Tensor {
    let numbers = Vec::from_iter((1..=shape.iter().product()).map(|it: usize| it as f64));
    floats(&format!("{UP}.{suffix}"), if shape.len() == 2 { BF16 } else { F32 }, shape, &numbers)
}

fn load(block: Value, beside: Vec<Tensor>) -> Result<Matrix, String> {
    let tensors = Vec::from_iter(beside.into_iter().chain([codes()]));
    let folder = Folder::new(json!({"quantization_config": block}), &tensors);
    let weights = folder.open().map_err(|error| error.to_string())?.weights;
    weights.projection(UP, ROWS, COLS, false).map(|layer| layer.matrix).map_err(|error| error.to_string())
}

fn group(targets: &[&str], has_inputs: bool) -> Value {
    let numbers = json!({"type": "float", "num_bits": 8, "strategy": "channel"});
    json!({"targets": targets, "weights": numbers, "input_activations": has_inputs.then_some(&numbers)})
}

#[test]
fn each_weight_is_multiplied_by_the_scale_of_its_matrix_row_or_block() {
    type ScaleOf = fn(usize, usize) -> usize;
    let by_block: ScaleOf = |row, col| 1 + row / 128 * 3 + col / 128;
    let exponents = raw(&format!("{UP}.weight_scale_inv"), "U8", &[2, 3], &[127, 128, 129, 130, 131, 132]);
    let cases: [(Value, Tensor, ScaleOf); 8] = [
        (json!(null), scales("weight_scale", &[]), |_, _| 1),
        (json!(null), scales("weight_scale_inv", &[1]), |_, _| 1),
        (json!(null), scales("weight_scale", &[ROWS]), |row, _| row + 1),
        (json!(null), scales("weight_scale", &[ROWS, 1]), |row, _| row + 1),
        (json!([128, 128]), scales("weight_scale_inv", &[2, 3]), by_block),
        (json!(null), scales("weight_scale", &[2, 1, 3, 1]), by_block),
        (json!([64, 256]), scales("weight_scale_inv", &[3, 2]), |row, col| 1 + row / 64 * 2 + col / 256),
        (json!([128, 128]), exponents, |row, col| 1 << (row / 128 * 3 + col / 128)),
    ];
    for (index, (block, scales, scale_of)) in cases.into_iter().enumerate() {
        let matrix = load(json!({"quant_method": "fp8", "weight_block_size": block}), vec![scales]).unwrap();
        let expected = Vec::from_iter((0..ROWS * COLS).map(|at| -3.0 * scale_of(at / COLS, at % COLS) as f64));
        assert!(unpack(&matrix).unwrap() == expected, "case {index}");
        assert_eq!(matrix.layout, Layout::Fp8(Fp8 { blocked: index >= 4, rounds_input: true }));
    }
}

#[test]
fn inputs_may_be_rounded_only_where_the_checkpoint_says_so() {
    let groups = |groups: Value| json!({"quant_method": "compressed-tensors", "config_groups": groups});
    for (block, is_calibrated, rounds_input) in [
        (groups(json!({"a": group(&["Linear"], true)})), false, true),
        (groups(json!({"a": group(&["Linear"], false)})), false, false),
        (groups(json!({"a": group(&["Linear"], true), "b": group(&["re:.*up_proj$"], false)})), false, false),
        (groups(json!({"a": group(&["Linear"], false), "b": group(&[UP], true)})), false, true),
        (groups(json!({"a": group(&["re:.*self_attn"], true), "b": group(&["re:.*mlp"], false)})), false, false),
        (json!({"quant_method": "modelopt", "quant_algo": "FP8"}), true, true),
        (json!({"quant_algo": "fp8_pb_wo"}), false, false),
        (json!(null), true, true),
        (json!(null), false, false),
    ] {
        let beside = [scales("weight_scale", &[])].into_iter().chain(is_calibrated.then(|| scales("input_scale", &[])));
        let layout = load(block.clone(), beside.collect()).unwrap().layout;
        assert_eq!(layout, Layout::Fp8(Fp8 { blocked: false, rounds_input }), "{block}");
    }
}

#[test]
fn other_schemes_and_unfit_scales_are_refused_by_name() {
    let narrower = json!({"a": {"weights": {"type": "float", "num_bits": 4}}});
    let rotated = json!({"config_groups": {"u": {}}});
    for (block, words) in [
        (
            json!({"quant_method": "fp8", "weight_block_size": [1, 64]}),
            "`quantization_config.weight_block_size` is [1, 64]",
        ),
        (json!({"quant_method": "fp8", "expert_dtype": "fp4"}), "expert_dtype` is `fp4`"),
        (json!({"quant_method": "modelopt", "quant_algo": "INT4_AWQ"}), "quant_algo` is `INT4_AWQ`"),
        (json!({"quant_method": "compressed-tensors", "config_groups": narrower}), "config_groups.a.weights` are not"),
        (json!({"quant_method": "compressed-tensors", "transform_config": rotated}), "transform_config` is not"),
    ] {
        refused(load(block, vec![scales("weight_scale", &[])]), &[words, "release"]);
    }
    let block = || json!({"quant_method": "fp8"});
    refused(load(block(), vec![]), &["up_proj.weight_scale` is missing"]);
    refused(load(block(), vec![scales("weight_scale_inv", &[3, 2])]), &["has shape [3, 2]", "makes [2, 3]"]);
}
