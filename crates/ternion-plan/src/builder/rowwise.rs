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

    fn with_constant(&mut self, operator: Operator, x: Value, constant: f32) -> Value {
        let constant = self.vector(vec![constant]);
        self.binary(operator, x, constant)
    }

    fn binary(&mut self, operator: Operator, a: Value, b: Value) -> Value {
        assert!([a.rows, Rows::One].contains(&b.rows) && [a.width, 1].contains(&b.width));
        self.record(a, a.width, |out| BasicOp::Binary { operator, a, b, out })
    }
}
