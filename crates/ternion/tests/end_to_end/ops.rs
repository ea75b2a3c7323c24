//! The ops of the public API.

use ternion::ops::{BitLinear, DType, Ops, Tensor};
use ternion::{DeviceChoice, ErrorKind};

use crate::support::device;

const FLOATS: [DType; 3] = [DType::F32, DType::F16, DType::BF16];

fn ops() -> Ops {
    Ops::new(device().parse::<DeviceChoice>().unwrap()).unwrap()
}

fn tensor(numbers: &[f32], shape: &[usize]) -> Tensor {
    Tensor::new(numbers, shape).unwrap()
}

fn assert_near(got: &Tensor, dtype: DType, shape: &[usize], expected: &[f32]) {
    assert_eq!((got.dtype(), got.shape()), (dtype, shape));
    let errors = got.to_vec().into_iter().zip(expected).map(|(got, expected)| (got - expected).abs());
    assert!(errors.clone().all(|error| error < 1e-5), "{:?} is not {expected:?}", got.to_vec());
}

#[test]
fn bitlinear_matmul_multiplies_or_divides_by_its_scale_in_every_input_type() {
    let mut ops = ops();
    let layer = BitLinear::new(vec![134, 137, 100, 97], 4, 4, 2.0).unwrap();
    let x = Tensor::new(&[1.0, 2.0, 3.0, 4.0, 0.4, 0.0, 127.0, 0.0], &[2, 1, 4]).unwrap();
    for dtype in FLOATS {
        let mut product = |layer: &BitLinear| ops.bitlinear_matmul(&x.to_dtype(dtype), layer).unwrap();
        assert_eq!(product(&layer).shape(), [2, 1, 4]);
        assert_eq!(product(&layer).to_vec()[..4], [-4.0, -4.0, 8.0, 6.0]);
        assert_eq!(product(&layer.clone().invert_weight_scales(true)).to_vec()[..4], [-1.0, -1.0, 2.0, 1.5]);
        // Quantized, the 0.4 rounds to nothing.
        assert_eq!(product(&layer.clone().int8_activations(true)).to_vec()[4..], [-254.0, 0.0, 254.0, 0.0]);
    }
    assert_eq!(ops.bitlinear_matmul(&Tensor::new(&[], &[0, 4]).unwrap(), &layer).unwrap().shape(), [0, 4]);
    let refusal = ops.bitlinear_matmul(&Tensor::new(&[1.0; 3], &[3]).unwrap(), &layer).unwrap_err();
    assert_eq!(refusal.to_string(), "the layer takes 4 inputs, and x has shape [3]");
}

/// Both rows have a variance of 9, so with this `eps` they normalize to ±0.75. Every result is exact in every type.
#[test]
fn layer_norm_and_its_gradients_have_known_values_in_the_types_of_their_inputs() {
    for mut ops in [ops(), ops().no_fuse("layer_norm,layer_norm_vjp").unwrap()] {
        for turn in 0..3 {
            let [x_type, weight_type, bias_type] = [0, 1, 2].map(|ahead| FLOATS[(turn + ahead) % 3]);
            let x = tensor(&[1.0, 7.0, 4.0, -2.0], &[2, 1, 2]).to_dtype(x_type);
            let weight = tensor(&[2.0, -4.0], &[2]).to_dtype(weight_type);
            let bias = tensor(&[10.0, 20.0], &[2]).to_dtype(bias_type);
            let out = ops.layer_norm(&x, Some(&weight), Some(&bias), 7.0).unwrap();
            assert_near(&out, x_type, &[2, 1, 2], &[8.5, 17.0, 11.5, 23.0]);

            for grad in [x_type, bias_type].map(|dtype| tensor(&[8.0, 4.0, 0.0, 16.0], &[2, 1, 2]).to_dtype(dtype)) {
                let all = ops.layer_norm_vjp(&x, Some(&weight), Some(&bias), 7.0, &grad).unwrap();
                assert_near(&all.x, x_type, &[2, 1, 2], &[1.75, -1.75, 3.5, -3.5]);
                assert_near(&all.weight.unwrap(), weight_type, &[2], &[-6.0, -9.0]);
                assert_near(&all.bias.unwrap(), bias_type, &[2], &[8.0, 20.0]);

                let bias_alone = ops.layer_norm_vjp(&x, None, Some(&bias), 7.0, &grad).unwrap();
                assert_near(&bias_alone.x, x_type, &[2, 1, 2], &[0.21875, -0.21875, -0.875, 0.875]);
                assert_near(&bias_alone.bias.unwrap(), bias_type, &[2], &[8.0, 20.0]);
                assert!(bias_alone.weight.is_none());
            }
        }
    }
}

/// The mean square is 25, so with this `eps` the row is divided by 8.
#[test]
fn rms_norm_and_its_gradients_have_known_values() {
    let x = tensor(&[1.0, 7.0], &[2]);
    let weight = tensor(&[2.0, -4.0], &[2]);
    let grad = tensor(&[64.0, 0.0], &[2]);
    for mut ops in [ops(), ops().no_fuse("all").unwrap()] {
        assert_near(&ops.rms_norm(&x, Some(&weight), 39.0).unwrap(), DType::F32, &[2], &[0.25, -3.5]);
        let gradients = ops.rms_norm_vjp(&x, Some(&weight), 39.0, &grad).unwrap();
        assert_near(&gradients.x, DType::F32, &[2], &[15.875, -0.875]);
        assert_near(&gradients.weight.unwrap(), DType::F32, &[2], &[8.0, 0.0]);
        assert!(gradients.bias.is_none());
    }
}

#[test]
fn with_no_rows_the_parameters_gradients_are_zero() {
    let empty = tensor(&[], &[3, 0, 2]);
    let vector = tensor(&[1.0, 2.0], &[2]);
    let gradients = ops().layer_norm_vjp(&empty, Some(&vector), Some(&vector), 1e-5, &empty).unwrap();
    assert_eq!(gradients.x.shape(), [3, 0, 2]);
    assert_eq!([gradients.weight, gradients.bias].map(|gradient| gradient.unwrap().to_vec()), [[0.0; 2]; 2]);
}

#[test]
fn a_norm_refuses_operands_that_do_not_fit_and_names_them() {
    let (mut ops, x, wrong) = (ops(), tensor(&[1.0; 6], &[2, 3]), tensor(&[1.0; 3], &[1, 3]));
    let refusals = [
        (ops.layer_norm(&x, Some(&wrong), None, 0.1).err(), "the weight has shape [1, 3], and x needs [3]"),
        (ops.layer_norm_vjp(&x, None, Some(&wrong), 0.1, &x).err(), "the bias has shape [1, 3], and x needs [3]"),
        (ops.rms_norm_vjp(&x, None, 0.1, &wrong).err(), "grad has shape [1, 3], and x has [2, 3]"),
        (ops.rms_norm(&x, None, f32::NAN).err(), "eps is NaN"),
        (ops.rms_norm(&x, None, -1.0).err(), "eps is -1"),
        (ops.rms_norm(&tensor(&[], &[2, 0]), None, 0.1).err(), "x has shape [2, 0]"),
        (ops.rms_norm(&tensor(&[], &[0, usize::MAX]), None, 0.1).err(), "x has shape [0, "),
        (ops.no_fuse("norm").err(), "`norm` is not a fused op"),
    ];
    for (refusal, start) in refusals.map(|(refusal, start)| (refusal.unwrap(), start)) {
        assert!(refusal.kind() == ErrorKind::InvalidInput && refusal.to_string().starts_with(start), "{refusal}");
    }
}
