//! What each op reads and writes.

use crate::{
    Attention, BasicOp, Batch, Cache, Convolution, Epilogue, FusedOp, LatentAppend, LatentAttention, Linear, Moe,
    NewKv, NormVjp, Op, Routing, Rule, Scan, Select, State, Store, Value, Weight,
};

/// Everything that an op touches.
#[derive(Default)]
pub struct Operands {
    /// The values read. The first is the main input.
    pub reads: Vec<Value>,
    /// The values written, caches included.
    pub writes: Vec<Value>,
    /// Room that it may work in, and leave with any contents.
    pub room: Vec<Value>,
    /// The matrices read.
    pub weights: Vec<Weight>,
}

impl Operands {
    /// Whether any value is wider than [`Value::MAX_WIDTH`].
    pub fn are_too_wide(&self) -> bool {
        self.reads.iter().chain(&self.writes).chain(&self.room).any(|value| value.width > Value::MAX_WIDTH)
    }
}

impl Batch {
    fn values(self) -> [Value; 4] {
        [self.positions, self.table_starts, self.spans, self.tables]
    }
}

impl NewKv {
    fn values(self) -> Vec<Value> {
        let norms = self.norms.into_iter().flatten().chain(self.value_norm).map(|norm| norm.weight);
        [self.k, self.v].into_iter().chain(self.rotations).chain(norms).collect()
    }
}

impl Store {
    fn operands(self) -> Vec<Value> {
        present([Some(self.elements), self.scales])
    }
}

impl Cache {
    fn operands(self) -> Vec<Value> {
        [self.keys.operands(), self.values.operands()].concat()
    }
}

impl Convolution {
    fn operands(&self) -> Operands {
        self.state.operands(&present([Some(self.x), Some(self.weights), self.bias]), self.out)
    }
}

impl State {
    fn operands(self, reads: &[Value], out: Value) -> Operands {
        of(&[reads, &[self.store, self.spans, self.slots]].concat(), &[out, self.store])
    }
}

impl Scan {
    fn operands(&self) -> Operands {
        let (Rule::Selective { skip: of_rule, .. } | Rule::GatedDelta { beta: of_rule }) = self.rule;
        self.state.operands(&[self.x, self.steps, self.step_bias, self.rates, of_rule], self.out)
    }
}

impl Moe {
    fn operands(&self) -> Operands {
        let Routing { logits, ranking, bias, factors, chosen, shares, .. } = self.routing;
        let shared = self.shared.map(|it| it.product);
        let its_gate = self.shared.and_then(|it| it.gate);
        Operands {
            reads: present([
                Some(self.x),
                Some(logits),
                ranking,
                bias,
                factors,
                self.gate.and_then(|it| it.bias),
                self.up.bias,
                self.down.bias,
                self.norm.map(|it| it.weight),
                shared,
                its_gate,
                self.residual,
            ]),
            writes: vec![self.out],
            room: vec![chosen, shares, self.hidden, self.products],
            weights: self.gate.iter().chain([&self.up, &self.down]).map(|it| it.weight).collect(),
        }
    }
}

impl Attention {
    fn operands(&self, incoming: Option<NewKv>) -> Operands {
        let stores = self.cache.operands();
        let mut operands = of(&[&[self.q][..], &stores, &self.batch.values()].concat(), &[self.out]);
        operands.reads.extend(present([self.horizons, self.sinks, self.relative_bias]));
        operands.reads.extend(self.selection.map(|it| it.groups));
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
        if let Epilogue::Residual { residual, .. } = self.epilogue {
            operands.reads.push(residual);
        }
        operands.reads.extend(self.extras.values());
        operands.weights.extend(self.segments.iter().map(|segment| segment.weight));
        operands.weights.extend(self.extras.adapters.iter().flat_map(|it| [it.down, it.up]));
        operands
    }
}

fn of(reads: &[Value], writes: &[Value]) -> Operands {
    Operands { reads: reads.to_vec(), writes: writes.to_vec(), room: Vec::new(), weights: Vec::new() }
}

fn present<const N: usize>(values: [Option<Value>; N]) -> Vec<Value> {
    values.into_iter().flatten().collect()
}

impl Op {
    /// Everything that the op touches.
    pub fn operands(&self) -> Operands {
        match self {
            Self::Basic(op) => op.operands(),
            Self::Fused(op) => op.operands(),
        }
    }
}

impl BasicOp {
    fn operands(&self) -> Operands {
        match *self {
            Self::Embed { table, tokens, sampled, out } => {
                Operands { weights: vec![table], ..of(&[tokens, sampled], &[out]) }
            }
            Self::MatMul { x, weight, out } => Operands { weights: vec![weight], ..of(&[x], &[out]) },
            Self::IndexedMatMul { x, weight, chosen, out } => {
                Operands { weights: vec![weight], ..of(&[x, chosen], &[out]) }
            }
            Self::Route(Routing { logits, ranking, bias, factors, chosen, shares, .. }) => {
                of(&present([Some(logits), ranking, bias, factors]), &[chosen, shares])
            }
            Self::ChangeBasis { x, change, out } => of(&present([Some(x), change.order, change.signs]), &[out]),
            Self::Pool { x, spans, skipped, out, .. } => of(&[x, spans, skipped], &[out]),
            Self::Select(Select { q, keys, batch, selection }) => {
                of(&[&[q][..], &keys.operands(), &batch.values()].concat(), &[selection.groups])
            }
            Self::PlainAttention(attention) => attention.operands(None),
            Self::PlainConvolution(convolution) => convolution.operands(),
            Self::PlainScan(scan) => scan.operands(),
            Self::Activate { x, out, .. }
            | Self::Cast { x, out }
            | Self::Iota { like: x, out }
            | Self::PositionScales { positions: x, out, .. }
            | Self::Slice { x, out, .. }
            | Self::InverseRoot { x, out, .. }
            | Self::RowMean { x, out }
            | Self::Softmax { x, out, .. }
            | Self::ColumnSum { x, out }
            | Self::KeepGroups { x, out, .. }
            | Self::ArgMax { x, out } => of(&[x], &[out]),
            Self::Gather { x: a, indices: b, out }
            | Self::Binary { a, b, out, .. }
            | Self::Join { a, b, out, .. }
            | Self::Rotations { positions: a, frequencies: b, out, .. }
            | Self::Rope { x: a, rotations: b, out, .. }
            | Self::WeightedSum { x: a, shares: b, out, .. }
            | Self::Filter { logits: a, settings: b, out }
            | Self::AddGumbel { x: a, settings: b, out } => of(&[a, b], &[out]),
            Self::Replace { x, flags, replacements, out } => of(&[x, flags, replacements], &[out]),
            Self::AddExpertBias { x, biases, chosen, out } => of(&[x, biases, chosen], &[out]),
            Self::LogProb(it) => of(&[it.logits, it.queries, it.sampled], &[it.out, it.top_tokens]),
            Self::Penalize(it) => of(&[it.logits, it.penalties, it.records, it.sampled], &[it.logits]),
            Self::Mask(it) => of(&[it.logits, it.choices, it.masks], &[it.logits]),
            Self::RmsNorm { x, norm, out } => of(&[x, norm.weight], &[out]),
            Self::Quantize { x, codes, steps } => of(&[x], &[codes, steps]),
            Self::Append { x, store, batch } => of(&[&[x][..], &batch.values()].concat(), &store.operands()),
        }
    }
}

impl FusedOp {
    fn operands(&self) -> Operands {
        match *self {
            Self::Linear(ref linear) => linear.operands(),
            Self::Rowwise(ref run) => of(&run.inputs(), &run.writes()),
            Self::Gate { gate, up, out, .. } => of(&[gate, up], &[out]),
            Self::AddRmsNorm { a, b, norm, sum, out } => of(&[a, b, norm.weight], &[sum, out]),
            Self::NormAdd { x, norm, residual, scale, out } => {
                of(&present([Some(x), Some(norm.weight), Some(residual), scale]), &[out])
            }
            Self::RopeAppend { q, incoming, cache, batch, out } => {
                let reads = [&[q][..], &incoming.values(), &batch.values()].concat();
                of(&reads, &[vec![out], cache.operands()].concat())
            }
            Self::Attention { attention, incoming } => attention.operands(incoming),
            Self::LatentAppend(LatentAppend { latent, norm, rotary, rotations, store, batch }) => {
                of(&[[latent, norm.weight, rotary, rotations], batch.values()].concat(), &store.operands())
            }
            Self::LatentAttention(LatentAttention { absorbed, rotary, rotations, store, batch, out, .. }) => {
                of(&[&[absorbed, rotary, rotations][..], &store.operands(), &batch.values()].concat(), &[out])
            }
            Self::Moe(ref moe) => moe.operands(),
            Self::Convolution { convolution, .. } => convolution.operands(),
            Self::Scan(scan) => scan.operands(),
            Self::Sample { logits, settings, out } => of(&[logits, settings], &[out]),
            Self::Normalize { input, bias, out } => of(&present([Some(input.x), input.weight, bias]), &[out]),
            Self::NormVjp(NormVjp { input, grad, dx, dweight, dbias }) => {
                of(&present([Some(input.x), Some(grad), input.weight]), &present([Some(dx), dweight, dbias]))
            }
        }
    }
}
