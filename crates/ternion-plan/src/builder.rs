//! The builder, on which a model records its forward pass once, and the plan that results.

use std::mem::take;

use crate::{
    Activation, Attention, BLOCK_TOKENS, Batch, Cache, DType, Finish, Graph, Incoming, InputPrecision, Layout, Linear,
    Matrix, Norm, Op, Operator, Projection, Role, Rows, SamplingRow, Segment, Value, Weight,
};

/// The parts of a plan that are submitted separately.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// From tokens to hidden states, filling the cache.
    Body,
    /// From the hidden states of the output rows to their logits.
    Head,
    /// From logits to tokens.
    Sample,
    /// From logits to the log-probabilities of given tokens, and the best guesses.
    Score,
}

impl Stage {
    /// Every stage, in order.
    pub const ALL: [Self; 4] = [Self::Body, Self::Head, Self::Sample, Self::Score];
}

/// The values through which the host talks to a plan.
#[derive(Clone, Copy)]
pub struct Ports {
    /// In: the step's token ids.
    pub tokens: Value,
    /// In: where they lie.
    pub batch: Batch,
    /// In: the tokens of the step whose logits are wanted.
    pub output_rows: Value,
    /// In: a [`SamplingRow`] for each output.
    pub settings: Value,
    /// In: the token to score for each output.
    pub targets: Value,
    /// Out: each output's sampled token.
    pub sampled: Value,
    /// Out: each target's log-probability.
    pub logprobs: Value,
    /// Out: each output's most probable token.
    pub top_tokens: Value,
}

/// A model's forward pass, for any device and any batch.
#[derive(Clone)]
pub struct Plan {
    /// Its operands.
    pub graph: Graph,
    /// Its inputs and outputs.
    pub ports: Ports,
    /// The ops of each of [`Stage::ALL`].
    pub stages: [Vec<Op>; 4],
    /// The width of the logits.
    pub vocabulary: usize,
}

/// Records ops. Operands that do not fit together are a bug in the model's definition, and panic.
pub struct Builder {
    graph: Graph,
    ports: Ports,
    body: Vec<Op>,
    ops: Vec<Op>,
}

/// A projection whose weights belong to the plan, so that it can be applied any number of times.
#[derive(Clone, Copy)]
pub struct Layer {
    segment: Segment,
    precision: InputPrecision,
}

impl Layer {
    /// The output head that shares an embedding table.
    pub fn tied(table: Weight) -> Self {
        Self { segment: Segment { weight: table, bias: None }, precision: InputPrecision::Float }
    }

    fn shares_kernel_with(&self, other: &Self) -> bool {
        let layouts = (self.segment.weight.layout, other.segment.weight.layout);
        let alike = layouts.0 == layouts.1 || matches!(layouts, (Layout::Ternary(_), Layout::Ternary(_)));
        alike && self.precision == other.precision
    }
}

impl Default for Builder {
    fn default() -> Self {
        let mut graph = Graph::default();
        let mut words = |rows, width| graph.value(Role::Kept, rows, width, DType::U32);
        let ports = Ports {
            tokens: words(Rows::Tokens, 1),
            batch: Batch {
                positions: words(Rows::Tokens, 1),
                table_starts: words(Rows::Tokens, 1),
                spans: words(Rows::Sequences, 2),
                tables: words(Rows::TableEntries, 1),
            },
            output_rows: words(Rows::Outputs, 1),
            settings: words(Rows::Outputs, SamplingRow::WORDS),
            targets: words(Rows::Outputs, 1),
            sampled: words(Rows::Outputs, 1),
            top_tokens: words(Rows::Outputs, 1),
            logprobs: graph.value(Role::Kept, Rows::Outputs, 1, DType::F32),
        };
        Self { graph, ports, body: Vec::new(), ops: Vec::new() }
    }
}

impl Builder {
    /// Adds an embedding table to the plan.
    pub fn table(&mut self, matrix: Matrix) -> Weight {
        self.graph.weight(matrix)
    }

    /// Adds a projection to the plan.
    pub fn layer(&mut self, projection: Projection) -> Layer {
        let bias = projection.bias.map(|bias| self.graph.constant(bias));
        Layer {
            segment: Segment { weight: self.graph.weight(projection.matrix), bias },
            precision: projection.precision,
        }
    }

    /// Adds a norm's weights to the plan.
    pub fn norm(&mut self, weight: Vec<f32>, eps: f32) -> Norm {
        Norm { weight: self.graph.constant(weight), eps }
    }

    /// The embeddings of the step's tokens.
    pub fn embed(&mut self, table: Weight) -> Value {
        let Ports { tokens, sampled, .. } = self.ports;
        self.record(tokens, table.cols, |out| Op::Embed { table, tokens, sampled, out })
    }

    /// The cosines and sines of the step's positions at these frequencies, in radians a position.
    pub fn rotations(&mut self, frequencies: Vec<f32>) -> Value {
        let (positions, frequencies) = (self.ports.batch.positions, self.graph.constant(frequencies));
        self.record(positions, 2 * frequencies.width, |out| Op::Rotations { positions, frequencies, out })
    }

    /// `x`, normalized.
    pub fn rms_norm(&mut self, x: Value, norm: Norm) -> Value {
        assert_eq!(x.width, norm.weight.width);
        self.record(x, x.width, |out| Op::RmsNorm { x, norm, out })
    }

    /// `a + b`.
    pub fn add(&mut self, a: Value, b: Value) -> Value {
        assert_eq!((a.rows, a.width), (b.rows, b.width));
        self.record(a, a.width, |out| Op::Binary { operator: Operator::Add, a, b, out })
    }

    /// `activation(gate) * up`.
    pub fn gate(&mut self, activation: Activation, gate: Value, up: Value) -> Value {
        assert_eq!((gate.rows, gate.width), (up.rows, up.width));
        self.record(gate, gate.width, |out| Op::Gate { activation, gate, up, out })
    }

    /// Applies each of `layers` to `x`.
    pub fn project<const N: usize>(&mut self, x: Value, layers: [Layer; N]) -> [Value; N] {
        assert!(layers.iter().all(|layer| layer.segment.weight.cols == x.width));
        let outs = layers.map(|layer| self.graph.scratch(x, layer.segment.weight.rows));
        let mut unclaimed = outs.into_iter();
        for group in layers.chunk_by(Layer::shares_kernel_with).flat_map(|alike| alike.chunks(Linear::MAX_SEGMENTS)) {
            let segments = group.iter().map(|layer| layer.segment).collect();
            let finish = Finish::Store(unclaimed.by_ref().take(group.len()).collect());
            self.ops.push(Op::Linear(Linear { x, norm: None, precision: group[0].precision, segments, finish }));
        }
        outs
    }

    /// Causal attention with RoPE, over a cache of its own. A head is as wide as `rotations`.
    pub fn attention(&mut self, [q, k, v]: [Value; 3], rotations: Value, scale: f32) -> Value {
        let (batch, head_dim) = (self.ports.batch, rotations.width);
        assert!(k.width == v.width && k.width.is_multiple_of(head_dim) && q.width.is_multiple_of(k.width));
        let [keys, values] =
            [(); 2].map(|()| self.graph.value(Role::Kept, Rows::Blocks, BLOCK_TOKENS * k.width, DType::F16));
        let (cache, incoming) =
            (Cache { keys, values, heads: k.width / head_dim, head_dim }, Incoming { k, v, rotations });
        let q = self.record(q, q.width, |out| Op::RopeAppend { q, incoming, cache, batch, out });
        self.record(q, q.width, |out| Op::Attention {
            attention: Attention { q, cache, batch, scale, out },
            incoming: None,
        })
    }

    /// Ends the body, and gives the rows of `x` whose logits are wanted.
    pub fn outputs(&mut self, x: Value) -> Value {
        self.graph.keep(x);
        self.body = take(&mut self.ops);
        let indices = self.ports.output_rows;
        self.record(indices, x.width, |out| Op::Gather { x, indices, out })
    }

    /// Ends the head.
    pub fn finish(mut self, logits: Value) -> Plan {
        assert_eq!(logits.rows, Rows::Outputs);
        self.graph.keep(logits);
        let Ports { settings, targets, sampled, logprobs, top_tokens, .. } = self.ports;
        let sample = vec![Op::Sample { logits, settings, out: sampled }];
        let score = vec![Op::LogProb { logits, targets, out: logprobs }, Op::ArgMax { x: logits, out: top_tokens }];
        let stages = [self.body, self.ops, sample, score];
        Plan { graph: self.graph, ports: self.ports, stages, vocabulary: logits.width }
    }

    fn record(&mut self, rows_of: Value, width: usize, op: impl FnOnce(Value) -> Op) -> Value {
        let out = self.graph.scratch(rows_of, width);
        self.ops.push(op(out));
        out
    }
}
