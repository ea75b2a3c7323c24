//! The screen of a dense head: a copy in narrow affine codes, and how far from each row that is.
//!
//! The codes are no wider than one dot product takes, so some processors leave the top bit clear.

use bytemuck::{cast, cast_slice, cast_slice_mut};
use ternion_plan::{Affine, DType, Result};

use super::affine::{Field, RUN_COLUMNS, RUN_STEPS, fields, span_lines};
use super::{Encoding, MatrixShape, Packed};
use crate::disjoint::Disjoint;
use crate::pool::Pool;
use crate::region::{Pages, Region};
use crate::simd::{LANES, Line, Simd, VectorMath, vectorized};

/// A logit's bounds widen with the root of the head's width. Up to here, six bits leave so few panels to be read in full that
/// they save bytes. With five, most would be.
const WIDEST_FOR_SIX_BITS: usize = 3072;
/// More than is lost of a norm when its squares underflow.
const LEAST_NORM: f32 = 1e-15;

/// Two Euclidean norms for each row of a panel. They are NaN or infinite if a weight is.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Norms {
    /// Of the row less its copy, and enough more to cover the rounding in the products with both.
    pub error: [f32; LANES],
    /// Of the copy.
    pub copy: [f32; LANES],
}

pub struct Screen {
    shape: MatrixShape,
    /// The panels, and then their norms.
    region: Region,
}

impl Screen {
    /// That of the codes, unless this head can have none.
    pub fn format(head: MatrixShape) -> Option<Affine> {
        let is_dense = matches!(head.encoding, Encoding::F32 | Encoding::F16 | Encoding::Bf16);
        let bits = if head.cols <= WIDEST_FOR_SIX_BITS { 6 } else { 8 };
        let formats = Affine::GROUPS.into_iter().rev().map(|group| Affine::plain(bits, group, DType::BF16));
        formats.into_iter().find(|format| is_dense && head.experts == 1 && head.cols > 0 && format.fits(head.cols))
    }

    pub fn bytes(head: MatrixShape, format: Affine) -> u64 {
        MatrixShape { encoding: Encoding::Affine(format), ..head }.bytes() + (head.panels() * size_of::<Norms>()) as u64
    }

    pub fn new<S: Simd>(s: S, pool: &mut Pool, head: Packed<'_>, format: Affine) -> Result<Self> {
        let shape = MatrixShape { encoding: Encoding::Affine(format), ..head.shape };
        let mut region = Region::new(Self::bytes(head.shape, format), Pages::Huge)?;
        let (lines, norms) = region.split_at_mut(shape.bytes() as usize);
        pool.placement().spread(lines);
        let lines = Disjoint::new(cast_slice_mut(lines));
        let norms = Disjoint::new(cast_slice_mut(norms));
        let len = shape.panel_lines();
        let encoding = head.shape.encoding;
        pool.run(shape.panels(), |index| {
            // SAFETY: each panel is one task.
            let (copy, norms) = unsafe { (lines.part(index * len, len), norms.part(index, 1)) };
            norms[0] = copy_panel(s, encoding, head.panel(index), format, copy);
        });
        Ok(Self { shape, region })
    }

    pub fn codes(&self) -> Packed<'_> {
        let shape = self.shape;
        let lines = cast_slice(&self.region[..self.shape.bytes() as usize]);
        Packed { shape, has_spare_code: false, is_screen: true, panel_lines: shape.panel_lines(), lines }
    }

    pub fn norms(&self) -> &[Norms] {
        cast_slice(&self.region[self.shape.bytes() as usize..])
    }
}

fn copy_panel<S: Simd>(s: S, encoding: Encoding, panel: &[Line], format: Affine, copy: &mut [Line]) -> Norms {
    /// Adding 1.5 * 2^23 leaves a rounded integer in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    let largest_code = ((1 << S::CODE_BITS.min(format.bits)) - 1) as f32;
    let cols = copy.len() / span_lines(format) * format.group;
    vectorized!(s, {
        // Sums of the squares of the errors, of the copy's weights, and of the terms that make those.
        let [mut errors, mut copies, mut terms] = [s.zero(); 3];
        let mut weights = [s.zero(); 4 * RUN_COLUMNS];
        for (group, lines) in copy.chunks_mut(span_lines(format)).enumerate() {
            let mut least = s.splat(f32::MAX);
            let mut most = s.splat(f32::MIN);
            for (at, weight) in weights[..format.group].iter_mut().enumerate() {
                *weight = column(s, encoding, panel, group * format.group + at);
                (least, most) = (s.min(*weight, least), s.max(*weight, most));
            }
            // Both grow by a step of bf16 before they are cut to it. The errors are of what is stored.
            let bias = s.and(cast(least * s.splat(1.0 + 1.0 / 128.0)), 0xffff_0000);
            let scale = s.and(cast((most - cast(bias)) * s.splat((1.0 + 1.0 / 128.0) / largest_code)), 0xffff_0000);
            lines[0] = cast(s.or(s.shift_right(scale, 16), bias));
            let [scale, bias]: [S::Floats; 2] = cast([scale, bias]);
            let per_unit = s.splat(1.0) / scale;
            for (step, four) in weights[..format.group].as_chunks::<4>().0.iter().enumerate() {
                let mut codes = cast(Line::ZERO);
                for (byte, &weight) in four.iter().enumerate() {
                    // A NaN, as from a scale of zero, becomes the code zero.
                    let code = s.min(s.max((weight - bias) * per_unit, s.zero()), s.splat(largest_code));
                    let code = s.and(cast(code + s.splat(ROUNDER)), 0xff);
                    codes = s.or(codes, s.shift_left(code, 8 * byte as u32));
                    let copied = s.mul_add(s.to_floats(code), scale, bias);
                    errors = s.mul_add(weight - copied, weight - copied, errors);
                    copies = s.mul_add(copied, copied, copies);
                }
                let run = &mut lines[1 + step / RUN_STEPS * format.bits..];
                for Field { line, shift, mask, place } in fields(format.bits, step % RUN_STEPS) {
                    let field = s.shift_left(s.and(s.shift_right(codes, place), mask), shift);
                    run[line] = cast(s.or(cast(run[line]), field));
                }
            }
            let largest = s.mul_add(s.abs(scale), s.splat(largest_code), s.abs(bias));
            terms = s.mul_add(largest, largest * s.splat(format.group as f32), terms);
        }
        let [errors, copies, terms]: [[f32; LANES]; 3] = cast([errors, copies, terms]);
        // A sum of `n` rounded terms is off by less than `n` of these, as a share of their magnitudes. The full product
        // and these norms have a term for each column. The screen's has a few for each run.
        let [per_column, per_run] = [cols, 2 * cols / RUN_COLUMNS].map(|terms| (terms + 8) as f32 * f32::EPSILON);
        let norm = |squares: f32| squares.sqrt() * (1.0 + per_column) + LEAST_NORM;
        let [errors, copy, terms] = [errors, copies, terms].map(|squares| squares.map(norm));
        let error = |row: usize| errors[row] + per_column * (copy[row] + errors[row]) + per_run * terms[row];
        Norms { error: std::array::from_fn(error), copy }
    })
}

/// One column of a dense panel.
#[inline(always)]
fn column<S: Simd>(s: S, encoding: Encoding, panel: &[Line], col: usize) -> S::Floats {
    match encoding {
        Encoding::F16 => s.widen_f16(&cast_slice(panel)[col]),
        Encoding::Bf16 => cast(s.and(s.shift_left(cast(panel[col / 2]), (1 - col as u32 % 2) * 16), 0xffff_0000)),
        Encoding::F32 | Encoding::Ternary | Encoding::Affine(_) | Encoding::Fp8(_) => cast(panel[col]),
    }
}
