//! A mixture of experts, in indexed products and other basic ops.

use super::Writer;
use crate::Operator::{Add, Mul};
use crate::{Activation, BasicOp, Graph, Moe, Routing, Segment, SharedExpert, Value};

impl Writer<'_> {
    pub(super) fn moe(&mut self, moe: Moe) {
        let Moe { routing: routing @ Routing { chosen, shares, .. }, hidden, products, out, .. } = moe;
        let x = self.normed(moe.x, moe.norm);
        self.ops.push(BasicOp::Route(routing));
        let up = self.like(hidden);
        self.project_chosen(x, moe.up, chosen, up);
        if let Some(stack) = moe.gate {
            let gate = self.like(hidden);
            self.project_chosen(x, stack, chosen, gate);
            self.gate(moe.activation, gate, up, hidden);
        } else {
            self.ops.push(BasicOp::Activate { activation: moe.activation, x: up, out: hidden });
        }
        self.project_chosen(hidden, moe.down, chosen, products);

        let shared = moe.shared.map(|shared| self.gated_product(shared));
        let addends: Vec<Value> = shared.into_iter().chain(moe.residual).collect();
        let sums: Vec<Value> = addends.iter().map(|_| self.like(out)).chain([out]).collect();
        self.ops.push(BasicOp::WeightedSum { x: products, shares, parts: shares.width, out: sums[0] });
        for (b, link) in addends.into_iter().zip(sums.windows(2)) {
            self.ops.push(BasicOp::Binary { operator: Add, a: link[0], b, out: link[1] });
        }
    }

    fn project_chosen(&mut self, x: Value, Segment { weight, bias }: Segment, chosen: Value, out: Value) {
        let product = if bias.is_some() { self.like(out) } else { out };
        self.ops.push(BasicOp::IndexedMatMul { x, weight, chosen, out: product });
        self.ops.extend(bias.map(|biases| BasicOp::AddExpertBias { x: product, biases, chosen, out }));
    }

    fn gated_product(&mut self, SharedExpert { product, gate }: SharedExpert) -> Value {
        let Some(x) = gate else { return product };
        let share = self.record(x, 1, |out| BasicOp::Activate { activation: Activation::Sigmoid, x, out });
        self.binary(Mul, product, share)
    }
}

/// `moe` as its routed experts alone, and the ops that then add its shared one. The two may run on different devices.
pub fn without_shared_expert(graph: &mut Graph, moe: Moe) -> (Moe, Vec<BasicOp>) {
    let mut writer = Writer { graph, ops: Vec::new() };
    let Some(shared) = moe.shared else { return (moe, Vec::new()) };
    let [a, b] = [writer.like(moe.out), writer.gated_product(shared)];
    writer.ops.push(BasicOp::Binary { operator: Add, a, b, out: moe.out });
    (Moe { shared: None, out: a, ..moe }, writer.ops)
}
