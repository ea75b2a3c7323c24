//! Generated weights.

use ternion_checkpoint::RandomFormat::{Bf16, Ternary};
use ternion_checkpoint::RandomWeights;
use ternion_plan::{DType, InputPrecision, Layout, Matrix, WeightSource};

fn values(matrix: &Matrix) -> Vec<f64> {
    let bytes = matrix.read().unwrap();
    match matrix.layout {
        Layout::Dense(dtype) => dtype.decode(&bytes),
        Layout::Affine(_) => panic!("no random matrix is affine"),
        Layout::Ternary(scale) => {
            let codes = bytes.iter().flat_map(|byte| [0, 2, 4, 6].map(|shift| (byte >> shift) & 3));
            codes.map(|code| [-1.0, 0.0, 1.0][usize::from(code)] * f64::from(scale.multiplier())).collect()
        }
    }
}

#[test]
fn products_keep_the_size_of_their_inputs() {
    for (format, cols) in [(Ternary, 64), (Ternary, 6912), (Bf16, 64), (Bf16, 2560), (Bf16, 14336)] {
        let values = values(&RandomWeights::new(format, format).projection("up", 64, cols, false).unwrap().matrix);
        let gain = (values.iter().map(|value| value * value).sum::<f64>() / 64.0).sqrt();
        assert!((0.7..1.45).contains(&gain), "{format:?} with {cols} columns has gain {gain}");
        assert!((values.iter().sum::<f64>() / 8.0).abs() < 5.0, "the weights are centred");
        assert!(values.iter().all(|value| *value == 0.0 || value.abs() > 1e-3));
    }
    let norm = RandomWeights::new(Bf16, Bf16).vector("norm", 100).unwrap();
    assert!(norm.len() == 100 && norm.iter().all(|value| (0.89..1.11).contains(value)));
}

#[test]
fn any_slice_agrees_with_the_whole() {
    for format in [Ternary, Bf16] {
        let matrix = RandomWeights::new(format, format).embedding("table", 8, 32).unwrap();
        let whole = matrix.read().unwrap();
        for (offset, len) in (0..20).flat_map(|offset| (0..30).map(move |len| (offset, len))) {
            let mut slice = vec![0xff; len];
            matrix.data.read_at(offset as u64, &mut slice).unwrap();
            assert_eq!(slice, whole[offset..][..len]);
        }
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
