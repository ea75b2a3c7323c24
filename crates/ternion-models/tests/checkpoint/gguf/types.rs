use std::path::Path;

use half::f16;
use ternion_models::Checkpoint;
use ternion_plan::{InputPrecision, Layout, Matrix};

use super::file::{Gguf, I2_S, TQ2_0};
use crate::fixture::{assert_slices_agree, values};

/// Each type, and its bits for a weight on disk.
const TYPES: [(&str, f64); 26] = [
    ("Q4_0", 4.5),
    ("Q4_1", 5.0),
    ("Q5_0", 5.5),
    ("Q5_1", 6.0),
    ("Q8_0", 8.5),
    ("Q2_K", 2.625),
    ("Q3_K", 3.4375),
    ("Q4_K", 4.5),
    ("Q5_K", 5.5),
    ("Q6_K", 6.5625),
    ("IQ4_NL", 4.5),
    ("IQ4_XS", 4.25),
    ("MXFP4", 4.25),
    ("IQ1_S", 1.5625),
    ("IQ1_M", 1.75),
    ("IQ2_XXS", 2.0625),
    ("IQ2_XS", 2.3125),
    ("IQ2_S", 2.5625),
    ("IQ3_XXS", 3.0625),
    ("IQ3_S", 3.4375),
    ("NVFP4", 4.5),
    ("TQ1_0", 1.6875),
    ("TQ2_0", 2.0625),
    ("Q1_0", 1.125),
    ("Q2_0", 2.25),
    ("Q2_0_G128", 2.125),
];

/// Random blocks of a type, and the reference's values for them.
fn sample(kind: &str) -> [Matrix; 2] {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../ternion/tests/data/gguf-blocks");
    let file = Checkpoint::open(&folder.join(if kind == "Q2_0_G128" { "older.gguf" } else { "types.gguf" })).unwrap();
    [kind.into(), format!("{kind}.values")].map(|module| file.weights.embedding(&module, 3, 512).unwrap())
}

#[test]
fn every_type_has_the_values_of_the_reference() {
    for (kind, _) in TYPES {
        let [blocks, expected] = sample(kind);
        // The reference rounds to f32, and subtracts. Only `IQ4_XS` has scales that are not f16 already.
        let precision = if kind == "IQ4_XS" { 0.5f64.powi(11) } else { 0.5f64.powi(23) };
        for (got, expected) in values(&blocks).chunks(32).zip(values(&expected).chunks(32)) {
            let tolerance = precision * expected.iter().fold(0.0, |largest, weight| weight.abs().max(largest));
            let agree = got.iter().zip(expected).all(|(got, expected)| (got - expected).abs() <= tolerance);
            assert!(agree, "{kind} gives {got:?}, and not {expected:?}");
        }
        assert_slices_agree(&blocks);
    }
}

#[test]
fn weights_take_little_more_than_on_disk() {
    for (kind, stored_bits) in TYPES {
        let bits = sample(kind)[0].layout.bytes(1, 512) as f64 * 8.0 / 512.0;
        let most = match kind {
            "TQ1_0" => 2.25,
            "IQ4_XS" | "MXFP4" => 5.0,
            _ => 1.15 * stored_bits,
        };
        assert!(bits <= most, "{kind} takes {bits} bits");
    }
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
