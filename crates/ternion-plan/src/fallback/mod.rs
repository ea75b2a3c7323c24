//! Each fused op, written once in basic ops.

mod experts;
mod norms;

use crate::{
    Activation, Attention, Batch, Cache, Convolution, DType, Finish, Graph, Incoming, InputPrecision, Linear, Norm, Op,
    Operator, Role, Value,
};

/// The basic ops that do the work of `op`, with their temporaries declared in `graph`. A basic op gives itself.
pub fn fallback(graph: &mut Graph, op: &Op) -> Vec<Op> {
    let mut writer = Writer { graph, ops: Vec::new() };
    writer.expand(op);
    writer.ops
}

struct Writer<'a> {
    graph: &'a mut Graph,
    ops: Vec<Op>,
}

impl Writer<'_> {
    fn expand(&mut self, op: &Op) {
        match *op {
            Op::Linear(ref linear) => self.linear(linear),
            Op::Gate { activation, gate, up, out } => self.gate(activation, gate, up, out),
            Op::AddRmsNorm { a, b, norm, sum, out } => {
                self.ops.push(Op::Binary { operator: Operator::Add, a, b, out: sum });
                self.ops.push(Op::RmsNorm { x: sum, norm, out });
            }
            Op::RopeAppend { q, incoming, cache, batch, out } => self.rope_append(q, incoming, cache, batch, out),
            Op::Attention { attention, incoming } => {
                let mut q = attention.q;
                if let Some(incoming) = incoming {
                    q = self.like(q);
                    self.rope_append(attention.q, incoming, attention.cache, attention.batch, q);
                }
                self.ops.push(Op::PlainAttention(Attention { q, ..attention }));
            }
            Op::Moe(moe) => self.moe(moe),
            Op::Convolution(it) => {
                let x = self.record(it.x, it.x.width, |out| Op::PlainConvolution(Convolution { out, ..it }));
                self.ops.push(Op::Activate { activation: Activation::Silu, x, out: it.out });
            }
            Op::Scan(scan) => self.ops.push(Op::PlainScan(scan)),
            Op::Sample { logits, settings, out } => {
                let (kept, noisy) = (self.like(logits), self.like(logits));
                self.ops.push(Op::Filter { logits, settings, out: kept });
                self.ops.push(Op::AddGumbel { x: kept, settings, out: noisy });
                self.ops.push(Op::ArgMax { x: noisy, out });
            }
            Op::ScreenedHead(head) => {
                self.linear(&head.product());
                head.choice().iter().for_each(|op| self.expand(op));
            }
            Op::Normalize { input, bias, out } => self.normalize(input, bias, out),
            Op::NormVjp(vjp) => self.norm_vjp(vjp),
            Op::Embed { .. }
            | Op::Gather { .. }
            | Op::Binary { .. }
            | Op::Activate { .. }
            | Op::Cast { .. }
            | Op::InverseRoot { .. }
            | Op::RowMean { .. }
            | Op::ColumnSum { .. }
            | Op::RmsNorm { .. }
            | Op::Quantize { .. }
            | Op::MatMul { .. }
            | Op::IndexedMatMul { .. }
            | Op::Route(_)
            | Op::WeightedSum { .. }
            | Op::Rotations { .. }
            | Op::Rope { .. }
            | Op::Append { .. }
            | Op::PlainAttention(_)
            | Op::PlainConvolution(_)
            | Op::PlainScan(_)
            | Op::Penalize(_)
            | Op::Mask(_)
            | Op::ArgMax { .. }
            | Op::Filter { .. }
            | Op::AddGumbel { .. }
            | Op::LogProb(_) => self.ops.push(op.clone()),
        }
    }

    fn like(&mut self, value: Value) -> Value {
        self.graph.scratch(value, value.width)
    }

    fn linear(&mut self, linear: &Linear) {
        let mut x = self.normed(linear.x, linear.norm);
        let steps = match linear.precision {
            InputPrecision::Float => None,
            InputPrecision::Int8 => {
                let codes = self.graph.value(Role::Scratch, x.rows, x.width, DType::I8);
                let steps = self.graph.scratch(x, 1);
                self.ops.push(Op::Quantize { x, codes, steps });
                x = codes;
                Some(steps)
            }
        };
        let products: Vec<Value> = match &linear.finish {
            Finish::Store(outs) => outs.clone(),
            Finish::Gate { out, .. } | Finish::Residual { out, .. } => {
                linear.segments.iter().map(|_| self.like(*out)).collect()
            }
        };
        for (segment, &product) in linear.segments.iter().zip(&products) {
            let after = [steps.map(|steps| (Operator::Mul, steps)), segment.bias.map(|bias| (Operator::Add, bias))];
            let after: Vec<_> = after.into_iter().flatten().collect();
            let mut chain: Vec<Value> = after.iter().map(|_| self.like(product)).collect();
            chain.push(product);
            self.ops.push(Op::MatMul { x, weight: segment.weight, out: chain[0] });
            for ((operator, b), link) in after.into_iter().zip(chain.windows(2)) {
                self.ops.push(Op::Binary { operator, a: link[0], b, out: link[1] });
            }
        }
        match linear.finish {
            Finish::Store(_) => {}
            Finish::Gate { activation, out } => self.gate(activation, products[0], products[1], out),
            Finish::Residual { residual, out } => {
                self.ops.push(Op::Binary { operator: Operator::Add, a: residual, b: products[0], out });
            }
        }
    }

    fn gate(&mut self, activation: Activation, gate: Value, up: Value, out: Value) {
        let active = self.like(gate);
        self.ops.push(Op::Activate { activation, x: gate, out: active });
        self.ops.push(Op::Binary { operator: Operator::Mul, a: active, b: up, out });
    }

    fn rope_append(&mut self, q: Value, incoming: Incoming, cache: Cache, batch: Batch, out: Value) {
        let (Incoming { k, v, norms, rotations }, head_dim) = (incoming, cache.head_dim);
        let keys = self.like(k);
        for (which, (x, out)) in [(q, out), (k, keys)].into_iter().enumerate() {
            let x = self.normed(x, norms.map(|norms| norms[which]));
            self.ops.push(rotations.map_or(Op::Cast { x, out }, |rotations| Op::Rope { x, rotations, head_dim, out }));
        }
        self.ops.push(Op::Append { x: keys, store: cache.keys, head_dim, batch });
        self.ops.push(Op::Append { x: v, store: cache.values, head_dim, batch });
    }

    fn normed(&mut self, x: Value, norm: Option<Norm>) -> Value {
        norm.map_or(x, |norm| self.record(x, x.width, |out| Op::RmsNorm { x, norm, out }))
    }

    fn binary(&mut self, operator: Operator, a: Value, b: Value) -> Value {
        self.record(a, a.width, |out| Op::Binary { operator, a, b, out })
    }

    fn record(&mut self, rows_of: Value, width: usize, op: impl FnOnce(Value) -> Op) -> Value {
        let out = self.graph.scratch(rows_of, width);
        self.ops.push(op(out));
        out
    }
}
