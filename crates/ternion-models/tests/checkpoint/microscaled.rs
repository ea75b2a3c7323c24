//! Spellings of NVFP4 and MXFP8 that the whole-model fixtures lack.

use serde_json::{Value, json};
use ternion_models::Checkpoint;
use ternion_plan::DType::F32;
use ternion_plan::Matrix;

use crate::fixture::{Folder, Tensor, experts, floats, raw, refused, values};
use crate::gguf::file::Gguf;

/// One in E4M3, and two codes that are one in E2M1.
const ONE: u8 = 0x38;
const TWO_ONES: u8 = 0x22;

fn open(keys: Value, tensors: &[Tensor]) -> (Folder, Checkpoint) {
    let folder = Folder::new(keys, tensors);
    let checkpoint = folder.open().unwrap();
    (folder, checkpoint)
}

fn filled(name: &str, dtype: &str, shape: &[usize], byte: u8) -> Tensor {
    raw(name, dtype, shape, &vec![byte; shape.iter().product()])
}

/// One row of 64 ones, over `divisor`.
fn packed(module: &str, divisor: f64) -> Vec<Tensor> {
    vec![
        filled(&format!("{module}.weight_packed"), "U8", &[1, 32], TWO_ONES),
        filled(&format!("{module}.weight_scale"), "F8_E4M3", &[1, 4], ONE),
        floats(&format!("{module}.weight_global_scale"), F32, &[1], &[divisor]),
    ]
}

fn table(tensors: &[Tensor], [rows, cols]: [usize; 2]) -> ternion_plan::Result<Vec<f64>> {
    let (_folder, checkpoint) = open(json!({}), tensors);
    checkpoint.weights.embedding("table", rows, cols).map(|matrix: Matrix| values(&matrix))
}

#[test]
fn a_divisor_must_be_usable_and_act_order_is_refused() {
    assert_eq!(table(&packed("table", 4.0), [1, 64]).unwrap(), [0.25; 64]);
    for divisor in [0.0, f64::INFINITY, f64::NAN] {
        refused(table(&packed("table", divisor), [1, 64]), &["weight_global_scale` must have one usable scale"]);
    }
    let mut ordered = packed("table", 4.0);
    ordered.push(raw("table.weight_g_idx", "I32", &[64], &[0; 256]));
    refused(table(&ordered, [1, 64]), &["act-order"]);
}

#[test]
fn exponents_for_each_row_are_not_taken_for_groups() {
    let tensors =
        [filled("table.weight", "F8_E4M3", &[2, 64], ONE), raw("table.weight_scale", "U8", &[2], &[126, 128])];
    assert_eq!(table(&tensors, [2, 64]).unwrap(), [[0.5; 64], [2.0; 64]].concat());
}

#[test]
fn mxfp8_groups_keep_their_values_beside_larger_ones_and_beside_zeros() {
    let codes = [[0x7e; 32], [0x79; 32], [0; 32], [0xf3; 32]].concat();
    let tensors = [
        raw("table.weight", "F8_E4M3", &[1, 128], &codes),
        raw("table.weight_scale", "U8", &[1, 4], &[120, 108, 200, 119]),
    ];
    let expected = [[448.0 / 128.0; 32], [288.0 / 524_288.0; 32], [0.0; 32], [-176.0 / 256.0; 32]];
    assert_eq!(table(&tensors, [1, 128]).unwrap(), expected.concat());
}

#[test]
fn stacks_of_experts_have_their_scales_under_their_own_names() {
    let stack = |name: &str, rows| {
        let name = format!("model.layers.0.mlp.experts.{name}");
        [filled(&name, "F8_E4M3", &[2, rows, 32], ONE), filled(&format!("{name}_scale_inv"), "U8", &[2, rows, 1], 125)]
    };
    let tensors = Vec::from_iter(stack("gate_up_proj", 64).into_iter().chain(stack("down_proj", 32)));
    let (_folder, checkpoint) = open(json!({"quantization_config": {"quant_method": "mxfp8"}}), &tensors);
    for matrix in experts(&*checkpoint.weights, "model.layers.0.mlp", [2, 32, 32]).unwrap() {
        assert_eq!(values(&matrix), [0.25; 2 * 32 * 32]);
    }
}

#[test]
fn a_packed_head_is_not_the_embedding_that_it_is_said_to_be_tied_to() {
    let mut tensors = packed("lm_head", 1.0);
    tensors.push(floats("model.embed_tokens.weight", F32, &[1, 64], &[0.5; 64]));
    assert!(!open(json!({"tie_word_embeddings": true}), &tensors).1.config.tied_head);
}

#[test]
fn gguf_scales_of_experts_apply_once_where_the_router_takes_them() {
    const NVFP4: u32 = 40;
    for (architecture, expected) in [("llama", 0.5), ("gemma4", 1.0)] {
        let block = [&[ONE; 4][..], &[TWO_ONES; 32]].concat();
        let file = Gguf::new(architecture).tensor("blk.0.ffn_down_exps.weight", NVFP4, &[1, 64], &block);
        let file = file.tensor("blk.0.ffn_down_exps.scale", 0, &[1], &0.5f32.to_le_bytes()).open().unwrap();
        assert_eq!(values(&file.weights.embedding("blk.0.ffn_down_exps", 1, 64).unwrap()), [expected; 64]);
    }
}
