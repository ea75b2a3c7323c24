//! Generated weights.

use std::collections::HashSet;

use ternion_models::RandomFormat::{Affine, Bf16, Ternary};
use ternion_models::{Bits, RandomFormat, RandomWeights};
use ternion_plan::{DType, InputPrecision, Layout, WeightSource};

use crate::fixture::{assert_slices_agree, values};

const FORMATS: [RandomFormat; 4] = [Ternary, Affine(Bits::Four), Affine(Bits::Eight), Bf16];

#[test]
fn products_keep_the_size_of_their_inputs() {
    for (format, cols) in FORMATS.into_iter().flat_map(|format| [72, 96, 2560, 14336].map(|cols| (format, cols))) {
        let values = values(&RandomWeights::new(format, format).projection("up", 64, cols, false).unwrap().matrix);
        let gain = (values.iter().map(|value| value * value).sum::<f64>() / 64.0).sqrt();
        assert!((0.7..1.45).contains(&gain), "{format:?} with {cols} columns has gain {gain}");
        assert!((values.iter().sum::<f64>() / 8.0).abs() < 5.0, "the weights are centred");
        assert!(values.iter().all(|value| *value == 0.0 || value.abs() > 1e-5));
    }
    let norm = RandomWeights::new(Bf16, Bf16).vector("norm", 100).unwrap();
    assert!(norm.len() == 100 && norm.iter().all(|value| (0.89..1.11).contains(value)));
}

#[test]
fn any_slice_agrees_with_the_whole() {
    for format in FORMATS {
        assert_slices_agree(&RandomWeights::new(format, format).embedding("table", 8, 32).unwrap());
    }
}

#[test]
fn no_two_rows_of_experts_are_alike() {
    for format in [Affine(Bits::Four), Bf16] {
        let stacks = ["0.mlp", "1.mlp"]
            .map(|block| crate::fixture::experts(&RandomWeights::new(format, Bf16), block, [5, 64, 64]).unwrap());
        let bytes: Vec<u8> = stacks.iter().flatten().flat_map(|stack| stack.read().unwrap()).collect();
        let rows: HashSet<_> = bytes.chunks(stacks[0][0].layout.bytes(1, 64) as usize).collect();
        assert_eq!(rows.len(), 2 * 3 * 5 * 64);
    }
}

#[test]
fn the_name_decides_format_and_contents() {
    let weights = RandomWeights::new(Ternary, Bf16);
    let layer = |module| weights.projection(module, 8, 32, false).unwrap();
    assert_eq!(layer("layers.1.up").matrix.read().unwrap(), layer("layers.1.up").matrix.read().unwrap());
    assert_ne!(layer("layers.1.up").matrix.read().unwrap(), layer("layers.2.up").matrix.read().unwrap());
    assert_eq!(layer("layers.1.up").precision, InputPrecision::Int8);
    assert_eq!(layer("lm_head").precision, InputPrecision::Float);
    assert_eq!(layer("lm_head").matrix.layout, Layout::Dense(DType::BF16));
    assert_eq!(weights.embedding("model.embed_tokens", 8, 32).unwrap().layout, Layout::Dense(DType::BF16));
}
