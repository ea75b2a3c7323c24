//! A product's prologue: widens, normalizes and quantizes each token, and lays the tokens out for the tiles.

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut, try_cast_slice};
use ternion_plan::{Error, Result, Value};

use super::paired;
use super::picks::Picks;
use crate::disjoint::Disjoint;
use crate::frame::Frame;
use crate::kernels::row::{Normalizer, Numbers, quantize, row};
use crate::pool::{Pool, row_tasks};
use crate::simd::{Simd, vectorized};
use crate::workspace::Workspace;

/// The steps in a slab: the longest run that [`Simd::dot`] allows for codes up to 2.
pub const SLAB_STEPS: usize = 64;

/// One token's words for a slab of consecutive columns.
pub type Slab = [u32; SLAB_STEPS];

/// How many tokens apart to lay the slabs of so many. At a large power of two, the same tokens of every slab would share
/// a few sets of the second-level cache.
pub fn slab_stride(tokens: usize) -> usize {
    if tokens < 96 { tokens } else { (tokens + 32).next_multiple_of(128) - 32 }
}

/// A product's input as the plan holds it.
#[derive(Clone, Copy)]
pub struct InputRows<'a> {
    pub numbers: Numbers<'a>,
    pub rows: usize,
    pub width: usize,
    pub norm: Option<Normalizer<'a>>,
    pub quantize: bool,
    /// Whether bf16 weights may take it as bf16.
    pub may_round: bool,
    /// If set, these are the tokens, and they share the rows evenly in the order that they were chosen.
    pub picks: Option<Picks<'a>>,
}

/// What a product takes its input as.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Coding {
    Float,
    Bf16,
    Int8,
    /// Int8 for [`paired`].
    Capped,
}

impl Coding {
    /// Of one number.
    pub fn bytes(self) -> usize {
        match self {
            Self::Float => 4,
            Self::Bf16 => 2,
            Self::Int8 | Self::Capped => 1,
        }
    }
}

/// What turns a token's raw sums into products.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Scaling {
    /// The bits that its sums start from. For int8 this is minus the sum of its codes, which cancels the one that is
    /// added to every weight.
    pub start: u32,
    /// What one unit of its input stands for.
    pub step: f32,
}

impl Scaling {
    /// For sums that are products already.
    pub const NONE: Self = Self { start: 0, step: 1.0 };
}

/// The prepared input, padded with zeros to whole slabs.
pub struct Input<'a> {
    /// Indexed by slab and then by token, so that a tile's tokens are adjacent.
    slabs: &'a [Slab],
    stride: usize,
    pub scalings: &'a [Scaling],
    /// For [`Coding::Capped`], what [`paired::cap`] leaves for each token.
    capped: &'a [u32],
    capped_len: usize,
}

impl<'a> Input<'a> {
    pub fn prepare<S: Simd>(
        s: S,
        pool: &mut Pool,
        workspace: &'a mut Workspace,
        source: InputRows<'_>,
        coding: Coding,
    ) -> Result<Self> {
        let tokens = source.tokens();
        let width = source.width;
        let words = width.div_ceil(size_of::<u32>() / coding.bytes()).next_multiple_of(SLAB_STEPS);
        let capped_len = if coding == Coding::Capped { 1 + width } else { 0 };
        let stride = slab_stride(tokens);
        let [slabs, scalings, capped] = workspace.slices([stride * words, tokens * 2, tokens * capped_len])?;
        let (slabs, scalings): (&mut [Slab], &mut [Scaling]) = (cast_slice_mut(slabs), cast_slice_mut(scalings));
        let capped: &mut [u32] = cast_slice_mut(capped);
        let slabs_out = Disjoint::new(slabs);
        let scalings_out = Disjoint::new(scalings);
        let capped_out = Disjoint::new(capped);
        let (tasks, tokens_of) = row_tasks(tokens, width);
        pool.run_with_scratch(tasks, [width.max(words), words], |task, [floats, codes]| {
            for token in tokens_of(task) {
                // SAFETY: each token belongs to one task.
                let capped = unsafe { capped_out.part(token * capped_len, capped_len) };
                let codes: &mut [i8] = cast_slice_mut(codes);
                let ready = source.as_slabs(token).filter(|_| coding == Coding::Float);
                let step =
                    if ready.is_some() { 1.0 } else { source.convert(s, source.row_of(token), coding, floats, codes) };
                let (start, converted): (_, &[Slab]) = match coding {
                    Coding::Float => (0, ready.unwrap_or(cast_slice(floats))),
                    Coding::Bf16 => (0, cast_slice(codes)),
                    Coding::Int8 => (negated_sum(s, codes), cast_slice(codes)),
                    Coding::Capped => (paired::cap(s, codes, capped), cast_slice(codes)),
                };
                // SAFETY: as above.
                unsafe {
                    scalings_out.part(token, 1)[0] = Scaling { start, step };
                    for (index, slab) in converted.iter().enumerate() {
                        slabs_out.part(index * stride + token, 1)[0] = *slab;
                    }
                }
            }
        })?;
        Ok(Self { slabs, stride, scalings, capped, capped_len })
    }

    /// The columns of a token whose codes were capped.
    #[inline(always)]
    pub fn capped(&self, token: usize) -> &'a [u32] {
        let capped = row(self.capped, self.capped_len, token);
        &capped[1..][..capped[0] as usize]
    }

    pub fn tokens(&self) -> usize {
        self.scalings.len()
    }

    /// Every token's part of one slab.
    #[inline(always)]
    pub fn slab(&self, index: usize) -> &'a [Slab] {
        &self.slabs[index * self.stride..][..self.tokens()]
    }
}

impl<'a> InputRows<'a> {
    /// A token in each row of `x`.
    pub fn read(frame: &Frame<'a>, x: Value) -> Result<Self> {
        let numbers = Numbers::read(frame, x)?;
        Ok(Self {
            numbers,
            rows: frame.rows(x),
            width: x.width,
            norm: None,
            quantize: false,
            may_round: false,
            picks: None,
        })
    }

    /// Rows of `width` numbers, each for one of `picks` or for all of one token's.
    pub fn picked(numbers: Numbers<'a>, width: usize, picks: Picks<'a>) -> Result<Self> {
        let rows = numbers.len().checked_div(width).filter(|&rows| picks.len().is_multiple_of(rows));
        let rows = rows.ok_or_else(|| Error::Invalid("the inputs do not fit the chosen experts".into()))?;
        Ok(Self { numbers, rows, width, norm: None, quantize: false, may_round: false, picks: Some(picks) })
    }

    pub fn tokens(&self) -> usize {
        self.picks.map_or(self.rows, |picks| picks.len())
    }

    #[inline(always)]
    pub fn row_of(&self, token: usize) -> usize {
        self.picks.map_or(token, |picks| picks.place(token) / (picks.len() / self.rows))
    }

    pub fn is_int8(&self) -> bool {
        self.quantize || matches!(self.numbers, Numbers::I8(_))
    }

    /// Widens and normalizes row `index`.
    pub fn normalized<S: Simd>(&self, s: S, index: usize, floats: &mut [f32]) {
        self.numbers.widen(s, index, floats);
        if let Some(norm) = self.norm {
            norm.apply(s, floats);
        }
    }

    /// A token's row, if it is whole slabs of floats as it stands.
    fn as_slabs(&self, token: usize) -> Option<&'a [Slab]> {
        let (Numbers::F32(all), None, false) = (self.numbers, self.norm, self.quantize) else { return None };
        try_cast_slice(row(all, self.width, self.row_of(token))).ok()
    }

    /// Leaves row `index` in `floats` or in `codes`, and returns what one unit of it stands for.
    fn convert<S: Simd>(&self, s: S, index: usize, coding: Coding, floats: &mut [f32], codes: &mut [i8]) -> f32 {
        if coding == Coding::Bf16 {
            self.normalized(s, index, &mut floats[..self.width]);
            round_to_bf16(s, &floats[..self.width], cast_slice_mut(codes));
            return 1.0;
        }
        let ((floats, float_padding), (codes, code_padding)) =
            (floats.split_at_mut(self.width), codes.split_at_mut(self.width));
        self.normalized(s, index, floats);
        let step = if self.quantize { quantize(s, floats, codes) } else { 1.0 };
        if coding == Coding::Float {
            if self.quantize {
                Numbers::I8(codes).widen(s, 0, floats);
            }
            float_padding.fill(0.0);
            return step;
        }
        if let (Numbers::I8(given), false) = (self.numbers, self.quantize) {
            codes.copy_from_slice(row(given, self.width, index));
        }
        code_padding.fill(0);
        step
    }
}

/// To nearest, with ties to even. Zeros fill the rest of `out`.
fn round_to_bf16<S: Simd>(s: S, floats: &[f32], out: &mut [u16]) {
    vectorized!(s, {
        for (out, x) in out.iter_mut().zip(floats) {
            let bits = if x.is_nan() { f32::NAN } else { *x }.to_bits();
            *out = ((bits + 0x7fff + (bits >> 16 & 1)) >> 16) as u16;
        }
        out[floats.len()..].fill(0);
    })
}

fn negated_sum<S: Simd>(s: S, codes: &[i8]) -> u32 {
    vectorized!(s, codes.iter().fold(0u32, |sum, &code| sum.wrapping_sub(code as u32)))
}
