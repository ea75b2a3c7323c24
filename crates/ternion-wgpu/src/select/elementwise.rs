//! The ops with a thread for each element.

use ternion_plan::{Activation, ExpertGroups, FROM_SAMPLED, Operator, Pooling, Value, Weight};

use super::Selector;
use crate::launch::{Binding, Launch};
use crate::shader::View;
use crate::weights::pieces;

impl Selector {
    pub(super) fn elementwise(self, op: &'static str, out: Value) -> Launch {
        self.launch("elementwise", out).named(op).set("op", op).value("out", out).per_element(out.width)
    }

    pub(super) fn binary(self, operator: Operator, a: Value, b: Value, out: Value) -> Launch {
        let formula = match operator {
            Operator::Add => "a + b",
            Operator::Sub => "a - b",
            Operator::Mul => "a * b",
            Operator::Min => "select(a, b, b < a && !is_nan(a))",
            Operator::Max => "select(a, b, b > a && !is_nan(a))",
        };
        self.elementwise("binary", out)
            .set("formula", formula)
            .value("x", a)
            .value("b", b)
            .word("row_stride", b.row_stride())
            .word("run", a.width / b.width)
    }

    pub(super) fn slice(self, x: Value, heads: usize, start: usize, out: Value) -> Launch {
        let launch = self.elementwise("slice", out).value("x", x);
        launch.word("head_dim", x.width / heads).word("start", start).word("kept", out.width / heads)
    }

    pub(super) fn join(self, a: Value, b: Value, heads: usize, out: Value) -> Launch {
        let launch = self.elementwise("join", out).value("x", a).value("b", b);
        launch.word("a_dim", a.width / heads).word("b_dim", b.width / heads)
    }

    pub(super) fn replace(self, x: Value, flags: Value, replacements: Value, out: Value) -> Launch {
        self.elementwise("replace", out).value("x", x).value("flags", flags).value("replacements", replacements)
    }

    pub(super) fn pool(self, pooling: Pooling, x: Value, [spans, skipped]: [Value; 2], out: Value) -> Launch {
        let pooling = match pooling {
            Pooling::Mean => "mean",
            Pooling::First => "first",
            Pooling::Last => "last",
            Pooling::Max => "max",
            Pooling::RootMean => "root_mean",
            Pooling::WeightedMean => "weighted_mean",
        };
        self.elementwise("pool", out)
            .unsliced()
            .set("pooling", pooling)
            .whole("x", x)
            .whole("spans", spans)
            .whole("skipped", skipped)
    }

    pub(super) fn add_expert_bias(self, x: Value, biases: Value, chosen: Value, out: Value) -> Launch {
        let launch = self.elementwise("add_expert_bias", out).value("x", x);
        launch.value("biases", biases).value("chosen", chosen).word("part", x.width / chosen.width)
    }

    pub(super) fn keep_groups(self, x: Value, groups: ExpertGroups, out: Value) -> Launch {
        let launch = self.elementwise("keep_groups", out).value("x", x).set("sums_best_two", groups.sums_best_two);
        launch.word("size", x.width / groups.count).word("kept", groups.kept)
    }

    pub(super) fn activate(self, activation: Activation, x: Value, up: Option<Value>, out: Value) -> Launch {
        self.elementwise("activate", out).activating(activation).value("x", x).value("up", up)
    }

    /// [`Launch::summing`] completes it.
    pub(super) fn weighted_sum(self, x: Value, shares: Value, parts: usize, out: Value) -> Launch {
        self.elementwise("weighted_sum", out)
            .value("x", x)
            .word("parts", parts)
            .word("part_width", x.width / parts)
            .word("x_stride", x.row_stride())
            .word("shares_stride", shares.row_stride())
    }

    pub(super) fn rotations(self, positions: Value, frequencies: Value, magnitude: f32, out: Value) -> Launch {
        self.launch("rotations", out)
            .value("positions", positions)
            .value("frequencies", frequencies)
            .value("out", out)
            .word("axes", positions.width)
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
