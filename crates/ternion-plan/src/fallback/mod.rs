//! Each fused op, written once in basic ops.

mod experts;
mod norms;
mod parts;

pub use self::experts::without_shared_expert;
pub use self::parts::parts;
use crate::narrowing::writing;
use crate::{
    Activation, Adapter, Attention, BasicOp, Batch, Cache, Convolution, DType, Epilogue, Extras, FusedOp, Graph,
    InputPrecision, Linear, NewKv, Norm, Op, Operator, Role, Value,
};

/// The basic ops that do the work of `op`, with their temporaries declared in `graph`.
pub fn fallback(graph: &mut Graph, op: &FusedOp) -> Vec<BasicOp> {
    let mut writer = Writer { graph, ops: Vec::new() };
    let whole = Op::Fused(op.clone());
    let wide = whole.narrowed_result().map(|out| (writer.like(out), out));
    writer.expand(wide.and_then(|(x, out)| writing(&whole, out, x)).as_ref().unwrap_or(op));
    writer.ops.extend(wide.map(|(x, out)| BasicOp::Cast { x, out }));
    writer.ops
}

struct Writer<'a> {
    graph: &'a mut Graph,
    ops: Vec<BasicOp>,
}

impl Writer<'_> {
    fn expand(&mut self, op: &FusedOp) {
        match *op {
            FusedOp::Linear(ref linear) => self.linear(linear),
            FusedOp::Rowwise(ref run) => self.ops.extend(&run.ops),
            FusedOp::Gate { activation, gate, up, out } => self.gate(activation, gate, up, out),
            FusedOp::AddRmsNorm { a, b, norm, sum, out } => {
                self.ops.push(BasicOp::Binary { operator: Operator::Add, a, b, out: sum });
                self.ops.push(BasicOp::RmsNorm { x: sum, norm, out });
            }
            FusedOp::RopeAppend { q, incoming, cache, batch, out } => self.rope_append(q, incoming, cache, batch, out),
            FusedOp::Attention { attention, incoming } => {
                let mut q = attention.q;
                if let Some(incoming) = incoming {
                    q = self.like(q);
                    self.rope_append(attention.q, incoming, attention.cache, attention.batch, q);
                }
                self.ops.push(BasicOp::PlainAttention(Attention { q, ..attention }));
            }
            FusedOp::LatentAppend(_) | FusedOp::LatentAttention(_) => {
                for part in parts(self.graph, op).into_iter().flatten() {
                    match part {
                        Op::Basic(part) => self.ops.push(part),
                        Op::Fused(part) => self.expand(&part),
                    }
                }
            }
            FusedOp::Moe(moe) => self.moe(moe),
            FusedOp::NormAdd { x, norm, residual, scale, out } => {
                let b = self.normed(x, Some(norm));
                let sum = if scale.is_some() { self.like(out) } else { out };
                self.ops.push(BasicOp::Binary { operator: Operator::Add, a: residual, b, out: sum });
                self.ops.extend(scale.map(|b| BasicOp::Binary { operator: Operator::Mul, a: sum, b, out }));
            }
            FusedOp::Convolution { convolution, has_silu: false } => {
                self.ops.push(BasicOp::PlainConvolution(convolution))
            }
            FusedOp::Convolution { convolution: it, has_silu: true } => {
                let x = self.record(it.x, it.x.width, |out| BasicOp::PlainConvolution(Convolution { out, ..it }));
                self.ops.push(BasicOp::Activate { activation: Activation::Silu, x, out: it.out });
            }
            FusedOp::Scan(scan) => self.ops.push(BasicOp::PlainScan(scan)),
            FusedOp::Sample { logits, settings, out } => {
                let kept = self.like(logits);
                let noisy = self.like(logits);
                self.ops.push(BasicOp::Filter { logits, settings, out: kept });
                self.ops.push(BasicOp::AddGumbel { x: kept, settings, out: noisy });
                self.ops.push(BasicOp::ArgMax { x: noisy, out });
            }
            FusedOp::Normalize { input, bias, out } => self.normalize(input, bias, out),
            FusedOp::NormVjp(vjp) => self.norm_vjp(vjp),
        }
    }

    fn like(&mut self, value: Value) -> Value {
        self.graph.scratch(value, value.width)
    }

    fn linear(&mut self, linear: &Linear) {
        let Extras { gating, change, adapters } = &linear.extras;
        let mut x = gating.map_or(linear.x, |it| {
            let (up, out) = (self.normed(linear.x, it.norm), self.like(linear.x));
            self.gate(it.activation, it.gate, up, out);
            out
        });
        x = self.normed(x, linear.norm);
        let terms = Vec::from_iter(adapters.iter().map(|&it| (it.segment, self.adapter(x, it))));
        x = change.map_or(x, |change| self.record(x, x.width, |out| BasicOp::ChangeBasis { x, change, out }));
        let steps = match linear.precision {
            InputPrecision::Float => None,
            InputPrecision::Int8 => {
                let codes = self.graph.value(Role::Scratch, x.rows, x.width, DType::I8);
                let steps = self.graph.scratch(x, 1);
                self.ops.push(BasicOp::Quantize { x, codes, steps });
                x = codes;
                Some(steps)
            }
        };
        let products: Vec<Value> = match &linear.epilogue {
            Epilogue::Store(outs) => outs.clone(),
            Epilogue::Gate { out, .. } | Epilogue::Activate { out, .. } | Epilogue::Residual { out, .. } => {
                linear.segments.iter().map(|_| self.like(*out)).collect()
            }
        };
        for (index, (segment, &product)) in linear.segments.iter().zip(&products).enumerate() {
            let term = terms.iter().find(|&&(of, _)| of == index).map(|&(_, term)| term);
            let addends = segment.bias.into_iter().chain(term).map(|addend| (Operator::Add, addend));
            let after = Vec::from_iter(steps.map(|steps| (Operator::Mul, steps)).into_iter().chain(addends));
            let mut chain: Vec<Value> = after.iter().map(|_| self.like(product)).collect();
            chain.push(product);
            self.ops.push(BasicOp::MatMul { x, weight: segment.weight, out: chain[0] });
            for ((operator, b), link) in after.into_iter().zip(chain.windows(2)) {
                self.ops.push(BasicOp::Binary { operator, a: link[0], b, out: link[1] });
            }
        }
        match linear.epilogue {
            Epilogue::Store(_) => {}
            Epilogue::Gate { activation, out } => self.gate(activation, products[0], products[1], out),
            Epilogue::Activate { activation, out } => {
                self.ops.push(BasicOp::Activate { activation, x: products[0], out })
            }
            Epilogue::Residual { residual, out } => {
                self.ops.push(BasicOp::Binary { operator: Operator::Add, a: residual, b: products[0], out });
            }
        }
    }

    fn adapter(&mut self, x: Value, Adapter { down, scales, up, .. }: Adapter) -> Value {
        let inner = self.record(x, down.rows, |out| BasicOp::MatMul { x, weight: down, out });
        let inner = scales.map_or(inner, |scales| self.binary(Operator::Mul, inner, scales));
        self.record(x, up.rows, |out| BasicOp::MatMul { x: inner, weight: up, out })
    }

    fn gate(&mut self, activation: Activation, gate: Value, up: Value, out: Value) {
        let up = activation
            .of_up()
            .map_or(up, |activation| self.record(up, up.width, |out| BasicOp::Activate { activation, x: up, out }));
        let active = self.like(gate);
        self.ops.push(BasicOp::Activate { activation, x: gate, out: active });
        self.ops.push(BasicOp::Binary { operator: Operator::Mul, a: active, b: up, out });
    }

    fn rope_append(&mut self, q: Value, incoming: NewKv, cache: Cache, batch: Batch, out: Value) {
        let NewKv { k, v, norms, value_norm, rotations } = incoming;
        let head_dim = cache.keys.head_dim;
        let v = self.normed(v, value_norm);
        let keys = self.like(k);
        for (which, (x, out)) in [(q, out), (k, keys)].into_iter().enumerate() {
            let x = self.normed(x, norms.map(|norms| norms[which]));
            self.ops.push(rotations.map_or(BasicOp::Cast { x, out }, |rotations| BasicOp::Rope {
                x,
                rotations,
                head_dim,
                out,
            }));
        }
        self.ops.push(BasicOp::Append { x: keys, store: cache.keys, batch });
        self.ops.push(BasicOp::Append { x: v, store: cache.values, batch });
    }

    fn normed(&mut self, x: Value, norm: Option<Norm>) -> Value {
        norm.map_or(x, |norm| self.record(x, x.width, |out| BasicOp::RmsNorm { x, norm, out }))
    }

    fn binary(&mut self, operator: Operator, a: Value, b: Value) -> Value {
        self.record(a, a.width, |out| BasicOp::Binary { operator, a, b, out })
    }

    fn record(&mut self, rows_of: Value, width: usize, op: impl FnOnce(Value) -> BasicOp) -> Value {
        let out = self.graph.scratch(rows_of, width);
        self.ops.push(op(out));
        out
    }
}
