//! How each kind of weight is decoded and multiplied.
//!
//! A *step* multiplies one 32-bit word of a token's input, which is a float, two of bf16 or four int8 codes, with the matching
//! columns of a panel's 16 rows.

use bytemuck::{cast, cast_ref};
use half::f16;

use crate::simd::{LANES, Line, Simd};
use crate::weights::{CODE_MASK, Packed, fp8, ternary_shift};

/// The arithmetic of a step. Vectors of either type travel as words.
pub trait Math {
    /// Whether the input is int8 codes.
    const INTEGER: bool;

    /// Starts a run of steps that will be added to `sums`.
    fn begin<S: Simd>(s: S, sums: &Line) -> S::Words;
    fn step<S: Simd>(s: S, run: S::Words, weights: S::Words, x: u32) -> S::Words;
    fn end<S: Simd>(s: S, run: S::Words, sums: &mut Line);
}

pub struct Float;

impl Math for Float {
    const INTEGER: bool = false;

    #[inline(always)]
    fn begin<S: Simd>(_: S, sums: &Line) -> S::Words {
        cast(*sums)
    }

    #[inline(always)]
    fn step<S: Simd>(s: S, run: S::Words, weights: S::Words, x: u32) -> S::Words {
        cast(s.mul_add(cast(weights), s.splat(f32::from_bits(x)), cast(run)))
    }

    #[inline(always)]
    fn end<S: Simd>(_: S, run: S::Words, sums: &mut Line) {
        *sums = cast(run);
    }
}

/// Two columns in a step, for an input that has been rounded to bf16.
pub struct Pairs;

impl Math for Pairs {
    const INTEGER: bool = false;

    #[inline(always)]
    fn begin<S: Simd>(s: S, sums: &Line) -> S::Words {
        Float::begin(s, sums)
    }

    #[inline(always)]
    fn step<S: Simd>(s: S, run: S::Words, weights: S::Words, x: u32) -> S::Words {
        s.dot_pairs(run, weights, x)
    }

    #[inline(always)]
    fn end<S: Simd>(s: S, run: S::Words, sums: &mut Line) {
        Float::end(s, run, sums);
    }
}

/// Exact sums over the unsigned codes, each of which is its weight plus one.
pub struct Integer;

impl Math for Integer {
    const INTEGER: bool = true;

    #[inline(always)]
    fn begin<S: Simd>(s: S, sums: &Line) -> S::Words {
        s.begin_dots(sums)
    }

    #[inline(always)]
    fn step<S: Simd>(s: S, run: S::Words, weights: S::Words, x: u32) -> S::Words {
        s.dot(run, weights, x)
    }

    #[inline(always)]
    fn end<S: Simd>(s: S, run: S::Words, sums: &mut Line) {
        s.end_dots(run, sums);
    }
}

/// A way to read lines of weights.
pub trait Format {
    type Math: Math;
    /// The steps that one line serves.
    const STEPS: usize;

    /// Whether a panel ends in lines of scales, which multiply what [`Self::decode`] gives.
    const SCALED: bool = false;

    fn decode<S: Simd>(s: S, line: &Line, step: usize) -> S::Words;

    /// A panel's lines of weights from `line` on, and what scales them for the rest of its slab.
    #[inline(always)]
    fn lines_from<'a>(matrix: &Packed<'a>, panel: usize, line: usize) -> Lines<'a> {
        let all = matrix.panel(panel);
        if !Self::SCALED {
            return Lines::unscaled(&all[line..]);
        }
        let (weights, scales) = all.split_at(matrix.shape.cols.div_ceil(Self::STEPS));
        Lines { weights: &weights[line..], scales: fp8::scales_at(scales, line * Self::STEPS) }
    }

    /// How many lines of weights a panel has.
    #[inline(always)]
    fn lines(matrix: &Packed<'_>) -> usize {
        if Self::SCALED { matrix.shape.cols.div_ceil(Self::STEPS) } else { matrix.panel(0).len() }
    }
}

/// Some lines of one panel.
#[derive(Clone, Copy)]
pub struct Lines<'a> {
    pub weights: &'a [Line],
    scales: &'a Line,
}

impl<'a> Lines<'a> {
    #[inline(always)]
    pub fn unscaled(weights: &'a [Line]) -> Self {
        Self { weights, scales: &Line::ZERO }
    }

    /// The weights of one step, ready to multiply.
    #[inline(always)]
    pub fn step<S: Simd, F: Format>(&self, s: S, line: usize, step: usize) -> S::Words {
        let decoded = F::decode(s, &self.weights[line], step);
        if F::SCALED { cast(cast::<_, S::Floats>(decoded) * cast(*self.scales)) } else { decoded }
    }
}

/// Lines that hold one step each, ready to multiply.
pub struct Decoded<M>(M);

impl<M: Math> Format for Decoded<M> {
    type Math = M;
    const STEPS: usize = 1;

    #[inline(always)]
    fn decode<S: Simd>(_: S, line: &Line, _: usize) -> S::Words {
        cast(*line)
    }
}

pub type F32 = Decoded<Float>;
pub type Bf16ByBf16 = Decoded<Pairs>;

pub struct F16;

impl Format for F16 {
    type Math = Float;
    const STEPS: usize = 2;

    #[inline(always)]
    fn decode<S: Simd>(s: S, line: &Line, step: usize) -> S::Words {
        cast(s.widen_f16(&cast_ref::<_, [[f16; LANES]; 2]>(line)[step]))
    }
}

pub struct Bf16;

impl Format for Bf16 {
    type Math = Float;
    const STEPS: usize = 2;

    #[inline(always)]
    fn decode<S: Simd>(s: S, line: &Line, step: usize) -> S::Words {
        if step == 0 { s.shift_left(cast(*line), 16) } else { s.and(cast(*line), 0xffff_0000) }
    }
}

pub struct E4m3;

impl Format for E4m3 {
    type Math = Float;
    const STEPS: usize = fp8::LINE_COLS;
    const SCALED: bool = true;

    #[inline(always)]
    fn decode<S: Simd>(s: S, line: &Line, step: usize) -> S::Words {
        const SIGNS: u32 = fp8::SIGN as u32 * 0x0001_0001;
        const MAGNITUDES: u32 = fp8::MAGNITUDE as u32 * 0x0001_0001;
        let pairs = cast(*line);
        let halves = if step.is_multiple_of(2) {
            s.and(pairs, SIGNS | MAGNITUDES)
        } else {
            let [sign, rest] = fp8::SECOND_SHIFTS;
            s.or(s.and(s.shift_left(pairs, sign), SIGNS), s.and(s.shift_left(pairs, rest), MAGNITUDES))
        };
        cast(s.widen_f16(&cast::<_, [[f16; LANES]; 2]>(halves)[step / 2]))
    }
}

pub struct TernaryByFloat;

impl Format for TernaryByFloat {
    type Math = Float;
    const STEPS: usize = 16;

    #[inline(always)]
    fn decode<S: Simd>(s: S, line: &Line, step: usize) -> S::Words {
        cast(s.look_up([-1.0, 0.0, 1.0, 2.0], s.shift_right(cast(*line), ternary_shift(step))))
    }
}

pub struct TernaryByInt8;

impl Format for TernaryByInt8 {
    type Math = Integer;
    const STEPS: usize = 4;

    #[inline(always)]
    fn decode<S: Simd>(s: S, line: &Line, step: usize) -> S::Words {
        s.and(s.shift_right(cast(*line), ternary_shift(4 * step)), CODE_MASK)
    }
}
