//! Ternion's kernels, called directly on tensors.
//!
//! ```
//! use ternion::BackendKind;
//! use ternion::ops::{BitLinear, Ops, Tensor};
//!
//! let layer = BitLinear::new(vec![134, 137, 100, 97], 4, 4, 2.0)?;
//! let x = Tensor::new(&[1.0, 2.0, 3.0, 4.0], &[1, 4])?;
//! let y = Ops::new(BackendKind::Cpu)?.bitlinear_matmul(&x, &layer)?;
//! assert_eq!(y.to_vec(), [-4.0, -4.0, 8.0, 6.0]);
//! # Ok::<(), ternion::Error>(())
//! ```

use std::sync::Arc;

use ternion_plan as plan;
use ternion_plan::{Backend, Finish, Graph, InputPrecision, Layout, Linear, Op, Role, Rows, Segment, TernaryScale};

use crate::{Device, DeviceChoice, Error, Result, routing};

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DType {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// The upper half of an `F32`.
    BF16,
}

impl DType {
    fn internal(self) -> plan::DType {
        match self {
            Self::F32 => plan::DType::F32,
            Self::F16 => plan::DType::F16,
            Self::BF16 => plan::DType::BF16,
        }
    }
}

/// An array of floats in row-major order. Ops work along its last axis.
#[derive(Clone, Debug)]
pub struct Tensor {
    shape: Vec<usize>,
    dtype: DType,
    bytes: Vec<u8>,
}

impl Tensor {
    /// An `F32` tensor with at least one axis.
    pub fn new(numbers: &[f32], shape: &[usize]) -> Result<Self> {
        let count = shape.iter().try_fold(1usize, |count, &axis| count.checked_mul(axis));
        if shape.is_empty() || count != Some(numbers.len()) {
            return Err(Error::invalid(format!("{} numbers do not fill a tensor of shape {shape:?}", numbers.len())));
        }
        Ok(Self { shape: shape.to_vec(), dtype: DType::F32, bytes: bytemuck::cast_slice(numbers).to_vec() })
    }

    /// A copy with its elements rounded to `dtype`.
    pub fn to_dtype(&self, dtype: DType) -> Self {
        let bytes = dtype.internal().encode(&self.dtype.internal().decode(&self.bytes));
        Self { shape: self.shape.clone(), dtype, bytes }
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Its elements.
    pub fn to_vec(&self) -> Vec<f32> {
        self.dtype.internal().decode(&self.bytes).into_iter().map(|number| number as f32).collect()
    }
}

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

/// A device to run ops on. Each call copies its operands there and its result back.
pub struct Ops {
    backend: Box<dyn Backend>,
    device: Device,
}

impl Ops {
    /// Opens a device.
    pub fn new(device: impl Into<DeviceChoice>) -> Result<Self> {
        let backend = routing::resolve(device.into(), None)?;
        Ok(Self { device: Device(backend.info().clone()), backend })
    }

    /// The device, and so its back end.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// `x` times the transpose of the layer's weights, as an `F32` tensor.
    pub fn bitlinear_matmul(&mut self, x: &Tensor, layer: &BitLinear) -> Result<Tensor> {
        let Some((_, leading)) = x.shape.split_last().filter(|(width, _)| **width == layer.inputs) else {
            return Err(Error::invalid(format!(
                "the layer takes {} inputs, and x has shape {:?}",
                layer.inputs, x.shape
            )));
        };
        let mut graph = Graph::default();
        let input = graph.value(Role::Kept, Rows::Tokens, layer.inputs, x.dtype.internal());
        let out = graph.value(Role::Kept, Rows::Tokens, layer.outputs, plan::DType::F32);
        let (layout, data) = (Layout::Ternary(layer.scale), layer.packed.clone());
        let weight = graph.weight(plan::Matrix { rows: layer.outputs, cols: layer.inputs, layout, data });
        let (segments, finish) = (vec![Segment { weight, bias: None }], Finish::Store(vec![out]));
        let op = Op::Linear(Linear { x: input, norm: None, precision: layer.precision, segments, finish });
        let rows = leading.iter().product();
        let bytes =
            plan::run_once(&mut *self.backend, graph, op, rows, &[(input, &x.bytes)], out).map_err(Error::plan)?;
        Ok(Tensor { shape: [leading, &[layer.outputs]].concat(), dtype: DType::F32, bytes })
    }
}
