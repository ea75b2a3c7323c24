//! What each op reads and writes.

use crate::{Attention, Batch, Finish, Incoming, Linear, NormVjp, Op, Value, Weight};

/// Everything that an op touches.
pub struct Operands {
    /// The values read. The first is the main input.
    pub reads: Vec<Value>,
    /// The values written, caches included.
    pub writes: Vec<Value>,
    /// The matrices read.
    pub weights: Vec<Weight>,
}

impl Batch {
    fn values(self) -> [Value; 4] {
        [self.positions, self.table_starts, self.spans, self.tables]
    }
}

impl Incoming {
    fn values(self) -> [Value; 3] {
        [self.k, self.v, self.rotations]
    }
}

impl Attention {
    fn operands(&self, incoming: Option<Incoming>) -> Operands {
        let stores = [self.cache.keys, self.cache.values];
        let mut operands = of(&[&[self.q][..], &stores, &self.batch.values()].concat(), &[self.out]);
        if let Some(incoming) = incoming {
            operands.reads.extend(incoming.values());
            operands.writes.extend(stores);
        }
        operands
    }
}

impl Linear {
    fn operands(&self) -> Operands {
        let mut operands = of(&[self.x], self.outputs());
        operands.reads.extend(self.norm.map(|norm| norm.weight));
        operands.reads.extend(self.segments.iter().filter_map(|segment| segment.bias));
        if let Finish::Residual { residual, .. } = self.finish {
            operands.reads.push(residual);
        }
        operands.weights.extend(self.segments.iter().map(|segment| segment.weight));
        operands
    }
}

fn of(reads: &[Value], writes: &[Value]) -> Operands {
    Operands { reads: reads.to_vec(), writes: writes.to_vec(), weights: Vec::new() }
}

fn present(values: [Option<Value>; 3]) -> Vec<Value> {
    values.into_iter().flatten().collect()
}

impl Op {
    /// Everything that the op touches.
    pub fn operands(&self) -> Operands {
        match *self {
            Self::Embed { table, tokens, sampled, out } => {
                Operands { weights: vec![table], ..of(&[tokens, sampled], &[out]) }
            }
            Self::MatMul { x, weight, out } => Operands { weights: vec![weight], ..of(&[x], &[out]) },
            Self::Activate { x, out, .. }
            | Self::Cast { x, out }
            | Self::InverseRoot { x, out, .. }
            | Self::RowMean { x, out }
            | Self::ColumnSum { x, out }
            | Self::ArgMax { x, out } => of(&[x], &[out]),
            Self::Gather { x: a, indices: b, out }
            | Self::Binary { a, b, out, .. }
            | Self::Rotations { positions: a, frequencies: b, out }
            | Self::Rope { x: a, rotations: b, out }
            | Self::Filter { logits: a, settings: b, out }
            | Self::AddGumbel { x: a, settings: b, out }
            | Self::LogProb { logits: a, targets: b, out }
            | Self::Gate { gate: a, up: b, out, .. }
            | Self::Sample { logits: a, settings: b, out } => of(&[a, b], &[out]),
            Self::RmsNorm { x, norm, out } => of(&[x, norm.weight], &[out]),
            Self::Quantize { x, codes, steps } => of(&[x], &[codes, steps]),
            Self::Append { x, store, batch, .. } => of(&[&[x][..], &batch.values()].concat(), &[store]),
            Self::AddRmsNorm { a, b, norm, sum, out } => of(&[a, b, norm.weight], &[sum, out]),
            Self::RopeAppend { q, incoming, cache, batch, out } => {
                of(&[&[q][..], &incoming.values(), &batch.values()].concat(), &[out, cache.keys, cache.values])
            }
            Self::PlainAttention(attention) => attention.operands(None),
            Self::Attention { attention, incoming } => attention.operands(incoming),
            Self::Linear(ref linear) => linear.operands(),
            Self::Normalize { input, bias, out } => of(&present([Some(input.x), input.weight, bias]), &[out]),
            Self::NormVjp(NormVjp { input, grad, dx, dweight, dbias }) => {
                of(&present([Some(input.x), Some(grad), input.weight]), &present([Some(dx), dweight, dbias]))
            }
        }
    }
}
