//! The ops with a thread for each element.

use ternion_plan::{Activation, FROM_SAMPLED, Operator, Rows, SharedExpert, Value, Weight};

use super::{Selector, activation_name};
use crate::launch::{Binding, Launch};
use crate::shader::View;
use crate::weights::pieces;

impl Selector {
    pub(super) fn elementwise(self, op: &'static str, out: Value) -> Launch {
        self.launch("elementwise", out).named(op).set("op", op).value("out", out).per_element(out.width)
    }

    pub(super) fn binary(self, operator: Operator, a: Value, b: Value, out: Value) -> Launch {
        let operator = match operator {
            Operator::Add => "+",
            Operator::Sub => "-",
            Operator::Mul => "*",
        };
        self.elementwise("binary", out)
            .set("operator", operator)
            .value("x", a)
            .value("b", b)
            .word("row_stride", if b.rows == Rows::One { 0 } else { b.width })
            .word("column_stride", usize::from(b.width > 1))
    }

    pub(super) fn activate(self, activation: Activation, x: Value, up: Option<Value>, out: Value) -> Launch {
        self.elementwise("activate", out).set("activation", activation_name(activation)).value("x", x).value("up", up)
    }

    pub(super) fn weighted_sum(
        self,
        x: Value,
        shares: Value,
        shared: Option<SharedExpert>,
        residual: Option<Value>,
        out: Value,
    ) -> Launch {
        self.elementwise("weighted_sum", out)
            .value("x", x)
            .value("shares", shares)
            .value("shared_product", shared.map(|it| it.product))
            .value("shared_gate", shared.and_then(|it| it.gate))
            .value("residual", residual)
            .word("parts", shares.width)
    }

    pub(super) fn rotations(self, positions: Value, frequencies: Value, magnitude: f32, out: Value) -> Launch {
        self.launch("rotations", out)
            .value("positions", positions)
            .value("frequencies", frequencies)
            .value("out", out)
            .float("magnitude", magnitude)
            .per_element(out.width / 2)
    }

    pub(super) fn embed(self, table: Weight, tokens: Value, sampled: Value, out: Value) -> Option<Vec<Launch>> {
        let launch = self
            .launch("embed", out)
            .reading(table)
            .set("FROM_SAMPLED", FROM_SAMPLED)
            .value("tokens", tokens)
            .whole("sampled", sampled)
            .value("out", out)
            .word("cols", out.width)
            .word("vocabulary", table.rows)
            .float("multiplier", table.multiplier())
            .per_element(out.width.div_ceil(4));
        let of_piece = pieces(table, self.features.binding_bytes)?.into_iter().map(|piece| {
            let bound = launch.clone().bind("table_piece", View::Weights, Binding::Weights(piece));
            bound.word("first", piece.first).word("count", piece.count)
        });
        Some(of_piece.collect())
    }
}
