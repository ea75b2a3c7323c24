//! Recording norms, arithmetic, slices and joins.

use super::Builder;
use crate::{Activation, BasicOp, FusedOp, Norm, NormInput, NormKind, Operator, Rows, Value};

impl Builder {
    /// Adds a norm's weights to the plan.
    pub fn norm(&mut self, weight: Vec<f32>, eps: f32) -> Norm {
        Norm { weight: self.graph.constant(weight), eps }
    }

    /// `x`, normalized: head by head, if the weight is narrower.
    pub fn rms_norm(&mut self, x: Value, norm: Norm) -> Value {
        assert!(x.width.is_multiple_of(norm.weight.width));
        self.record(x, x.width, |out| BasicOp::RmsNorm { x, norm, out })
    }

    /// `(residual + norm(x)) * scale`, where `scale` is a vector of one element.
    pub fn norm_add(&mut self, x: Value, norm: Norm, residual: Value, scale: Option<Value>) -> Value {
        assert!((x.rows, x.width) == (residual.rows, residual.width) && norm.weight.width == x.width);
        assert!(scale.is_none_or(|scale| (scale.rows, scale.width) == (Rows::One, 1)));
        self.record(x, x.width, |out| FusedOp::NormAdd { x, norm, residual, scale, out })
    }

    /// LayerNorm: each row of `x` less its mean, normalized, and then plus the vector `bias`.
    pub fn layer_norm(&mut self, x: Value, norm: Norm, bias: Option<Value>) -> Value {
        assert!(norm.weight.width == x.width && bias.is_none_or(|bias| bias.width == x.width));
        let input = NormInput { kind: NormKind::Layer, x, weight: Some(norm.weight), eps: norm.eps };
        self.record(x, x.width, |out| FusedOp::Normalize { input, bias, out })
    }

    /// `a + b`, where `b` is shaped as for [`BasicOp::Binary`].
    pub fn add(&mut self, a: Value, b: Value) -> Value {
        self.binary(Operator::Add, a, b)
    }

    /// `a * b`, likewise.
    pub fn multiply(&mut self, a: Value, b: Value) -> Value {
        self.binary(Operator::Mul, a, b)
    }

    /// `a - b`, likewise.
    pub fn subtract(&mut self, a: Value, b: Value) -> Value {
        self.binary(Operator::Sub, a, b)
    }

    /// `|x|`.
    pub fn magnitude(&mut self, x: Value) -> Value {
        let opposite = self.scale(x, -1.0);
        self.binary(Operator::Max, x, opposite)
    }

    /// `1 / sqrt(max(x, least))`.
    pub fn inverse_root(&mut self, x: Value, least: f32) -> Value {
        let x = self.with_constant(Operator::Max, x, least);
        self.record(x, x.width, |out| BasicOp::InverseRoot { x, eps: 0.0, out })
    }

    /// The mean of `a * b` over each of the `heads` equal parts of a row.
    pub fn mean_products(&mut self, a: Value, b: Value, heads: usize) -> Value {
        assert!(a.width.is_multiple_of(heads));
        let x = self.multiply(a, b);
        self.record(x, heads, |out| BasicOp::RowMean { x, out })
    }

    /// See [`BasicOp::Softmax`].
    pub fn softmax(&mut self, x: Value, heads: usize) -> Value {
        assert!(x.width.is_multiple_of(heads));
        self.record(x, x.width, |out| BasicOp::Softmax { x, heads, out })
    }

    /// See [`BasicOp::WeightedSum`].
    pub fn weighted_sum(&mut self, x: Value, shares: Value, parts: usize) -> Value {
        assert!(x.width.is_multiple_of(parts) && shares.width.is_multiple_of(parts));
        let (rows_of, width) = (if x.rows == Rows::One { shares } else { x }, x.width / parts * (shares.width / parts));
        assert!([rows_of.rows, Rows::One].contains(&shares.rows));
        self.record(rows_of, width, |out| BasicOp::WeightedSum { x, shares, parts, out })
    }

    /// The sum of the equal `parts` of a row, times `factor`.
    pub fn sum_parts(&mut self, x: Value, parts: usize, factor: f32) -> Value {
        let shares = self.vector(vec![factor; parts]);
        self.weighted_sum(x, shares, parts)
    }

    /// So many `copies` of each row, side by side.
    pub fn repeat(&mut self, x: Value, copies: usize) -> Value {
        let ones = self.vector(vec![1.0; copies]);
        self.weighted_sum(x, ones, 1)
    }

    /// `x * factor`. That of a matmul's result is free with [`crate::Weight::scaled`].
    pub fn scale(&mut self, x: Value, factor: f32) -> Value {
        self.with_constant(Operator::Mul, x, factor)
    }

    /// `x`, raised to `least` and then lowered to `most`. An infinite bound takes no op.
    pub fn clamp(&mut self, x: Value, [least, most]: [f32; 2]) -> Value {
        let bounds = [(Operator::Max, least), (Operator::Min, most)].into_iter().filter(|(_, bound)| bound.is_finite());
        bounds.fold(x, |x, (operator, bound)| self.with_constant(operator, x, bound))
    }

    /// `activation(x)`.
    pub fn activate(&mut self, activation: Activation, x: Value) -> Value {
        self.record(x, x.width, |out| BasicOp::Activate { activation, x, out })
    }

    /// `activation(gate) * up`.
    pub fn gate(&mut self, activation: Activation, gate: Value, up: Value) -> Value {
        assert_eq!((gate.rows, gate.width), (up.rows, up.width));
        self.record(gate, gate.width, |out| FusedOp::Gate { activation, gate, up, out })
    }

    /// These columns of each of the `heads` equal parts of `x`.
    pub fn slice(&mut self, x: Value, heads: usize, columns: std::ops::Range<usize>) -> Value {
        assert!(x.width.is_multiple_of(heads) && !columns.is_empty() && columns.end <= x.width / heads);
        self.record(x, heads * columns.len(), |out| BasicOp::Slice { x, heads, start: columns.start, out })
    }

    /// Each of the `heads` equal parts of `a`, followed by that of `b`.
    pub fn join(&mut self, a: Value, b: Value, heads: usize) -> Value {
        assert!(a.rows == b.rows && a.width.is_multiple_of(heads) && b.width.is_multiple_of(heads));
        self.record(a, a.width + b.width, |out| BasicOp::Join { a, b, heads, out })
    }

    /// The rows of one or more `parts`, side by side.
    pub fn join_all(&mut self, parts: &[Value]) -> Value {
        parts[1..].iter().fold(parts[0], |all, &part| self.join(all, part, 1))
    }

    fn with_constant(&mut self, operator: Operator, x: Value, constant: f32) -> Value {
        let constant = self.vector(vec![constant]);
        self.binary(operator, x, constant)
    }

    fn binary(&mut self, operator: Operator, a: Value, b: Value) -> Value {
        assert!([a.rows, Rows::One].contains(&b.rows) && a.width.is_multiple_of(b.width));
        self.record(a, a.width, |out| BasicOp::Binary { operator, a, b, out })
    }
}
