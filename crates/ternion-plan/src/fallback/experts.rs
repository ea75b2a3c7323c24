//! A mixture of experts, in indexed products and other basic ops.

use super::Writer;
use crate::Operator::{Add, Mul};
use crate::{Activation, BasicOp, Moe, Routing, SharedExpert, Value};

impl Writer<'_> {
    pub(super) fn moe(&mut self, moe: Moe) {
        let Moe { routing: routing @ Routing { chosen, shares, .. }, hidden, products, out, .. } = moe;
        let x = self.normed(moe.x, moe.norm);
        self.ops.push(BasicOp::Route(routing));
        let [gate, up] = [moe.gate, moe.up]
            .map(|weight| self.record(x, hidden.width, |out| BasicOp::IndexedMatMul { x, weight, chosen, out }));
        self.gate(moe.activation, gate, up, hidden);
        self.ops.push(BasicOp::IndexedMatMul { x: hidden, weight: moe.down, chosen, out: products });

        let shared = moe.shared.map(|shared| self.gated_product(shared));
        let addends: Vec<Value> = shared.into_iter().chain(moe.residual).collect();
        let sums: Vec<Value> = addends.iter().map(|_| self.like(out)).chain([out]).collect();
        self.ops.push(BasicOp::WeightedSum { x: products, shares, out: sums[0] });
        for (b, link) in addends.into_iter().zip(sums.windows(2)) {
            self.ops.push(BasicOp::Binary { operator: Add, a: link[0], b, out: link[1] });
        }
    }

    fn gated_product(&mut self, SharedExpert { product, gate }: SharedExpert) -> Value {
        let Some(x) = gate else { return product };
        let share = self.record(x, 1, |out| BasicOp::Activate { activation: Activation::Sigmoid, x, out });
        self.binary(Mul, product, share)
    }
}
