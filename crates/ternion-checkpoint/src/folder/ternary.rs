//! BitNet's packed projections.

use safetensors::Dtype;
use ternion_plan::{InputPrecision, Layout, Matrix, Projection, TernaryScale};

use super::Folder;
use crate::Result;
use crate::config::LinearClass;

impl Folder {
    pub(super) fn ternary(
        &self,
        module: &str,
        [rows, cols]: [usize; 2],
        biased: bool,
        class: LinearClass,
    ) -> Result<Projection> {
        let tensor = self.tensors.require(&format!("{module}.weight"))?;
        if tensor.dtype != Dtype::U8 {
            let dtype = tensor.dtype;
            let problem = format!("is {dtype}, but must be packed U8 unless `modules_to_not_convert` lists it");
            return Err(tensor.error(problem));
        }
        tensor.expect_shape(&[rows.div_ceil(4), cols])?;
        let scale = self.scale(module, class)?;
        let mut bias = self.bias(module, rows, biased)?;
        if class == LinearClass::AutoBitLinear {
            // This class scales after its bias, and a `Projection` before.
            bias.iter_mut().flatten().for_each(|element| *element *= scale.value);
        }
        let matrix = Matrix::new(rows, cols, Layout::Ternary(scale), tensor.clone());
        Ok(Projection { matrix, bias, precision: InputPrecision::Int8, norm: None })
    }

    fn scale(&self, module: &str, class: LinearClass) -> Result<TernaryScale> {
        let tensor = self.tensors.require(&format!("{module}.weight_scale"))?;
        if tensor.shape.iter().any(|&size| size != 1) {
            return Err(tensor.error(format_args!("has shape {:?}, but must hold one number", tensor.shape)));
        }
        let scale = TernaryScale { value: tensor.read_floats()?[0], inverted: class == LinearClass::BitLinear };
        if !scale.value.is_finite() {
            return Err(tensor.error(format_args!("is {}, but must be finite", scale.value)));
        }
        if !scale.multiplier().is_finite() {
            return Err(tensor.error(format_args!("is {:?}, and `bitlinear` cannot divide by that", scale.value)));
        }
        Ok(scale)
    }
}
