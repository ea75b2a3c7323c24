//! AWQ's, GPTQ's and compressed-tensors' integers, as affine rows. A weight is `(code - zero) * scale`.
//!
//! | Method | Codes | Zeros | Scales |
//! |---|---|---|---|
//! | AWQ | `qweight`: a row for each input, packed along the outputs | `qzeros`, likewise | `scales`: a row for each group |
//! | GPTQ | `qweight`: a column for each output, packed along the inputs | `qzeros`: packed along the outputs | Likewise |
//! | compressed-tensors | `weight_packed`: a row for each output, or `weight` as signed bytes | `weight_zero_point`, if any | `weight_scale`: a row for each output |
//!
//! Under act-order, a tensor names the group of each input. The columns are then sorted by it, and the input is reordered to match.

use std::sync::Arc;

use half::{bf16, f16};
use safetensors::Dtype;
use ternion_plan::{Affine, Basis, DType, Form, Layout, Matrix};

use super::{Folder, StackShape};
use crate::codes::{read_code, write_stream};
use crate::packing::{Integers, Method};
use crate::tensor::Tensor;
use crate::transpose::gather_columns;
use crate::{Result, lazy, numbers};

/// The nibble in which AWQ has each of eight outputs.
const AWQ_NIBBLES: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

/// One module's tensors, whose types and shapes have been checked.
struct Module {
    method: Method,
    rows: usize,
    cols: usize,
    bits: usize,
    /// The stored scales of a row. One scale for the whole matrix counts as each row's.
    groups: usize,
    codes: Arc<Tensor>,
    scales: Arc<Tensor>,
    zeros: Option<Arc<Tensor>>,
}

/// Their contents. Integers are words, or bytes within those.
struct Contents {
    codes: Vec<u32>,
    scales: Vec<f32>,
    zeros: Vec<u32>,
}

impl Folder {
    /// `None` if the module has no integers.
    pub(super) fn integers(&self, module: &str, shape: StackShape) -> Result<Option<(Matrix, Option<Basis>)>> {
        let Some(Integers { method, group, is_symmetric }) = self.config.quantization.integers else { return Ok(None) };
        let find = |part: &str| self.tensors.require(&format!("{module}.{part}")).ok().cloned();
        let (stored, group_index) = match method {
            Method::Awq | Method::Gptq { .. } => (self.by_inputs(module, method, shape)?, "g_idx"),
            Method::CompressedTensors => (self.by_outputs(module, shape)?, "weight_g_idx"),
        };
        let Some(stored) = stored else { return Ok(None) };
        // Some programs write a bias of zeros for a layer that has none, and the shape that config.json gives too.
        _ = ["bias", "weight_shape"].map(find);

        let cols = shape.cols;
        let group_size = group.filter(|&size| cols.div_ceil(size) == stored.groups);
        let group_size = group_size.unwrap_or(cols.div_ceil(stored.groups));
        let listed = find(group_index).map(|it| groups_of_columns(&it, cols, stored.groups)).transpose()?.flatten();
        // An outline that was made from headers reads as zeros.
        let listed = listed.filter(|groups| !self.is_outline || groups.iter().any(|&group| group > 0));
        let of_column = listed.unwrap_or_else(|| (0..cols).map(|col| col / group_size).collect());
        let mut order = Vec::from_iter(0..cols as u32);
        order.sort_by_key(|&col| of_column[col as usize]);
        let sorted = Vec::from_iter(order.iter().map(|&col| of_column[col as usize]));
        let divides = |&size: &usize| sorted.chunks(size).all(|run| run.len() == size && run[0] == run[size - 1]);
        let Some(run) = Affine::GROUPS.into_iter().rev().find(divides) else {
            let problem =
                format_args!("is for groups of {group_size} of {cols} columns, and both must be multiples of 32");
            return Err(stored.scales.error(problem));
        };

        // A bias is a multiple of its scale, which 16 bits hold only if that is a power of two.
        let dtype = stored.scales.expect_float()?;
        let format = if is_symmetric || stored.zeros.is_none() { Affine::plain } else { Affine::with_zero_points };
        let affine = format(stored.bits, run, dtype);
        let order = Some(order).filter(|order| !order.is_sorted());
        let basis = order.clone().map(|order| Basis { order: Some(order), signs: None, block: 1 });
        let of_run = Vec::from_iter(sorted.into_iter().step_by(run));
        let stored = Arc::new(stored);
        let reader = stored.clone();
        let data = lazy::by_scattered_rows(
            [shape.rows, affine.row_bytes(cols)],
            move || Ok(reader.read()?),
            move |contents, first, out| {
                stored.write_codes(contents, order.as_deref(), first, affine.row_bytes(cols), out);
                stored.write_scalings(contents, &of_run, affine, first, out);
            },
        );
        Ok(Some((shape.matrix(Layout::Affine(affine), data), basis)))
    }

    /// AWQ's or GPTQ's.
    fn by_inputs(&self, module: &str, method: Method, shape: StackShape) -> Result<Option<Module>> {
        let part = |part: &str| self.tensors.require(&format!("{module}.{part}")).cloned();
        let Ok(codes) = part("qweight") else { return Ok(None) };
        let (StackShape { rows, cols, .. }, scales, zeros) = (shape, part("scales")?, part("qzeros")?);
        let fits = |&bits: &usize| method != Method::Awq && codes.shape.first() == Some(&(cols * bits / 32));
        let bits = [4, 8, 3, 2].into_iter().find(fits).unwrap_or(4);
        let groups = scales.shape.first().copied().unwrap_or(1).clamp(1, cols);
        let words = (rows * bits).div_ceil(32);
        expect_words(&codes, &if method == Method::Awq { [cols, words] } else { [cols * bits / 32, rows] })?;
        expect_words(&zeros, &[groups, words])?;
        scales.expect_shape(&[groups, rows])?;
        Ok(Some(Module { method, rows, cols, bits, groups, codes, scales, zeros: Some(zeros) }))
    }

    /// compressed-tensors'.
    fn by_outputs(&self, module: &str, StackShape { rows, cols, .. }: StackShape) -> Result<Option<Module>> {
        let part = |part: &str| self.tensors.require(&format!("{module}.{part}")).cloned();
        let (codes, bits) = if let Ok(codes) = part("weight_packed") {
            let fits = |&bits: &usize| codes.shape.last() == Some(&(cols * bits / 32));
            let bits = Affine::BITS.into_iter().skip(1).find(fits).unwrap_or(4);
            expect_words(&codes, &[rows, cols * bits / 32])?;
            (codes, bits)
        } else if let Some(codes) = part("weight").ok().filter(|codes| codes.dtype == Dtype::I8) {
            codes.expect_shape(&[rows, cols])?;
            (codes, 8)
        } else {
            return Ok(None);
        };
        let scales = part("weight_scale")?;
        let groups = scales.shape.get(1).copied().unwrap_or(1).clamp(1, cols);
        if scales.shape.iter().any(|&length| length != 1) {
            scales.expect_shape(&[rows, groups])?;
        }
        let zeros = part("weight_zero_point").ok();
        match &zeros {
            Some(zeros) if zeros.dtype == Dtype::I8 => zeros.expect_shape(&scales.shape)?,
            Some(zeros) => expect_words(zeros, &[(rows * bits).div_ceil(32), groups])?,
            None => {}
        }
        Ok(Some(Module { method: Method::CompressedTensors, rows, cols, bits, groups, codes, scales, zeros }))
    }
}

impl Module {
    fn read(&self) -> Result<Contents> {
        let dtype = self.scales.expect_float()?;
        let count = self.scales.len as usize / dtype.size();
        let scales = numbers::read(dtype, 0, count, |offset, bytes| self.scales.read(offset, bytes))?;
        let mut zeros = self.zeros.as_deref().map_or(Ok(Vec::new()), read_words)?;
        // Whole words were lowered, so a zero of zero has borrowed from its neighbour.
        if self.method == (Method::Gptq { has_lowered_zeros: true }) && self.bits != 3 {
            let ones = u32::MAX / ((1 << self.bits) - 1);
            zeros.iter_mut().for_each(|word| *word = word.wrapping_add(ones));
        }
        Ok(Contents { codes: read_words(&self.codes)?, scales, zeros })
    }

    /// Fills in the codes of the rows in `out`, from the `first` on.
    fn write_codes(&self, contents: &Contents, order: Option<&[u32]>, first: usize, row_bytes: usize, out: &mut [u8]) {
        let Self { rows, cols, bits, .. } = *self;
        let (count, width) = (out.len() / row_bytes, cols * bits / 32);
        // Each row's codes as a stream, in their stored order.
        let mut streams = vec![0; count * width];
        match self.method {
            Method::Gptq { .. } => gather_columns(&contents.codes, rows, first, &mut streams),
            Method::CompressedTensors => streams.copy_from_slice(&contents.codes[first * width..][..count * width]),
            Method::Awq => {
                let words = rows.div_ceil(8);
                for (index, octet) in contents.codes.chunks(8 * words).enumerate() {
                    for (row, word) in (first..).zip(streams[index..].iter_mut().step_by(width)) {
                        let nibble = |col: usize| octet[col * words + row / 8] >> (4 * AWQ_NIBBLES[row % 8]) & 15;
                        *word = (0..8).fold(0, |word, col| word | nibble(col) << (4 * col));
                    }
                }
            }
        }
        if self.codes.dtype == Dtype::I8 {
            streams.iter_mut().for_each(|word| *word ^= 0x8080_8080);
        }
        for (stream, row) in streams.chunks(width).zip(out.chunks_mut(row_bytes)) {
            let Some(order) = order else {
                row[..4 * width].copy_from_slice(bytemuck::cast_slice(stream));
                continue;
            };
            let codes = Vec::from_iter(order.iter().map(|&col| read_code(|at| stream[at], bits, col as usize)));
            write_stream(&codes, bits, &mut row[..4 * width]);
        }
    }

    /// Likewise, their scales and biases. `of_run` has the stored group of each of `affine`'s.
    fn write_scalings(&self, contents: &Contents, of_run: &[usize], affine: Affine, first: usize, out: &mut [u8]) {
        let size = affine.scales.size();
        for (row, bytes) in (first..).zip(out.chunks_mut(affine.row_bytes(self.cols))) {
            let [_, scales, biases, _] = affine.split_row_mut(bytes, self.cols);
            for (&group, places) in of_run.iter().zip(scales.chunks_mut(size).zip(biases.chunks_mut(size))) {
                let (scale, zero) = self.scaling(contents, row, group);
                let bias = -f32::from(zero) * if affine.form == Form::ZeroPoint { 1.0 } else { scale };
                for (place, number) in [(places.0, scale), (places.1, bias)] {
                    match affine.scales {
                        DType::F16 => place.copy_from_slice(&f16::from_f32(number).to_le_bytes()),
                        DType::BF16 => place.copy_from_slice(&bf16::from_f32(number).to_le_bytes()),
                        DType::F32 | DType::I8 | DType::U32 => place.copy_from_slice(&number.to_le_bytes()),
                    }
                }
            }
        }
    }

    /// The scale of one group of a row, and the code that stands for zero.
    fn scaling(&self, Contents { scales, zeros, .. }: &Contents, row: usize, group: usize) -> (f32, u8) {
        let Self { rows, bits, groups, .. } = *self;
        let of_group = |index| read_code(|at| zeros[group * (rows * bits).div_ceil(32) + at], bits, index);
        match self.method {
            Method::Awq => (scales[group * rows + row], of_group(row / 8 * 8 + AWQ_NIBBLES[row % 8])),
            Method::Gptq { has_lowered_zeros: true } if bits == 3 => {
                (scales[group * rows + row], (of_group(row) + 1) % 8)
            }
            Method::Gptq { .. } => (scales[group * rows + row], of_group(row)),
            Method::CompressedTensors => {
                let (index, middle) = ((row * groups + group) % scales.len(), 1 << (bits - 1));
                let zero = match self.zeros.as_ref().map(|zeros| zeros.dtype) {
                    None => middle,
                    Some(Dtype::I8) => read_code(|at| zeros[at], 8, index).wrapping_add(middle),
                    Some(_) => read_code(|at| zeros[at * groups + group], bits, row),
                };
                (scales[index], zero)
            }
        }
    }
}

fn expect_words(tensor: &Tensor, shape: &[usize]) -> Result<()> {
    if tensor.dtype != Dtype::I32 {
        return Err(tensor.error(format_args!("is {}, but must be I32", tensor.dtype)));
    }
    tensor.expect_shape(shape)
}

fn read_words(tensor: &Tensor) -> Result<Vec<u32>> {
    let mut words = vec![0; (tensor.len as usize).div_ceil(4)];
    tensor.read(0, &mut bytemuck::cast_slice_mut(&mut words)[..tensor.len as usize]).map(|()| words)
}

/// `None` if the tensor has only the -1 that compressed-tensors starts it with.
fn groups_of_columns(tensor: &Tensor, cols: usize, groups: usize) -> Result<Option<Vec<usize>>> {
    expect_words(tensor, &[cols])?;
    let words = read_words(tensor)?;
    if words.iter().all(|&word| word == u32::MAX) {
        return Ok(None);
    }
    match words.iter().find(|&&group| group as usize >= groups) {
        Some(&group) => Err(tensor.error(format_args!("names the group {}, and there are {groups}", group as i32))),
        None => Ok(Some(words.into_iter().map(|group| group as usize).collect())),
    }
}
