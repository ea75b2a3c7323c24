//! A product's epilogue: scales, bias, and a gate or a residual.

use bytemuck::cast;
use ternion_plan::{Activation, Error, Linear, Result, Segment, Value};

use super::format::Math;
use super::input::Scaling;
use crate::disjoint::Disjoint;
use crate::kernels::Context;
use crate::kernels::row::activate;
use crate::simd::{LANES, Line, Simd, VectorMath};
use crate::weights::{Packed, Shape};

/// The most matrices behind one output.
pub const MAX_FACTORS: usize = 2;

/// What happens to the products before they are stored.
#[derive(Clone, Copy)]
pub enum Merge<'a> {
    Nothing,
    Gate(Activation),
    Residual(&'a [f32]),
}

/// A [`Segment`] with its data at hand.
#[derive(Clone, Copy)]
pub struct Factor<'a> {
    pub matrix: Packed<'a>,
    multiplier: f32,
    bias: Option<&'a [f32]>,
}

impl Factor<'_> {
    #[inline(always)]
    fn product<S: Simd, M: Math>(&self, s: S, sums: &Line, scaling: Scaling, row: usize) -> S::Floats {
        let sums = if M::INTEGER { s.to_floats(cast(*sums)) } else { cast(*sums) };
        let scaled = sums * s.splat(self.multiplier) * s.splat(scaling.step);
        if let Some(bias) = self.bias { scaled + s.load(&bias[row..]) } else { scaled }
    }
}

/// One value that a product writes, and the matrices that it comes from: two for a gate, and otherwise one.
pub struct Output<'a> {
    factors: [Factor<'a>; MAX_FACTORS],
    merge: Merge<'a>,
    out: Disjoint<'a, f32>,
}

impl<'a> Output<'a> {
    #[inline(always)]
    pub fn factors(&self) -> &[Factor<'a>] {
        match self.merge {
            Merge::Gate(_) => &self.factors,
            Merge::Nothing | Merge::Residual(_) => &self.factors[..1],
        }
    }

    #[inline(always)]
    pub fn shape(&self) -> Shape {
        self.factors[0].matrix.shape
    }

    /// Stores a token's outputs for one panel, given its sums with each factor.
    ///
    /// # Safety
    /// No other thread may be finishing the same token and panel.
    #[inline(always)]
    pub unsafe fn finish<S: Simd, M: Math>(
        &self,
        s: S,
        (token, scaling): (usize, Scaling),
        panel: usize,
        sums: [&Line; MAX_FACTORS],
    ) {
        let (row, width) = (panel * LANES, self.shape().rows);
        if row >= width {
            return;
        }
        let (start, first) = (token * width + row, self.factors[0].product::<S, M>(s, sums[0], scaling, row));
        let result = match self.merge {
            Merge::Nothing => first,
            Merge::Gate(activation) => {
                activate(s, activation, first) * self.factors[1].product::<S, M>(s, sums[1], scaling, row)
            }
            Merge::Residual(residual) => s.load(&residual[start..]) + first,
        };
        // SAFETY: the part is this token's and this panel's alone.
        s.store(result, unsafe { self.out.part(start, LANES.min(width - row)) });
    }
}

/// Everything that one op writes. Its matrices share an encoding and a column count.
pub struct Outputs<'a>([Option<Output<'a>>; Linear::MAX_SEGMENTS]);

impl<'a> Outputs<'a> {
    pub fn new<S>(cx: &Context<'a, S>, segments: &[Segment], outs: &[Value], merge: Merge<'a>) -> Result<Self> {
        let misfit = || Error::Invalid("a product's matrices do not fit one another or its outputs".into());
        let factor_count = match merge {
            Merge::Gate(_) => MAX_FACTORS,
            Merge::Nothing | Merge::Residual(_) => 1,
        };
        if !(1..=Linear::MAX_SEGMENTS).contains(&outs.len()) || segments.len() != outs.len() * factor_count {
            return Err(misfit());
        }
        let shared = cx.weights.get(segments[0].weight)?.shape;
        let mut outputs = Self([const { None }; _]);
        for ((slot, segments), &out) in outputs.0.iter_mut().zip(segments.chunks(factor_count)).zip(outs) {
            let factor = |&Segment { weight, bias }| {
                let (matrix, bias) = (cx.weights.get(weight)?, bias.map(|bias| cx.frame.read(bias)).transpose()?);
                let fits = matrix.shape == Shape { rows: out.width, ..shared };
                fits.then_some(Factor { matrix, multiplier: weight.multiplier(), bias }).ok_or_else(misfit)
            };
            let factors = [factor(&segments[0])?, factor(&segments[factor_count - 1])?];
            *slot = Some(Output { factors, merge, out: Disjoint::new(cx.frame.write(out)?) });
        }
        Ok(outputs)
    }

    fn iter(&self) -> impl Iterator<Item = &Output<'a>> {
        self.0.iter().flatten()
    }

    /// The shape of the first matrix.
    pub fn shape(&self) -> Shape {
        self.iter().next().expect("there is an output").shape()
    }

    pub fn has_spare_code(&self) -> bool {
        self.iter().flat_map(Output::factors).any(|factor| factor.matrix.has_spare_code)
    }

    /// How many groups of up to `panels` panels the outputs make.
    pub fn groups(&self, panels: usize) -> usize {
        self.iter().map(|output| output.shape().panels().div_ceil(panels)).sum()
    }

    /// The output that one of those groups belongs to, and the group's index within it.
    pub fn group(&self, panels: usize, mut index: usize) -> (&Output<'a>, usize) {
        for output in self.iter() {
            match index.checked_sub(output.shape().panels().div_ceil(panels)) {
                Some(rest) => index = rest,
                None => return (output, index),
            }
        }
        unreachable!("the group is one of those counted")
    }
}
