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

mod bitlinear;
mod norm;
mod tensor;

use ternion_cpu::Threads;
use ternion_plan::{Backend, Graph, NoFuse, Op, Role, Rows, Value, run_once};

pub use self::bitlinear::BitLinear;
pub use self::norm::NormGradients;
pub use self::tensor::{DType, Tensor};
use crate::routing::SelfCheck;
use crate::{Device, DeviceChoice, Error, Result, routing};

/// A device to run ops on. Each call copies its operands there and its results back.
pub struct Ops {
    backend: Box<dyn Backend>,
    device: Device,
    no_fuse: NoFuse,
}

impl Ops {
    /// Opens a device.
    pub fn new(device: impl Into<DeviceChoice>) -> Result<Self> {
        let backend = routing::resolve(device.into(), &Threads::new(None), SelfCheck::Run)?;
        Ok(Self { device: Device::of(&*backend), backend, no_fuse: NoFuse::default() })
    }

    /// Makes fused ops take their fallback: names with commas between, such as `bitlinear,layer_norm_vjp`, or `all`.
    pub fn no_fuse(self, list: &str) -> Result<Self> {
        Ok(Self { no_fuse: list.parse().map_err(Error::invalid)?, ..self })
    }

    /// The device, and so its back end.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The bytes of each value that `op` writes, when it runs on as many rows as `x` has.
    fn run(&mut self, call: Call<'_>, op: &Op, x: &Tensor) -> Result<Vec<Vec<u8>>> {
        let rows = x.shape[..x.shape.len() - 1].iter().product();
        run_once(&mut *self.backend, call.graph, op, self.no_fuse, rows, &call.inputs).map_err(Error::plan)
    }
}

/// The operands of one op.
#[derive(Default)]
struct Call<'a> {
    graph: Graph,
    inputs: Vec<(Value, &'a [u8])>,
}

impl<'a> Call<'a> {
    fn value(&mut self, rows: Rows, width: usize, dtype: DType) -> Value {
        self.graph.value(Role::Kept, rows, width, dtype.internal())
    }

    /// A value with the width and type of `tensor`.
    fn like(&mut self, rows: Rows, tensor: &Tensor) -> Value {
        self.value(rows, tensor.width(), tensor.dtype)
    }

    fn input(&mut self, rows: Rows, tensor: &'a Tensor) -> Value {
        let value = self.like(rows, tensor);
        self.inputs.push((value, &tensor.bytes));
        value
    }
}
