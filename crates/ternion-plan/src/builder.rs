//! The builder, on which a model records its forward pass once.

use std::mem::take;

use crate::{
    Activation, Attention, BLOCK_TOKENS, Batch, Cache, Convolution, DType, Finish, Graph, Incoming, InputPrecision,
    Layout, Linear, LogProb, Mask, Matrix, Moe, Norm, Op, Operator, Penalize, PenaltyRow, Plan, Ports, Projection,
    Query, Role, Routing, Rows, Rule, SamplingRow, Scan, ScanShape, ScreenedHead, Segment, SharedExpert, State,
    TokenRecord, Value, Weight,
};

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
    norm: Option<Norm>,
}

impl Layer {
    /// The output head that shares an embedding table.
    pub fn tied(table: Weight) -> Self {
        Self { segment: Segment { weight: table, bias: None }, precision: InputPrecision::Float, norm: None }
    }

    fn shares_kernel_with(&self, other: &Self) -> bool {
        self.segment.weight.layout.is_like(other.segment.weight.layout)
            && (self.precision, self.norm) == (other.precision, other.norm)
    }
}

/// How one layer attends. See [`Attention`] and [`Incoming`].
#[derive(Clone, Copy)]
pub struct Attending {
    /// Elements in a head.
    pub head_dim: usize,
    /// Multiplies the scores.
    pub scale: f32,
    /// The positions that a token sees, its own included.
    pub window: Option<usize>,
    /// For each head of the queries, and of the keys.
    pub norms: Option<[Norm; 2]>,
    /// From [`Builder::rotations`], and no wider than a head.
    pub rotations: Option<Value>,
}

/// One layer's routed experts, from [`Builder::matrix`]. See [`Moe`].
#[derive(Clone, Copy)]
pub struct Experts {
    /// The products that are activated.
    pub gate: Weight,
    /// The products that those multiply.
    pub up: Weight,
    /// The products back to the stream.
    pub down: Weight,
    /// The gate's nonlinearity.
    pub activation: Activation,
    /// How many a token takes.
    pub per_token: usize,
    /// Whether their shares add up to one.
    pub renormalize: bool,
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
            slots: words(Rows::Sequences, 2),
            output_rows: words(Rows::Outputs, 1),
            settings: words(Rows::Outputs, SamplingRow::WORDS),
            penalties: words(Rows::Outputs, PenaltyRow::WORDS),
            records: words(Rows::Records, TokenRecord::WORDS),
            queries: words(Rows::Outputs, Query::WORDS),
            sampled: words(Rows::Outputs, 1),
            top_tokens: words(Rows::Outputs, Query::MAX_TOP),
            logprobs: graph.value(Role::Kept, Rows::Outputs, 1 + Query::MAX_TOP, DType::F32),
        };
        Self { graph, ports, body: Vec::new(), ops: Vec::new() }
    }
}

impl Builder {
    /// For a second model that takes turns with `first` on one device. Its plan has the same ports, and its graph has
    /// the values and the matrices of both.
    pub fn beside(first: &Plan) -> Self {
        Self { graph: first.graph.clone(), ports: first.ports, body: Vec::new(), ops: Vec::new() }
    }

    /// Adds a vector to the plan.
    pub fn vector(&mut self, numbers: Vec<f32>) -> Value {
        self.graph.constant(numbers)
    }

    /// Adds an embedding table, or a stack of experts, to the plan.
    pub fn matrix(&mut self, matrix: Matrix) -> Weight {
        self.graph.weight(matrix)
    }

    /// Adds a projection to the plan, with its result multiplied by `factor`.
    pub fn layer(&mut self, projection: Projection, factor: f32) -> Layer {
        let bias = projection.bias.map(|bias| self.vector(bias.iter().map(|element| element * factor).collect()));
        Layer {
            segment: Segment { weight: self.graph.weight(projection.matrix).scaled(factor), bias },
            precision: projection.precision,
            norm: projection.norm.map(|norm| self.norm(norm.weight, norm.eps)),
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

    /// The cosines and sines of the step's positions at these frequencies, in radians a position, times `magnitude`.
    pub fn rotations(&mut self, frequencies: Vec<f32>, magnitude: f32) -> Value {
        let (positions, frequencies) = (self.ports.batch.positions, self.graph.constant(frequencies));
        self.record(positions, 2 * frequencies.width, |out| Op::Rotations { positions, frequencies, magnitude, out })
    }

    /// `x`, normalized: head by head, if the weight is narrower.
    pub fn rms_norm(&mut self, x: Value, norm: Norm) -> Value {
        assert!(x.width.is_multiple_of(norm.weight.width));
        self.record(x, x.width, |out| Op::RmsNorm { x, norm, out })
    }

    /// `a + b`.
    pub fn add(&mut self, a: Value, b: Value) -> Value {
        assert_eq!((a.rows, a.width), (b.rows, b.width));
        self.record(a, a.width, |out| Op::Binary { operator: Operator::Add, a, b, out })
    }

    /// Each row of `x` times `weights`, from [`Self::vector`].
    pub fn weigh(&mut self, x: Value, weights: Value) -> Value {
        assert_eq!((weights.rows, weights.width), (Rows::One, x.width));
        self.record(x, x.width, |out| Op::Binary { operator: Operator::Mul, a: x, b: weights, out })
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
            let x = group[0].norm.map_or(x, |norm| self.rms_norm(x, norm));
            let segments = group.iter().map(|layer| layer.segment).collect();
            let finish = Finish::Store(unclaimed.by_ref().take(group.len()).collect());
            self.ops.push(Op::Linear(Linear { x, norm: None, precision: group[0].precision, segments, finish }));
        }
        outs
    }

    /// Causal attention, over a cache of its own.
    pub fn attention(&mut self, [q, k, v]: [Value; 3], how: Attending) -> Value {
        let (batch, Attending { head_dim, scale, window, norms, rotations }) = (self.ports.batch, how);
        assert!(k.width == v.width && k.width.is_multiple_of(head_dim) && q.width.is_multiple_of(k.width));
        assert!(window != Some(0) && rotations.is_none_or(|rotations| rotations.width <= head_dim));
        assert!(norms.iter().flatten().all(|norm| norm.weight.width == head_dim));
        let [keys, values] =
            [(); 2].map(|()| self.graph.value(Role::Kept, Rows::Blocks, BLOCK_TOKENS * k.width, DType::F16));
        let (cache, incoming) =
            (Cache { keys, values, heads: k.width / head_dim, head_dim }, Incoming { k, v, norms, rotations });
        let q = self.record(q, q.width, |out| Op::RopeAppend { q, incoming, cache, batch, out });
        self.record(q, q.width, |out| Op::Attention {
            attention: Attention { q, cache, batch, scale, window, out },
            incoming: None,
        })
    }

    /// The mixture of the experts that `logits` ranks highest for each token of `x`.
    pub fn moe(&mut self, x: Value, logits: Value, experts: Experts, shared: Option<SharedExpert>) -> Value {
        let Experts { gate, up, down, activation, per_token, renormalize } = experts;
        assert!([gate, up, down].iter().all(|weight| weight.experts == logits.width));
        assert!([gate, up].iter().all(|weight| (weight.rows, weight.cols) == (down.cols, x.width)));
        assert!(
            logits.width <= Routing::MAX_EXPERTS && (1..=logits.width.min(Routing::MAX_CHOSEN)).contains(&per_token)
        );
        let chosen = self.graph.value(Role::Scratch, x.rows, per_token, DType::U32);
        let [shares, hidden, products] = [1, gate.rows, down.rows].map(|each| self.graph.scratch(x, per_token * each));
        let (routing, norm, residual) = (Routing { logits, renormalize, chosen, shares }, None, None);
        self.record(x, down.rows, |out| {
            Op::Moe(Moe { x, norm, routing, gate, up, down, activation, shared, residual, hidden, products, out })
        })
    }

    /// SiLU of a causal convolution of each channel, with a state of its own. `weights` is `[channel][tap]`.
    pub fn convolve(&mut self, x: Value, weights: &[f32], bias: Option<Vec<f32>>) -> Value {
        let taps = weights.len() / x.width;
        assert!(taps >= 2 && weights.len() == taps * x.width);
        let by_tap = (0..taps).flat_map(|tap| weights.iter().skip(tap).step_by(taps).copied());
        let (weights, bias) = (self.vector(by_tap.collect()), bias.map(|bias| self.vector(bias)));
        let state = self.state((taps - 1) * x.width);
        self.record(x, x.width, |out| Op::Convolution(Convolution { x, weights, bias, state, out }))
    }

    /// A [`Scan`] with a state of its own. `step_bias` and `rates` come from [`Self::vector`].
    pub fn scan(&mut self, shape: ScanShape, rule: Rule, [x, steps, step_bias, rates]: [Value; 4]) -> Value {
        let ScanShape { heads, key_heads, key_dim, value_dim, .. } = shape;
        assert!(x.width == shape.input_width() && heads.is_multiple_of(key_heads) && key_dim <= ScanShape::MAX_KEY_DIM);
        assert!([steps, step_bias, rates].iter().all(|value| value.width == heads));
        let state = self.state(heads * value_dim * key_dim);
        self.record(x, heads * value_dim, |out| Op::Scan(Scan { shape, rule, x, steps, step_bias, rates, state, out }))
    }

    /// Gives the rows of `x` whose logits are wanted. The first call ends the body.
    pub fn outputs(&mut self, x: Value) -> Value {
        if x.rows == Rows::Outputs {
            return x;
        }
        self.graph.keep(x);
        self.body = take(&mut self.ops);
        let indices = self.ports.output_rows;
        self.record(indices, x.width, |out| Op::Gather { x, indices, out })
    }

    /// Ends the head.
    pub fn finish(mut self, logits: Value) -> Plan {
        assert_eq!(logits.rows, Rows::Outputs);
        self.graph.keep(logits);
        let Ports { settings, penalties, records, queries, sampled, logprobs, top_tokens, .. } = self.ports;
        let penalize = Penalize { logits, penalties, records, sampled };
        let [choices, masks] =
            [1, Mask::words(logits.width)].map(|width| self.graph.value(Role::Kept, Rows::Outputs, width, DType::U32));
        let mask = Mask { logits, choices, masks };
        let sample = vec![Op::Sample { logits, settings, out: sampled }];
        let score = vec![Op::LogProb(LogProb { logits, queries, sampled, top_tokens, out: logprobs })];
        let mut screen = Vec::new();
        if let [before @ .., Op::Linear(product)] = &self.ops[..]
            && matches!(product.layout(), Layout::Dense(_))
        {
            let head =
                ScreenedHead { x: product.x, segment: product.segments[0], penalize, mask, settings, out: sampled };
            screen = if head.product() == *product { [before, &[Op::ScreenedHead(head)]].concat() } else { screen };
        }
        let stages = [self.body, self.ops, vec![Op::Penalize(penalize)], vec![Op::Mask(mask)], sample, score, screen];
        Plan { graph: self.graph, ports: self.ports, mask, stages, vocabulary: logits.width }
    }

    fn state(&mut self, width: usize) -> State {
        let store = self.graph.value(Role::Kept, Rows::Slots, width, DType::F32);
        State { store, spans: self.ports.batch.spans, slots: self.ports.slots }
    }

    fn record(&mut self, rows_of: Value, width: usize, op: impl FnOnce(Value) -> Op) -> Value {
        let out = self.graph.scratch(rows_of, width);
        self.ops.push(op(out));
        out
    }
}
