//! Small floats with a scale for every 16 or 32: NVFP4, MXFP4 and MXFP8.
//!
//! | Spelling | Codes | Scales | NVFP4's scale for the whole matrix |
//! |---|---|---|---|
//! | ModelOpt | `weight` | `weight_scale` | `weight_scale_2` |
//! | compressed-tensors | `weight_packed`, or `weight` for eight bits | `weight_scale` | One over `weight_global_scale` |
//! | MLX | `weight`, as words | `scales` | Any `global_scale`, over the largest factor times the largest float |
//! | Inkling | `weight` | `weight_scale` | `weight_amax` over `weight_outer_scale_denominator` |

use std::sync::Arc;

use safetensors::Dtype;
use ternion_plan::{Affine, ByteSource, Fp8, Layout, Matrix};

use super::affine::side_by_side;
use super::{Folder, StackShape};
use crate::packing::OTHER_RELEASES;
use crate::tensor::Tensor;
use crate::{Result, fp4, lazy};

/// The columns under one exponent.
const MX_GROUP: usize = 32;

impl Folder {
    /// `None` if the module has no such scales. Transformers' stacks of experts are tensors and no modules, and the names of their
    /// scales go on from their own.
    pub(super) fn microscaled(&self, module: &str, shape: StackShape) -> Result<Option<Matrix>> {
        let name = |part: &str| {
            let of_stack =
                part.strip_prefix("weight").map(|rest| [format!("{module}{rest}"), format!("{module}_{part}")]);
            [format!("{module}.{part}")]
                .into_iter()
                .chain(of_stack.into_iter().flatten())
                .find(|name| self.tensors.has(name))
        };
        let find = |part: &str| self.tensors.require(&name(part)?).ok();
        let first_of = |parts: &[&str]| parts.iter().find_map(|part| find(part));
        let has = |part: &str, wanted: &[Dtype]| {
            name(part).and_then(|name| self.tensors.find(&name)).is_some_and(|it| wanted.contains(&it.dtype))
        };
        let scale_types = [Dtype::U8, Dtype::F8_E8M0, Dtype::F8_E4M3];
        let scales = ["weight_scale", "scales", "weight_scale_inv"].into_iter().find(|part| has(part, &scale_types));
        let (Some(scales), Some(codes)) = (scales.and_then(find), first_of(&["weight_packed", "weight"])) else {
            return Ok(None);
        };
        let (cols, group) = (shape.cols, shape.cols / scales.shape.last().map_or(1, |&last| last.max(1)));
        let codes_each = codes.shape.last().map_or(0, |last| last.saturating_mul(codes.dtype.bitsize()));
        let bits = if codes.dtype == Dtype::F8_E4M3 || codes_each == 8 * cols { 8 } else { 4 };
        if codes.dtype == Dtype::F8_E4M3 && (group != MX_GROUP || scales.shape.len() != codes.shape.len()) {
            return Ok(None);
        }
        if let Some(order) = find("weight_g_idx") {
            return Err(order.error(format_args!("shows act-order, which only integers may have; {OTHER_RELEASES}")));
        }
        if ![Dtype::U8, Dtype::U32, Dtype::F8_E4M3].contains(&codes.dtype) {
            return Err(codes.error(format_args!("is {}, which cannot have scales of {}", codes.dtype, scales.dtype)));
        }
        let is_nvfp4 = bits == 4 && (scales.dtype == Dtype::F8_E4M3 || group == Affine::NVFP4.group);
        let [group, span] = if is_nvfp4 { [Affine::NVFP4.group, Affine::NVFP4.span()] } else { [MX_GROUP; 2] };
        if !cols.is_multiple_of(span) {
            return Err(codes.error(format_args!("is for {cols} columns, which is no multiple of {span}")));
        }
        codes.expect_shape(&StackShape { cols: cols * bits / codes.dtype.bitsize(), ..shape }.dimensions())?;
        scales.expect_shape(&StackShape { cols: cols / group, ..shape }.dimensions())?;
        if !is_nvfp4 && scales.dtype == Dtype::F8_E4M3 {
            return Err(scales.error("is F8_E4M3, but the scales of eight-bit floats must be exponents"));
        }
        if !is_nvfp4 {
            return Ok(Some(if bits == 4 { mxfp4(codes, scales, shape) } else { mxfp8(codes, scales, shape) }));
        }

        let count = shape.experts.unwrap_or(1);
        let read = |tensor: &Arc<Tensor>, to_scale: fn(f32) -> f32| {
            let numbers = tensor.read_floats()?;
            let is_usable = |&number: &f32| self.is_outline || number.is_finite() && to_scale(number).is_finite();
            if ![1, count].contains(&numbers.len()) || !numbers.iter().all(is_usable) {
                return Err(tensor.error("must have one usable scale, or one for each expert"));
            }
            Ok(numbers.into_iter().map(to_scale).cycle().take(count).collect())
        };
        if let [Some(largest), Some(divisor)] = ["weight_amax", "weight_outer_scale_denominator"].map(find) {
            let [largest, factors]: [Vec<f32>; 2] = [read(largest, |scale| scale)?, read(divisor, f32::recip)?];
            let whole = largest.iter().zip(factors).map(|(largest, factor)| largest * factor).collect();
            return Ok(Some(nvfp4(codes, scales, whole, shape)));
        }
        let whole = match ["weight_scale_2", "weight_global_scale", "global_scale"].map(find) {
            [Some(tensor), ..] => read(tensor, |scale| scale)?,
            [_, Some(tensor), _] => read(tensor, f32::recip)?,
            [.., Some(tensor)] => read(tensor, |largest| largest / (6.0 * Fp8::MAX))?,
            [None, None, None] if codes.dtype == Dtype::U32 => vec![1.0; count],
            [None, None, None] => {
                return Err(codes.error("is NVFP4, but has no `weight_scale_2` or `weight_global_scale`"));
            }
        };
        Ok(Some(nvfp4(codes, scales, whole, shape)))
    }
}

/// Here and below, the tensors' shapes have been checked.
pub(super) fn mxfp4(codes: &Arc<Tensor>, scales: &Arc<Tensor>, shape: StackShape) -> Matrix {
    let (exponents, groups) = (scales.clone(), shape.cols / MX_GROUP);
    let [.., record_bytes] = Affine::MXFP4.row_parts(shape.cols);
    let records = lazy::by_rows(record_bytes, move |first, out| {
        let mut bytes = vec![0; out.len() / record_bytes * groups];
        exponents.read_at(first * groups as u64, &mut bytes)?;
        out.fill(0);
        for (row, bytes) in out.chunks_mut(record_bytes).zip(bytes.chunks(groups)) {
            row.as_chunks_mut().0.iter_mut().zip(bytes).for_each(|(out, &byte)| *out = fp4::scale(byte));
        }
        Ok(())
    });
    shape.matrix(Layout::Affine(Affine::MXFP4), side_by_side([codes.clone(), records], Affine::MXFP4, shape.cols))
}

/// `scales` has one for each matrix of the stack.
fn nvfp4(codes: &Arc<Tensor>, factors: &Arc<Tensor>, scales: Vec<f32>, shape: StackShape) -> Matrix {
    let (factors, records_each) = (factors.clone(), shape.rows * shape.cols / Affine::NVFP4.span());
    let records = lazy::by_rows(8, move |first, out| {
        let mut bytes = vec![0; out.len() / 2];
        factors.read_at(4 * first, &mut bytes)?;
        if bytes.iter().any(|&byte| byte >= 0x7f) {
            return Err(factors.error("has a scale that is negative or NaN").into());
        }
        for (index, (out, &four)) in (first as usize..).zip(out.as_chunks_mut().0.iter_mut().zip(bytes.as_chunks().0)) {
            *out = fp4::record(scales[index / records_each], four);
        }
        Ok(())
    });
    shape.matrix(Layout::Affine(Affine::NVFP4), side_by_side([codes.clone(), records], Affine::NVFP4, shape.cols))
}

/// As FP8 with a scale for each block, which is the largest of its four. The other groups' codes are scaled down to match. That is
/// exact but for those that become denormal, which move by a thousandth of the scale at most, while its codes reach 448 times that.
fn mxfp8(codes: &Arc<Tensor>, scales: &Arc<Tensor>, shape: StackShape) -> Matrix {
    let format = Fp8 { blocked: true, rounds_input: false };
    let (codes, scales, cols, row_bytes) = (codes.clone(), scales.clone(), shape.cols, format.row_bytes(shape.cols));
    let data = lazy::by_rows(row_bytes, move |first, out| {
        let count = out.len() / row_bytes;
        let (mut stored, mut exponents) = (vec![0; count * cols], vec![0; count * cols / MX_GROUP]);
        codes.read_at(first * cols as u64, &mut stored)?;
        scales.read_at(first * (cols / MX_GROUP) as u64, &mut exponents)?;
        for ((row, stored), exponents) in
            out.chunks_mut(row_bytes).zip(stored.chunks(cols)).zip(exponents.chunks(cols / MX_GROUP))
        {
            let (codes, scales) = row.split_at_mut(cols);
            codes.copy_from_slice(stored);
            let blocks = codes.chunks_mut(Fp8::BLOCK).zip(exponents.chunks(Fp8::BLOCK / MX_GROUP));
            blocks
                .zip(scales.as_chunks_mut().0)
                .for_each(|((codes, exponents), scale)| *scale = share_scale(codes, exponents).to_le_bytes());
        }
        Ok(())
    });
    shape.matrix(Layout::Fp8(format), data)
}

fn share_scale(codes: &mut [u8], exponents: &[u8]) -> f32 {
    // A group of zeros may have any exponent.
    let counts = |(codes, _): &(&[u8], &u8)| codes.iter().any(|code| code & 0x7f != 0);
    let largest = codes.chunks(MX_GROUP).zip(exponents).filter(counts).map(|(_, &it)| it).max().unwrap_or(127);
    for (codes, &exponent) in codes.chunks_mut(MX_GROUP).zip(exponents).filter(|(_, exponent)| **exponent < largest) {
        let drop = largest - exponent;
        let factor = (-f32::from(drop)).exp2();
        for code in codes {
            let stays_normal = *code & 0x7f != 0x7f && *code >> 3 & 15 > drop;
            *code = if stays_normal { *code - (drop << 3) } else { Fp8::encode(Fp8::decode(*code) * factor) };
        }
    }
    (f32::from(largest) - 127.0).exp2()
}
