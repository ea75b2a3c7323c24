//! One case: an op, its inputs, and how close the outputs must be.

use std::sync::Arc;

use super::random::Random;
use crate::narrowing::writing;
use crate::{
    Affine, Backend, DType, Factors, Form, Fp8, Graph, Layout, Matrix, Norm, Op, Role, RowClass, Rows, Sizes, Value,
    Weight, fallback,
};

/// Tolerances are shares of the largest expected magnitude in the output's row. Integers must be exact.
pub mod tolerance {
    /// Sums of up to some 20,000 f32 terms, each rounded by 2^-24, and library functions good to a few units.
    pub const F32: f64 = 2e-5;
    /// A result or an operand is rounded to f16: by 2^-11, and a few such errors add up.
    pub const F16: f64 = 2e-3;
    /// A product's input is rounded to bf16, by 2^-9, and the gate multiplies up to three such products.
    pub const BF16: f64 = 1.2e-2;
    /// A product's input is rounded to int8, by up to 1/254 of the largest of 32 elements. That is about 1% of the
    /// typical element of a gate's output, and the worst of many sums is off by 1.2% of the largest.
    pub const INT8: f64 = 2e-2;
    /// The instructions for E4M3 keep 14 bits of a running sum, and cut off the rest at every 32 columns.
    pub const FP8_SUMS: f64 = 8e-3;
    /// A product's input is rounded to E4M3, by up to 2^-4. A sum is then off by about 3% of a typical one, and the
    /// worst of many by 6% of the largest.
    pub const FP8: f64 = 8e-2;
}

/// An op with concrete inputs.
pub struct Case {
    /// What sets it apart from the op's other cases.
    pub label: String,
    /// The op under test.
    pub op: Op,
    /// The ops after it, if the case is for a back end's [`crate::Shortcut`].
    pub then: Vec<Op>,
    /// Its operands.
    pub graph: Graph,
    /// The step's sizes.
    pub sizes: Sizes,
    pub(super) inputs: Vec<(Value, Vec<f64>)>,
    pub(super) tolerance: f64,
    /// Where an output is a difference that may cancel: the size of its terms. Errors follow that, not the result.
    pub(super) terms: f64,
    /// The first output, where it is known without the reference.
    pub(super) known: Option<Vec<f64>>,
}

impl Case {
    /// What `verify` lists it under.
    pub fn name(&self) -> &'static str {
        if self.then.is_empty() { self.op.name() } else { "screened_head" }
    }

    /// The class of the step.
    pub fn class(&self) -> RowClass {
        RowClass::of(self.sizes.tokens)
    }

    /// Its op, and any after it.
    pub fn program(&self) -> Vec<Op> {
        [std::slice::from_ref(&self.op), &self.then].concat()
    }

    /// What `backend` would run it on, or `None` if it has no such kernel.
    pub fn kernel(&self, backend: &dyn Backend) -> Option<String> {
        if self.then.is_empty() {
            backend.kernel(&self.op, self.class())
        } else {
            backend.shortcut(&self.program()).map(|shortcut| shortcut.kernel)
        }
    }

    /// The same with a result in bf16, as a back end may ask for.
    pub(super) fn narrowed(mut self) -> Self {
        let wide = self.op.operands().writes[0];
        let out = self.graph.value(Role::Kept, wide.rows, wide.width, DType::BF16);
        let op = writing(&self.op, wide, out).expect("its result can be narrowed").into();
        Self { label: format!("{}, to bf16", self.label), op, ..self }
    }

    /// Its op, and then any parts, and the ops of any fallback.
    pub fn all_ops(&self) -> Vec<Op> {
        let Op::Fused(op) = &self.op else { return vec![self.op.clone()] };
        let parts = crate::parts(&mut self.graph.clone(), op).into_iter().flatten().filter(Op::is_fused);
        let basic = fallback(&mut self.graph.clone(), op).into_iter().map(Op::Basic);
        [self.op.clone()].into_iter().chain(parts).chain(basic).collect()
    }
}

/// A case while its operands are being declared.
pub struct CaseBuilder {
    pub random: Random,
    pub sizes: Sizes,
    pub tolerance: f64,
    pub terms: f64,
    pub known: Option<Vec<f64>>,
    label: String,
    graph: Graph,
    inputs: Vec<(Value, Vec<f64>)>,
}

impl CaseBuilder {
    pub fn new(label: impl Into<String>, rows: usize) -> Self {
        let label = format!("{}, {rows} rows", label.into());
        Self {
            random: Random::seeded_by(&label),
            sizes: Sizes { tokens: rows, outputs: rows, ..Sizes::default() },
            tolerance: tolerance::F32,
            terms: 0.0,
            known: None,
            label,
            graph: Graph::default(),
            inputs: Vec::new(),
        }
    }

    pub fn finish(self, op: impl Into<Op>) -> Case {
        let Self { label, graph, sizes, inputs, tolerance, terms, known, .. } = self;
        Case { label, op: op.into(), then: Vec::new(), graph, sizes, inputs, tolerance, terms, known }
    }

    /// Affine and FP8 weights may be rounded to f16 as they are used. Others are used exactly.
    pub fn allow_rounding_of(&mut self, layout: Layout) {
        match layout {
            Layout::Dense(_) | Layout::Ternary(_) => {}
            Layout::Fp8(Fp8 { rounds_input: true, .. }) => self.tolerance = tolerance::FP8_SUMS,
            Layout::Affine(_) | Layout::Fp8(_) => self.tolerance = tolerance::F16,
        }
    }

    /// An input holding `numbers`, rounded to `dtype`.
    pub fn given(&mut self, rows: Rows, width: usize, dtype: DType, numbers: &[f64]) -> Value {
        let value = self.graph.value(Role::Kept, rows, width, dtype);
        assert_eq!(numbers.len(), self.sizes.rows(value) * width, "{}", self.label);
        self.inputs.push((value, dtype.decode(&dtype.encode(numbers))));
        value
    }

    pub fn indices(&mut self, rows: Rows, width: usize, indices: &[usize]) -> Value {
        let numbers: Vec<f64> = indices.iter().map(|&index| index as f64).collect();
        self.given(rows, width, DType::U32, &numbers)
    }

    /// A row of numbers within `limit` for each token.
    pub fn input(&mut self, width: usize, dtype: DType, limit: f64) -> Value {
        let numbers = self.random.numbers(self.sizes.tokens * width, limit);
        self.given(Rows::Tokens, width, dtype, &numbers)
    }

    pub fn typed_vector(&mut self, width: usize, dtype: DType) -> Value {
        let numbers = self.random.numbers(width, 2.0);
        self.given(Rows::One, width, dtype, &numbers)
    }

    pub fn vector(&mut self, width: usize) -> Value {
        self.typed_vector(width, DType::F32)
    }

    pub fn norm(&mut self, width: usize) -> Norm {
        // Large enough that leaving it out would show.
        Norm { weight: self.vector(width), eps: 1e-2 }
    }

    pub fn typed_output(&mut self, rows: Rows, width: usize, dtype: DType) -> Value {
        self.graph.value(Role::Kept, rows, width, dtype)
    }

    pub fn output(&mut self, width: usize) -> Value {
        self.typed_output(Rows::Tokens, width, DType::F32)
    }

    /// Room for an op to work in.
    pub fn room(&mut self, width: usize, dtype: DType) -> Value {
        self.graph.value(Role::Scratch, Rows::Tokens, width, dtype)
    }

    pub fn packed(&mut self, rows: usize, cols: usize, layout: Layout, bytes: Vec<u8>) -> Weight {
        self.graph.weight(Matrix::new(rows, cols, layout, Arc::new(bytes)))
    }

    pub fn matrix(&mut self, rows: usize, cols: usize, layout: Layout) -> Weight {
        self.stack(1, rows, cols, layout)
    }

    pub fn stack(&mut self, experts: usize, rows: usize, cols: usize, layout: Layout) -> Weight {
        let limit = 2.0 / (cols as f64).sqrt();
        let bytes = match layout {
            Layout::Dense(dtype) => dtype.encode(&self.random.numbers(experts * rows * cols, limit)),
            Layout::Ternary(_) => {
                let mut byte = || (0..4).fold(0, |byte, _| byte << 2 | self.random.below(3) as u8);
                (0..layout.bytes(rows, cols)).map(|_| byte()).collect()
            }
            Layout::Affine(affine) => (0..experts * rows).flat_map(|_| self.affine_row(affine, cols, limit)).collect(),
            Layout::Fp8(fp8) => (0..experts * rows).flat_map(|_| self.fp8_row(fp8, cols, limit)).collect(),
        };
        self.graph.weight(Matrix { experts, rows, cols, layout, data: Arc::new(bytes) })
    }

    /// Most codes are spread as real weights are. The others are any but NaN, so that each is met.
    fn fp8_row(&mut self, fp8: Fp8, cols: usize, limit: f64) -> Vec<u8> {
        let mut code = || match self.random.below(4) {
            0 => self.random.below(0x7f) as u8 | (self.random.below(2) as u8) << 7,
            _ => Fp8::encode(self.random.between(-1.0, 1.0) as f32 * Fp8::MAX),
        };
        let codes = Vec::from_iter((0..cols).map(|_| code()));
        let scales = (0..fp8.scales(cols)).map(|_| limit / f64::from(Fp8::MAX) * self.random.between(0.3, 1.5));
        [codes, DType::F32.encode(&Vec::from_iter(scales))].concat()
    }

    /// Each group has a range of its own, off centre, and half of the scales are negative.
    fn affine_row(&mut self, affine: Affine, cols: usize, limit: f64) -> Vec<u8> {
        let [code_bytes, .., factor_bytes] = affine.row_parts(cols);
        let [codes, mut factors] =
            [code_bytes, factor_bytes].map(|len| Vec::from_iter((0..len).map(|_| self.random.bits() as u8)));
        if let Some(words) = affine.record_words() {
            let largest = match affine.form {
                Form::Lattice(lattice) => {
                    31.0 * lattice.step() * f32::from(lattice.values().into_iter().fold(0, i8::max))
                }
                Form::Nvfp4 => 12.0 * Fp8::MAX,
                Form::Centred => f32::from(affine.zero()),
                Form::Mxfp4 => 12.0,
                Form::Iq4Xs => 127.0 * 32.0,
                Form::Plain | Form::ZeroPoint | Form::Trits | Form::Nested(_) | Form::Iq4Nl => 1.0,
            };
            let (bytes, count) = if affine.form.has_paired_scales() {
                (2, cols / affine.group)
            } else {
                (4 * words, cols / affine.span())
            };
            factors[bytes * count..].fill(0);
            for record in factors.chunks_mut(bytes).take(count) {
                let scale =
                    limit / f64::from(largest) * self.random.between(0.3, 1.0) * [1.0, -1.0][self.random.below(2)];
                let (of_scale, rest) = record.split_at_mut(affine.scales.size());
                of_scale.copy_from_slice(&affine.scales.encode(&[scale]));
                if affine == Affine::NVFP4 {
                    // Most factors are near the largest, as real ones are.
                    rest.iter_mut().for_each(|byte| *byte = if *byte < 127 { 95 + *byte / 4 } else { *byte % 127 });
                } else if affine == Affine::IQ4_XS {
                    rest.iter_mut().for_each(|byte| *byte = (*byte % 64).wrapping_sub(32));
                }
            }
            return [codes, factors].concat();
        }
        let largest_level = (0..=u8::MAX >> (8 - affine.bits)).map(|code| affine.level(code)).max().unwrap_or(1);
        let largest_factor = match affine.factors() {
            None => 1.0,
            Some(Factors::Nibbles) => 15.0,
            Some(Factors::Signed) => 128.0,
            Some(Factors::Bytes) => 255.0,
        };
        let mut group = || {
            let first = limit / largest_factor * self.random.between(0.3, 1.0) * [1.0, -1.0][self.random.below(2)];
            let scale = -first * self.random.between(1.6, 2.4) / f64::from(largest_level);
            (scale, if affine.form == Form::ZeroPoint { (first / scale).round() } else { first })
        };
        let (scales, biases): (Vec<f64>, Vec<f64>) = (0..cols / affine.span()).map(|_| group()).unzip();
        [codes, affine.scales.encode(&scales), affine.scales.encode(&biases), factors].concat()
    }
}
