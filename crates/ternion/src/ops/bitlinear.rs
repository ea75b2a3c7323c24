//! The product over ternary weights.

use std::sync::Arc;

use ternion_plan::{FusedOp, InputPrecision, Layout, Linear, Matrix, Rows, TernaryScale};

use super::{Call, DType, Ops, Tensor};
use crate::{Error, Result};

/// A linear layer whose weights are -1, 0 or 1, times one scale.
#[derive(Clone, Debug)]
#[must_use]
pub struct BitLinear {
    packed: Arc<Vec<u8>>,
    outputs: usize,
    inputs: usize,
    scale: TernaryScale,
    precision: InputPrecision,
}

impl BitLinear {
    /// Takes weights as BitNet checkpoints pack them: with `R = ceil(outputs / 4)`, weight `(r, c)` plus one is in
    /// the two bits at shift `2 * (r / R)` of byte `(r % R) * inputs + c`.
    pub fn new(packed: Vec<u8>, outputs: usize, inputs: usize, scale: f32) -> Result<Self> {
        if packed.is_empty() || outputs.div_ceil(4).checked_mul(inputs) != Some(packed.len()) {
            return Err(Error::invalid(format!("{} bytes do not pack {outputs} by {inputs} weights", packed.len())));
        }
        let scale = TernaryScale { value: scale, inverted: false };
        Ok(Self { packed: Arc::new(packed), outputs, inputs, scale, precision: InputPrecision::Float })
    }

    /// Whether the product is divided by the scale. By default it is multiplied.
    pub fn invert_weight_scales(self, inverted: bool) -> Self {
        Self { scale: TernaryScale { inverted, ..self.scale }, ..self }
    }

    /// Whether each row of the input is first quantized to int8, as BitNet is trained. By default it is not.
    pub fn int8_activations(self, int8: bool) -> Self {
        Self { precision: if int8 { InputPrecision::Int8 } else { InputPrecision::Float }, ..self }
    }
}

impl Ops {
    /// `x` times the transpose of the layer's weights, as an `F32` tensor.
    pub fn bitlinear_matmul(&mut self, x: &Tensor, layer: &BitLinear) -> Result<Tensor> {
        let Some((_, leading)) = x.shape.split_last().filter(|(width, _)| **width == layer.inputs) else {
            return Err(Error::invalid(format!(
                "the layer takes {} inputs, and x has shape {:?}",
                layer.inputs, x.shape
            )));
        };
        let mut call = Call::default();
        let input = call.input(Rows::Tokens, x);
        let out = call.value(Rows::Tokens, layer.outputs, DType::F32);
        let matrix = Matrix::new(layer.outputs, layer.inputs, Layout::Ternary(layer.scale), layer.packed.clone());
        let weight = call.graph.weight(matrix);
        let op = FusedOp::Linear(Linear { precision: layer.precision, ..Linear::bare(input, weight, out) }).into();
        let bytes = self.run(call, &op, x)?.remove(0);
        Ok(Tensor { shape: [leading, &[layer.outputs]].concat(), dtype: DType::F32, bytes })
    }
}
