//! AWQ, GPTQ and compressed-tensors' integers. The fixtures hold their usual forms to other programs' readers.

use std::path::Path;

use serde_json::{Value, json};
use ternion_models::{Checkpoint, record};
use ternion_plan::DType::F16;
use ternion_plan::{Layout, Projection};

use crate::fixture::{Folder, Tensor, assert_slices_agree, experts, floats, raw, refused, values};

fn words(name: &str, shape: &[usize], word: impl Fn(usize) -> u32) -> Tensor {
    raw(name, "I32", shape, &Vec::from_iter((0..shape.iter().product()).flat_map(|at| word(at).to_le_bytes())))
}

/// GPTQ's tensors for 8 rows of 64 columns in two groups. Every code is 9, and the scales are 1 and 2.
fn gptq(module: &str, zeros: u32, group_of: impl Fn(usize) -> u32) -> Vec<Tensor> {
    vec![
        words(&format!("{module}.qweight"), &[8, 8], |_| 0x9999_9999),
        words(&format!("{module}.qzeros"), &[2, 1], |_| zeros),
        floats(&format!("{module}.scales"), F16, &[2, 8], &[[1.0; 8], [2.0; 8]].concat()),
        words(&format!("{module}.g_idx"), &[64], group_of),
    ]
}

fn load(block: Value, tensors: &[Tensor]) -> Result<Projection, Box<dyn std::error::Error>> {
    Ok(Folder::new(json!({"quantization_config": block}), tensors).open()?.weights.projection("up", 8, 64, false)?)
}

#[test]
fn gptqs_first_format_has_lowered_whole_words_of_zeros() {
    let zeros: u32 = 0x8765_4301;
    for (format, stored) in [("gptq", zeros - 0x1111_1111), ("gptq_v2", zeros)] {
        let block = json!({"quant_method": "gptq", "checkpoint_format": format});
        let projection = load(block, &gptq("up", stored, |col| col as u32 / 32)).unwrap();
        let firsts = Vec::from_iter(values(&projection.matrix).into_iter().step_by(64));
        assert_eq!(firsts, [8.0, 9.0, 6.0, 5.0, 4.0, 3.0, 2.0, 1.0], "{format}");
        assert!(projection.basis.is_none());
    }
}

#[test]
fn act_order_sorts_the_columns_and_is_refused_where_it_cannot_be_applied() {
    let block = || json!({"quant_method": "gptq"});
    let projection = load(block(), &gptq("up", 0x7777_7777, |col| 1 - col as u32 % 2)).unwrap();
    assert_eq!(values(&projection.matrix)[..64], [[1.0; 32], [2.0; 32]].concat());
    let order = Vec::from_iter((1..64).step_by(2).chain((0..64).step_by(2)));
    assert_eq!(projection.basis.unwrap().order, Some(order));
    assert_slices_agree(&projection.matrix);

    refused(load(block(), &gptq("up", 0, |_| 2)), &["`up.g_idx` names the group 2, and there are 2"]);
    refused(load(block(), &gptq("up", 0, |col| u32::from(col > 4))), &["`up.scales`", "multiples of 32"]);
    let tensors = gptq("mlp.experts.0.gate_proj", 0, |col| col as u32 % 2);
    let weights = Folder::new(json!({"quantization_config": block()}), &tensors).open().unwrap().weights;
    refused(experts(&*weights, "mlp", [1, 64, 8]), &["gate_proj.qweight` has act-order"]);
}

#[test]
fn other_packings_are_refused_by_their_keys() {
    let group = |weights: Value| json!({"group_0": {"weights": weights}});
    for (block, key) in [
        (json!({"quant_method": "awq", "version": "gemv"}), "version"),
        (json!({"quant_method": "awq", "bits": 3}), "bits"),
        (json!({"quant_method": "gptq", "checkpoint_format": "marlin"}), "checkpoint_format"),
        (json!({"quant_method": "compressed-tensors", "config_groups": group(json!({"num_bits": 7}))}), "num_bits"),
        (
            json!({"quant_method": "compressed-tensors", "format": "marlin-24", "config_groups": group(json!({}))}),
            "format",
        ),
    ] {
        refused(load(block, &[]), &[&format!(".{key}` is "), "release"]);
    }
}

#[test]
fn the_fixtures_keep_their_widths_and_can_be_read_in_any_slices() {
    for (name, widths) in [("awq", &[4][..]), ("gptq-v2", &[3, 8]), ("compressed-integers", &[4, 8])] {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../ternion/tests/data").join(name);
        let checkpoint = Checkpoint::open(&folder).unwrap();
        let plan = record(&checkpoint.config, &*checkpoint.weights).unwrap();
        let mut found = Vec::new();
        for matrix in plan.graph.matrices() {
            let Layout::Affine(affine) = matrix.layout else { continue };
            if !found.contains(&affine.bits) {
                found.push(affine.bits);
                assert_slices_agree(matrix);
            }
        }
        assert_eq!(found, widths);
    }
}
