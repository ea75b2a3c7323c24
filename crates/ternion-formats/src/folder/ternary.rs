//! BitNet's projections: packed, unpacked, or the master weights that it was trained with.

use std::sync::Arc;

use safetensors::Dtype;
use ternion_plan::{DType, InputNorm, InputPrecision, Layout, Matrix, Projection, TernaryScale};

use super::trits::Unpacked;
use super::{Folder, StackShape};
use crate::Result;
use crate::packing::{LinearClass, Ternary};
use crate::tensor::Tensor;

impl Folder {
    /// The format of `module`, if it is a linear layer that transformers would make ternary.
    pub(super) fn ternary_format(&self, module: &str) -> Result<Option<&Ternary>> {
        let Some(ternary) = &self.config.quantization.ternary else { return Ok(None) };
        let is_affine = self.tensors.has(&format!("{module}.scales"));
        Ok((!is_affine && ternary.converts(&self.tensors.spell(module))?).then_some(ternary))
    }

    /// Whether `module` is used only after rounding, though it is stored as floats.
    pub(super) fn has_masters(&self, module: &str) -> Result<bool> {
        Ok(self.ternary_format(module)?.is_some_and(|format| format.class == LinearClass::Online))
    }

    /// For routers and experts, which transformers 4 rounds and transformers 5 mostly does not.
    pub(super) fn expect_no_masters(&self, module: &str) -> Result<()> {
        if self.has_masters(module)? {
            return Err(self.tensors.error(format_args!(
                "`quantization_mode` is `online`, but routers and experts cannot be ternary; if `{module}` was \
                 trained in floats, list it in `modules_to_not_convert`"
            )));
        }
        Ok(())
    }

    pub(super) fn ternary(
        &self,
        module: &str,
        shape: StackShape,
        biased: bool,
        format: &Ternary,
    ) -> Result<Projection> {
        let tensor = self.tensors.require(&format!("{}.weight", self.holder(module)))?;
        let matrix = match format.class {
            LinearClass::Online => self.masters(tensor, shape)?,
            LinearClass::BitLinear | LinearClass::AutoBitLinear => self.trits(module, tensor, shape, format.class)?,
        };
        let mut bias = self.bias(module, shape.rows, biased)?;
        if let (LinearClass::AutoBitLinear, Layout::Ternary(scale)) = (format.class, matrix.layout) {
            // This class scales after its bias, and a `Projection` before.
            bias.iter_mut().flatten().for_each(|element| *element *= scale.value);
        }
        let name = format!("{module}.rms_norm.weight");
        let norm = |eps| self.floats(&name, &[shape.cols]).map(|weight| InputNorm { weight, eps });
        let norm = format.norm_eps.map(norm).transpose()?;
        Ok(Projection { precision: InputPrecision::Int8, norm, ..Projection::new(matrix, bias) })
    }

    fn masters(&self, tensor: &Arc<Tensor>, shape: StackShape) -> Result<Matrix> {
        if tensor.dtype == Dtype::U8 {
            let problem =
                "is packed, but config.json implies master weights; its `quantization_mode` must be `offline`";
            return Err(tensor.error(problem));
        }
        let masters = Unpacked::new(tensor, tensor.expect_float()?, shape)?;
        let magnitude = if self.is_outline { 1.0 } else { masters.magnitude()? };
        Ok(masters.rounded(magnitude))
    }

    fn trits(&self, module: &str, tensor: &Arc<Tensor>, shape: StackShape, class: LinearClass) -> Result<Matrix> {
        let dtype = tensor.dtype;
        if dtype == Dtype::U8 {
            tensor.expect_shape(&[shape.rows.div_ceil(4), shape.cols])?;
            return Ok(shape.matrix(Layout::Ternary(self.scale(module, class)?), tensor.clone()));
        }
        // `autobitlinear` unpacks its weights as it loads them, and may be saved so.
        if class == LinearClass::BitLinear || !self.tensors.has(&format!("{module}.weight_scale")) {
            return Err(tensor.error(format_args!(
                "is {dtype}, but must be packed U8 unless `modules_to_not_convert` lists it; `autobitlinear` also \
                 takes -1, 0 and 1 with a `weight_scale`, or master weights if `quantization_mode` is `online`"
            )));
        }
        let dtype = if dtype == Dtype::I8 { DType::I8 } else { tensor.expect_float()? };
        Ok(Unpacked::new(tensor, dtype, shape)?.exact(self.scale(module, class)?))
    }

    fn scale(&self, module: &str, class: LinearClass) -> Result<TernaryScale> {
        let tensor = self.tensors.require(&format!("{module}.weight_scale"))?;
        if tensor.shape.iter().any(|&size| size != 1) {
            return Err(tensor.error(format_args!("has shape {:?}, but must hold one number", tensor.shape)));
        }
        let value = if self.is_outline { 1.0 } else { tensor.read_floats()?[0] };
        let scale = TernaryScale { value, inverted: class == LinearClass::BitLinear };
        if !scale.value.is_finite() {
            return Err(tensor.error(format_args!("is {}, but must be finite", scale.value)));
        }
        if !scale.multiplier().is_finite() {
            return Err(tensor.error(format_args!("is {:?}, and `bitlinear` cannot divide by that", scale.value)));
        }
        Ok(scale)
    }
}
