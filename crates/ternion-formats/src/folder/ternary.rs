//! BitNet's projections and experts: packed, unpacked, or the master weights that it was trained with.

use std::sync::Arc;

use safetensors::Dtype;
use ternion_plan::{Affine, DType, InputNorm, InputPrecision, Layout, Matrix, Projection, TernaryScale};

use super::trits::Unpacked;
use super::{Folder, StackShape};
use crate::codes::write_stream;
use crate::packing::{LinearClass, Ternary};
use crate::tensor::Tensor;
use crate::{Result, lazy};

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
                "`quantization_mode` is `online`, but routers and experts cannot be ternary that way; if `{module}` was \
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

    /// An expert that has a `weight_scale`. Its input is not rounded by token, as a projection's is.
    pub(super) fn ternary_expert(&self, module: &str, shape: StackShape) -> Result<Matrix> {
        let Some(format) = self.ternary_format(module)? else {
            return Err(self
                .refuse(module, "has a `weight_scale`, but config.json has no `quantization_config` that covers it"));
        };
        self.expect_no_masters(module)?;
        if format.norm_eps.is_some() {
            return Err(self.refuse(module, "is a ternary expert, to which `use_rms_norm` cannot be applied"));
        }
        let cols = shape.cols;
        let Some(group) = Affine::GROUPS.into_iter().rfind(|&group| cols.is_multiple_of(group)) else {
            return Err(
                self.refuse(module, format_args!("is a ternary expert of {cols} columns, which is no multiple of 32"))
            );
        };
        let packed = self.trits(module, self.tensors.require(&format!("{module}.weight"))?, shape, format.class)?;
        Ok(as_affine(packed, self.scale(module, format.class)?.multiplier(), group))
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

/// The rows of a `packed` matrix, whose bytes each hold a row from every quarter of it.
fn as_affine(packed: Matrix, scale: f32, group: usize) -> Matrix {
    let (affine, source, cols) = (Affine::trits(group), packed.data.clone(), packed.cols);
    let (quarter, row_bytes) = (packed.rows.div_ceil(4), affine.row_bytes(cols));
    let data = lazy::by_rows(row_bytes, move |first, out| {
        let mut bytes = vec![0; cols];
        for (index, row) in (first as usize..).zip(out.chunks_mut(row_bytes)) {
            source.read_at((index % quarter * cols) as u64, &mut bytes)?;
            let shift = 2 * (index / quarter);
            bytes.iter_mut().for_each(|byte| *byte = *byte >> shift & 3);
            let [codes, .., records] = affine.split_row_mut(row, cols);
            write_stream(&bytes, affine.bits, codes);
            records.as_chunks_mut().0.fill(scale.to_le_bytes());
        }
        Ok(())
    });
    Matrix { layout: Layout::Affine(affine), data, ..packed }
}
