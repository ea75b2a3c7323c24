use std::path::Path;

use half::f16;
use ternion_models::Checkpoint;
use ternion_plan::{InputPrecision, Layout, Matrix};

use super::file::{Gguf, I2_S, TQ2_0};
use crate::fixture::{assert_slices_agree, values};

const TYPES: &str = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4 IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S \
    IQ3_XXS IQ3_S NVFP4 TQ1_0 TQ2_0 Q1_0 Q2_0 Q2_0_G128";

/// Random blocks of a type, and the reference's values for them.
fn sample(kind: &str) -> [Matrix; 2] {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../ternion/tests/data/gguf-blocks");
    let file = Checkpoint::open(&folder.join(if kind == "Q2_0_G128" { "older.gguf" } else { "types.gguf" })).unwrap();
    [kind.into(), format!("{kind}.values")].map(|module| file.weights.embedding(&module, 3, 512).unwrap())
}

#[test]
fn every_type_has_the_values_of_the_reference() {
    for kind in TYPES.split_whitespace() {
        let [blocks, expected] = sample(kind);
        // The reference rounds to f32, and subtracts.
        let precision = 0.5f64.powi(23);
        for (got, expected) in values(&blocks).chunks(32).zip(values(&expected).chunks(32)) {
            let tolerance = precision * expected.iter().fold(0.0, |largest, weight| weight.abs().max(largest));
            let agree = got.iter().zip(expected).all(|(got, expected)| (got - expected).abs() <= tolerance);
            assert!(agree, "{kind} gives {got:?}, and not {expected:?}");
        }
        assert_slices_agree(&blocks);
    }
}

#[test]
fn a_row_of_mxfp4_may_end_within_a_record() {
    const MXFP4: u32 = 39;
    // The codes 2 and 13 stand for 1 and -3.
    let blocks = Vec::from_iter((0..6).flat_map(|block| [125 + block].into_iter().chain([0xd2; 16])));
    let file = Gguf::new("qwen3").tensor("blk.0.ffn_up.weight", MXFP4, &[2, 96], &blocks).open().unwrap();
    let matrix = file.weights.projection("blk.0.ffn_up", 2, 96, false).unwrap().matrix;
    let expected = (0..192).map(|at| 2f64.powi(at / 32 - 2) * if at % 32 < 16 { 1.0 } else { -3.0 });
    assert_eq!(values(&matrix), Vec::from_iter(expected));
    assert_slices_agree(&matrix);
}

#[test]
fn i2_s_has_its_highest_bits_first_and_blocks_that_run_across_rows() {
    let trit = |at: usize| (at * at / 7 % 3) as u8;
    let byte = |at: usize| (0..4).map(|run| trit(at / 32 * 128 + run * 32 + at % 32) << (6 - 2 * run)).sum();
    let data: Vec<u8> = (0..96).map(byte).chain(0.25f32.to_le_bytes()).chain([0; 28]).collect();
    let file = Gguf::new("bitnet-b1.58").tensor("blk.0.ffn_up.weight", I2_S, &[8, 48], &data).open().unwrap();
    let projection = file.weights.projection("blk.0.ffn_up", 8, 48, false).unwrap();
    assert_eq!(values(&projection.matrix), Vec::from_iter((0..384).map(|at| 0.25 * (f64::from(trit(at)) - 1.0))));
    assert_eq!(projection.precision, InputPrecision::Int8);
    assert_slices_agree(&projection.matrix);
}

#[test]
fn two_bit_blocks_with_one_scale_are_multiplied_as_bitnet_was_trained() {
    for (architecture, scales, is_ternary) in
        [("bitnet", [0.5, 0.5, 0.0, 0.5], true), ("bitnet", [0.5, 0.5, 0.25, 0.5], false), ("qwen3", [0.5; 4], false)]
    {
        let blocks = scales.map(|scale| [&[0b10_01_00_10; 64][..], &f16::from_f64(scale).to_le_bytes()].concat());
        let file = Gguf::new(architecture).tensor("blk.0.ffn_up.weight", TQ2_0, &[4, 256], &blocks.concat());
        let projection = file.open().unwrap().weights.projection("blk.0.ffn_up", 4, 256, false).unwrap();
        let expected = (0..1024).map(|at| scales[at / 256] * [1.0, -1.0, 0.0, 1.0][at / 32 % 4]);
        assert_eq!(values(&projection.matrix), Vec::from_iter(expected));
        assert_eq!(matches!(projection.matrix.layout, Layout::Ternary(_)), is_ternary, "{architecture}, {scales:?}");
        assert_eq!(projection.precision == InputPrecision::Int8, is_ternary);
    }
}
