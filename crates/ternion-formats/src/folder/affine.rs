//! MLX's affine matrices: `weight`, `scales` and `biases`. Maple's ternary ones have only a `row_alpha`.

use std::sync::Arc;

use safetensors::Dtype;
use ternion_plan::{Affine, ByteSource, Layout, Matrix};

use super::{Folder, StackShape};
use crate::packing::{Mlx, Packing};
use crate::tensor::Tensor;
use crate::{Result, lazy, numbers};

/// Modules that say nothing of the top of the `quantization` block. Some versions of mlx-lm gave routers more bits
/// without listing them. The others have other than `hidden_size` columns, and so their shapes fit several packings.
const ATYPICAL: [&str; 4] = [".gate", ".o_proj", ".out_proj", ".down_proj"];

impl Folder {
    /// `None` if the module is not quantized.
    pub(super) fn affine(&self, module: &str, shape: StackShape) -> Result<Option<Matrix>> {
        let Some(mlx) = &self.config.quantization.mlx else { return Ok(None) };
        let part = |suffix| self.tensors.require(&format!("{module}.{suffix}"));
        let codes = part("weight")?;
        if self.tensors.has(&format!("{module}.row_alpha")) {
            return with_row_scales(codes, part("row_alpha")?, shape).map(Some);
        }
        let has_scales = self.tensors.has(&format!("{module}.scales"));
        let listed = match mlx.listed.get(stored_module(codes)) {
            Some(None) if has_scales => return Err(codes.error("is quantized, but config.json says that it is not")),
            Some(Some(packing)) => Some(*packing),
            None if has_scales || codes.dtype == Dtype::U32 => None,
            Some(None) | None => return Ok(None),
        };

        let scales = part("scales")?;
        if codes.dtype != Dtype::U32 {
            return Err(codes.error(format_args!("is {}, but must be U32, since it has scales", codes.dtype)));
        }
        let bits = bits(codes, shape.cols);
        let group = group(scales, shape.cols);
        let stated = listed.unwrap_or_else(|| self.unlisted_packing(mlx, bits, group));
        let affine = Affine::plain(
            stated.bits.or(bits).ok_or_else(|| unknown(codes, shape, "bit widths", &Affine::BITS))?,
            stated.group.or(group).ok_or_else(|| unknown(scales, shape, "group sizes", &Affine::GROUPS))?,
            scales.expect_float()?,
        );
        if affine.group == Affine::NVFP4.group {
            return Err(scales.error(format_args!("is {}, but must be U8, since `mode` is `nvfp4`", scales.dtype)));
        }
        if !shape.cols.is_multiple_of(affine.group) {
            let cols = shape.cols;
            let group = affine.group;
            return Err(
                scales.error(format_args!("is for {cols} columns, which a `group_size` of {group} cannot divide"))
            );
        }
        expect_shape(codes, shape, shape.cols * affine.bits / 32, "bits", affine.bits)?;
        let biases = part("biases")?;
        for tensor in [scales, biases] {
            expect_shape(tensor, shape, shape.cols / affine.group, "group_size", affine.group)?;
        }
        if biases.dtype != scales.dtype {
            return Err(biases.error(format_args!("is {}, but its scales are {}", biases.dtype, scales.dtype)));
        }
        let data = side_by_side([codes.clone(), scales.clone(), biases.clone()], affine, shape.cols);
        Ok(Some(shape.matrix(Layout::Affine(affine), data)))
    }

    /// A module that is not listed has the packing that its shapes show. But the top of the block is a statement
    /// too: unless some matrix bears it out, it is held against this one.
    fn unlisted_packing(&self, mlx: &Mlx, bits: Option<usize>, group: Option<usize>) -> Packing {
        let cols = self.config.hidden_size;
        let bears_out = |codes: &Arc<Tensor>| {
            let module = stored_module(codes);
            codes.dtype == Dtype::U32
                && !ATYPICAL.iter().chain(self.config.map.atypical_modules).any(|name| module.ends_with(name))
                && !mlx.listed.contains_key(module)
                && self.tensors.find(&format!("{module}.scales")).is_some_and(|scales| {
                    // Only floats have bytes for scales, and their shapes are checked where they are read.
                    scales.dtype == Dtype::U8 || mlx.default.allows(self::bits(codes, cols), self::group(scales, cols))
                })
        };
        if mlx.default.allows(bits, group) || self.tensors.iter().any(bears_out) {
            Packing::default()
        } else {
            mlx.default
        }
    }
}

/// Codes of two bits, each of which stands for `code - 1` times its row's scale.
fn with_row_scales(codes: &Arc<Tensor>, scales: &Arc<Tensor>, shape: StackShape) -> Result<Matrix> {
    let cols = shape.cols;
    let group = Affine::GROUPS.into_iter().rfind(|&group| cols.is_multiple_of(group));
    let group = group.ok_or_else(|| codes.error(format_args!("is for {cols} columns, which is no multiple of 32")))?;
    if codes.dtype != Dtype::U32 {
        return Err(codes.error(format_args!("is {}, but must be U32, since it has a `row_alpha`", codes.dtype)));
    }
    expect_shape(codes, shape, cols / 16, "bits", 2)?;
    scales.expect_shape(&Vec::from_iter(shape.experts.into_iter().chain([shape.rows])))?;
    let dtype = scales.expect_float()?;
    let affine = Affine::plain(2, group, dtype);
    let [scales, biases] = [1.0, -1.0].map(|sign| {
        let (scales, groups) = (scales.clone(), cols / group);
        lazy::by_rows(groups * dtype.size(), move |first, out| {
            let read_at = |offset, bytes: &mut [u8]| scales.read_at(offset, bytes);
            let of_rows = numbers::read(dtype, first, out.len() / (groups * dtype.size()), read_at)?;
            let repeated = of_rows.into_iter().flat_map(|scale| std::iter::repeat_n(sign * f64::from(scale), groups));
            out.copy_from_slice(&dtype.encode(&Vec::from_iter(repeated)));
            Ok(())
        })
    });
    Ok(shape.matrix(Layout::Affine(affine), side_by_side([codes.clone(), scales, biases], affine, cols)))
}

fn stored_module(codes: &Tensor) -> &str {
    codes.name.strip_suffix(".weight").unwrap_or(&codes.name)
}

fn bits(codes: &Tensor, cols: usize) -> Option<usize> {
    Affine::BITS
        .into_iter()
        .find(|bits| codes.shape.last().and_then(|words| words.checked_mul(32)) == Some(cols * bits))
}

fn group(scales: &Tensor, cols: usize) -> Option<usize> {
    Affine::GROUPS.into_iter().find(|&group| cols.is_multiple_of(group) && scales.shape.last() == Some(&(cols / group)))
}

fn unknown(tensor: &Tensor, shape: StackShape, what: &str, choices: &[usize]) -> crate::Error {
    let found = &tensor.shape;
    let cols = shape.cols;
    tensor.error(format_args!("has shape {found:?}, which fits {cols} columns at none of the {what} {choices:?}"))
}

/// Checks a tensor whose rows have `width` elements when `key` is `value`.
fn expect_shape(tensor: &Tensor, shape: StackShape, width: usize, key: &str, value: usize) -> Result<()> {
    let found = &tensor.shape;
    let implied = StackShape { cols: width, ..shape }.dimensions();
    if *found != implied {
        let problem = format_args!("has shape {found:?}, but config.json implies {implied:?} with `{key}` at {value}");
        return Err(tensor.error(problem));
    }
    Ok(())
}

/// Rows made of a row of each of the parts that the format has.
pub(super) fn side_by_side<const PARTS: usize>(
    tensors: [Arc<dyn ByteSource>; PARTS],
    affine: Affine,
    cols: usize,
) -> Arc<dyn ByteSource> {
    let widths = affine.row_parts(cols);
    let row_bytes = affine.row_bytes(cols);
    lazy::by_rows(row_bytes, move |first, out| {
        let mut start = 0;
        for (tensor, width) in tensors.iter().zip(widths.into_iter().filter(|&width| width > 0)) {
            let mut parts = vec![0; out.len() / row_bytes * width];
            tensor.read_at(first * width as u64, &mut parts)?;
            for (row, part) in out.chunks_mut(row_bytes).zip(parts.chunks(width)) {
                row[start..][..width].copy_from_slice(part);
            }
            start += width;
        }
        Ok(())
    })
}
