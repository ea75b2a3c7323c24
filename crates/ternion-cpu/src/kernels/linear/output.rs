//! A product's epilogue: scales, bias, and a gate or a residual.

use std::ops::Range;

use bytemuck::cast;
use ternion_plan::{Activation, Error, Linear, Result, Segment, Value};

use super::format::Math;
use super::input::Scaling;
use super::picks::Picks;
use super::streams::Extent;
use crate::disjoint::Disjoint;
use crate::kernels::Context;
use crate::kernels::activation::{activate, activate_all, gated, gated_side};
use crate::kernels::row::row;
use crate::simd::{LANES, Line, Simd, VectorMath, prefetch};
use crate::weights::{MatrixShape, Packed};

/// The most matrices behind one output.
pub const MAX_FACTORS: usize = 2;

/// What happens to the products before they are stored.
#[derive(Clone, Copy)]
pub enum Merge<'a> {
    Nothing,
    Gate(Activation),
    Activate(Activation),
    Residual(&'a [f32]),
}

impl Merge<'_> {
    /// The matrices behind each output.
    fn factors(self) -> usize {
        match self {
            Self::Gate(_) => MAX_FACTORS,
            Self::Nothing | Self::Activate(_) | Self::Residual(_) => 1,
        }
    }
}

/// A [`Segment`] with its data at hand.
#[derive(Clone, Copy)]
pub struct Factor<'a> {
    pub matrix: Packed<'a>,
    pub multiplier: f32,
    pub bias: Option<&'a [f32]>,
}

impl<'a> Factor<'a> {
    pub fn read<S>(cx: &Context<'a, S>, Segment { weight, bias }: Segment) -> Result<Self> {
        let matrix = cx.weights.get(weight)?;
        let bias = bias.map(|bias| cx.frame.read(bias)).transpose()?;
        Ok(Self { matrix, multiplier: weight.multiplier(), bias })
    }

    fn of_expert(self, expert: usize) -> Self {
        let bias = self.bias.map(|all| row(all, self.matrix.shape.rows, expert));
        Self { matrix: self.matrix.expert(expert), bias, ..self }
    }

    #[inline(always)]
    fn product<S: Simd, M: Math>(&self, s: S, sums: &Line, scaling: Scaling, row: usize) -> S::Floats {
        let sums = if M::INTEGER { s.to_floats(cast(*sums)) } else { cast(*sums) };
        let scaled = sums * s.splat(self.multiplier) * s.splat(scaling.step);
        if let Some(bias) = self.bias { scaled + s.load(&bias[row..]) } else { scaled }
    }
}

/// One value that a product writes, and the matrices that it comes from: two for a gate, and otherwise one.
#[derive(Clone)]
pub struct Output<'a> {
    factors: [Factor<'a>; MAX_FACTORS],
    merge: Merge<'a>,
    /// All of the input's, or one expert's.
    pub tokens: Range<usize>,
    /// If set, these are the tokens, and each has the row of `out` at which it was chosen.
    picks: Option<Picks<'a>>,
    out: Disjoint<'a, f32>,
}

impl<'a> Output<'a> {
    /// One of the blocks that [`Outputs::token_blocks`] counts. An expert with few tokens leaves some empty.
    pub fn token_block(&self, index: usize, len: usize) -> Range<usize> {
        let start_of = |index| self.tokens.end.min(self.tokens.start + index * len);
        start_of(index)..start_of(index + 1)
    }

    #[inline(always)]
    pub fn factors(&self) -> &[Factor<'a>] {
        &self.factors[..self.merge.factors()]
    }

    #[inline(always)]
    pub fn shape(&self) -> MatrixShape {
        self.factors[0].matrix.shape
    }

    /// Where a token's row of `out` starts.
    #[inline(always)]
    fn start_of(&self, token: usize) -> usize {
        self.picks.map_or(token, |picks| picks.place(token)) * self.shape().rows
    }

    /// Asks for the memory that [`Self::finish`] will touch.
    #[inline(always)]
    pub fn prefetch<const P: usize>(&self, token: usize, panels: [usize; P]) {
        for start in panels.map(|panel| self.start_of(token) + panel * LANES) {
            prefetch(self.out.as_ptr().wrapping_add(start));
            if let Merge::Residual(residual) = self.merge {
                prefetch(residual.as_ptr().wrapping_add(start));
            }
        }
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
        let row = panel * LANES;
        let width = self.shape().rows;
        if row >= width {
            return;
        }
        let (start, first) = (self.start_of(token) + row, self.factors[0].product::<S, M>(s, sums[0], scaling, row));
        let result = match self.merge {
            Merge::Nothing => first,
            Merge::Gate(activation) => {
                gated(s, activation, first, self.factors[1].product::<S, M>(s, sums[1], scaling, row))
            }
            Merge::Activate(activation) => activate(s, activation, first),
            Merge::Residual(residual) => s.load(&residual[start..]) + first,
        };
        // SAFETY: the part is this token's and this panel's alone.
        s.store(result, unsafe { self.out.part(start, LANES.min(width - row)) });
    }

    /// The same for `N` panels from `first` on.
    ///
    /// # Safety
    /// As for [`Self::finish`].
    #[inline(always)]
    pub unsafe fn finish_panels<S: Simd, M: Math, const N: usize>(
        &self,
        s: S,
        (token, scaling): (usize, Scaling),
        first: usize,
        sums: [[&Line; MAX_FACTORS]; N],
    ) {
        if (first + N) * LANES > self.shape().rows {
            for (panel, sums) in (first..).zip(sums) {
                // SAFETY: the caller vouches for each of them.
                unsafe { self.finish::<S, M>(s, (token, scaling), panel, sums) };
            }
            return;
        }
        let (start, mut results) = (self.start_of(token) + first * LANES, [s.zero(); N]);
        for p in 0..N {
            results[p] = self.factors[0].product::<S, M>(s, sums[p][0], scaling, (first + p) * LANES);
        }
        if let Merge::Gate(activation) | Merge::Activate(activation) = self.merge {
            results = activate_all(s, activation, results);
        }
        // SAFETY: the part is this token's and these panels' alone.
        let out = unsafe { self.out.part(start, N * LANES) };
        for p in 0..N {
            let result = match self.merge {
                Merge::Nothing | Merge::Activate(_) => results[p],
                Merge::Gate(activation) => {
                    let up = self.factors[1].product::<S, M>(s, sums[p][1], scaling, (first + p) * LANES);
                    results[p] * gated_side(s, activation, up)
                }
                Merge::Residual(residual) => s.load(&residual[start + p * LANES..]) + results[p],
            };
            s.store(result, &mut out[p * LANES..]);
        }
    }
}

/// Everything that one op writes. Its matrices share an encoding and a column count.
pub struct Outputs<'a>([Option<Output<'a>>; Linear::MAX_SEGMENTS]);

impl<'a> Outputs<'a> {
    pub fn new<S>(cx: &Context<'a, S>, segments: &[Segment], outs: &[Value], merge: Merge<'a>) -> Result<Self> {
        let factor_count = merge.factors();
        if !(1..=Linear::MAX_SEGMENTS).contains(&outs.len()) || segments.len() != outs.len() * factor_count {
            return Err(misfit());
        }
        let shared = cx.weights.get(segments[0].weight)?.shape;
        let mut outputs = Self([const { None }; _]);
        for ((slot, segments), &out) in outputs.0.iter_mut().zip(segments.chunks(factor_count)).zip(outs) {
            let factor = |&segment| {
                let fits = |factor: &Factor| factor.matrix.shape == MatrixShape { rows: out.width, ..shared };
                Some(Factor::read(cx, segment)?).filter(fits).ok_or_else(misfit)
            };
            let factors = [factor(&segments[0])?, factor(&segments[factor_count - 1])?];
            let tokens = 0..cx.frame.rows(out);
            let out = Disjoint::new(cx.frame.write(out)?);
            *slot = Some(Output { factors, merge, tokens, picks: None, out });
        }
        Ok(outputs)
    }

    /// One output, with a row for each of `picks`. There is a stack in `stacks` for each factor of `merge`.
    pub fn of_experts(stacks: &[Factor<'a>], merge: Merge<'a>, picks: Picks<'a>, out: &'a mut [f32]) -> Result<Self> {
        let factors = [stacks[0], stacks[merge.factors() - 1]];

        let [shape, other] = factors.map(|factor| factor.matrix.shape);
        let biases_fit = factors.iter().flat_map(|factor| factor.bias).all(|it| it.len() == shape.experts * shape.rows);
        if shape != other || !biases_fit || !picks.suit(shape.experts) || out.len() != picks.len() * shape.rows {
            return Err(misfit());
        }
        Ok(Self::only(Output { factors, merge, tokens: 0..picks.len(), picks: Some(picks), out: Disjoint::new(out) }))
    }

    /// One product, as it is.
    pub fn single(factor: Factor<'a>, tokens: usize, out: &'a mut [f32]) -> Result<Self> {
        if out.len() != tokens * factor.matrix.shape.rows {
            return Err(misfit());
        }
        let (factors, out) = ([factor; _], Disjoint::new(out));
        Ok(Self::only(Output { factors, merge: Merge::Nothing, tokens: 0..tokens, picks: None, out }))
    }

    fn only(output: Output<'a>) -> Self {
        let mut outputs = Self([const { None }; _]);
        outputs.0[0] = Some(output);
        outputs
    }

    fn iter(&self) -> impl Iterator<Item = &Output<'a>> + Clone {
        self.0.iter().flatten()
    }

    fn first(&self) -> &Output<'a> {
        self.iter().next().expect("there is an output")
    }

    /// The shape of the first matrix.
    pub fn shape(&self) -> MatrixShape {
        self.first().shape()
    }

    /// The tokens of each chosen expert, or else those of the whole input.
    pub fn token_counts(&self) -> impl Iterator<Item = usize> {
        let Output { tokens, picks, .. } = self.first();
        (0..self.crowds()).map(|index| picks.map_or(tokens.len(), |picks| picks.crowd(index).1.len()))
    }

    pub fn has_single_tokens(&self) -> bool {
        self.token_counts().all(|count| count == 1)
    }

    pub fn is_gated(&self) -> bool {
        self.first().factors().len() > 1
    }

    fn crowds(&self) -> usize {
        self.first().picks.map_or(1, |picks| picks.crowds())
    }

    /// Cuts the largest of those counts into even blocks, of whole tiles and up to `most` tokens. Returns their number
    /// and their length.
    pub fn token_blocks(&self, most: usize, tile: usize) -> (usize, usize) {
        let tokens = self.token_counts().max().unwrap_or(1);
        let len = tokens.div_ceil(tokens.div_ceil(most)).next_multiple_of(tile);
        (tokens.div_ceil(len), len)
    }

    pub fn has_spare_code(&self) -> bool {
        self.iter().flat_map(Output::factors).any(|factor| factor.matrix.has_spare_code)
    }

    /// That of each output, or else of each chosen expert.
    pub fn extents(&self) -> impl Iterator<Item = Extent> + Clone {
        self.iter().flat_map(|output| {
            let (shape, picks) = (output.shape(), output.picks);
            let expert = move |crowd| picks.map(|picks| [picks.crowd(crowd).0, shape.experts]);
            (0..picks.map_or(1, |picks| picks.crowds()))
                .map(move |crowd| Extent { panels: shape.panels(), expert: expert(crowd) })
        })
    }

    /// The output with one of those extents, narrowed to its expert.
    pub fn nth(&self, index: usize) -> Output<'a> {
        let first = self.first();
        let Some(picks) = first.picks else { return self.iter().nth(index).expect("it has an extent").clone() };
        let (expert, tokens) = picks.crowd(index);
        Output { factors: first.factors.map(|factor| factor.of_expert(expert)), tokens, ..*first }
    }

    /// How many groups of up to `panels` panels the outputs make, over all chosen experts.
    pub fn groups(&self, panels: usize) -> usize {
        self.crowds() * self.iter().map(|output| output.shape().panels().div_ceil(panels)).sum::<usize>()
    }

    /// The output that one of those groups belongs to, narrowed to its expert, and the group's index within it.
    pub fn group(&self, panels: usize, mut index: usize) -> (Output<'a>, usize) {
        for output in self.iter() {
            let groups = output.shape().panels().div_ceil(panels);
            if output.picks.is_some() {
                return (self.nth(index / groups), index % groups);
            }
            match index.checked_sub(groups) {
                Some(rest) => index = rest,
                None => return (output.clone(), index),
            }
        }
        unreachable!("the group is one of those counted")
    }
}

fn misfit() -> Error {
    Error::Invalid("a product's matrices do not fit one another or its outputs".into())
}
