//! The builder, on which a model records its forward pass once.

mod adapters;
mod attention;
mod draft_head;
mod endings;
mod experts;
mod latent;
mod linear;
mod recurrent;
mod rowwise;

pub use attention::AttentionSpec;
pub use experts::{ExpertLayers, Router};
pub use linear::LinearLayer;

use crate::{
    BasicOp, Basis, BasisChange, Batch, CacheType, DType, Graph, Matrix, NgramHash, NgramTable, Op, OptionalInputs,
    PenaltyRow, Plan, Ports, Query, Role, Rows, SamplingRow, TokenRecord, Value, Weight,
};

/// Records ops. Operands that do not fit together are a bug in the model's definition, and panic.
pub struct Builder {
    graph: Graph,
    ports: Ports,
    inputs: OptionalInputs,
    ngrams: Vec<NgramTable>,
    cache_type: CacheType,
    /// False if every sequence comes whole, so that a layer's keys and values need not outlive the layer.
    keeps_caches: bool,
    /// See [`Plan::window`].
    window: Option<usize>,
    /// See [`Plan::long_from`].
    long_from: Option<usize>,
    /// See [`Plan::adapters`].
    adapters: usize,
    /// See [`Plan::cell_tokens`].
    cell_tokens: Option<usize>,
    /// The distinct bases of projections, each with its vectors in the plan.
    bases: Vec<(Basis, BasisChange)>,
    /// The distinct lists of adapters' terms.
    mixes: Vec<adapters::Mix>,
    /// False for a model that is not spread over devices.
    has_layers: bool,
    /// The port that RoPE takes its positions from.
    rope_positions: Value,
    follow: Vec<Op>,
    body: Vec<Op>,
    ops: Vec<Op>,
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
            window_table_starts: words(Rows::Tokens, 1),
            positions_by_length: words(Rows::Tokens, 2),
            adapters: words(Rows::Tokens, 1),
            output_adapters: words(Rows::Outputs, 1),
            next_tokens: words(Rows::Tokens, 1),
            next_positions: words(Rows::Tokens, 1),
            state_rows: words(Rows::Tokens, 1),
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
        Self::on(graph, ports)
    }
}

impl Builder {
    fn on(graph: Graph, ports: Ports) -> Self {
        Self {
            graph,
            ports,
            inputs: OptionalInputs::default(),
            ngrams: Vec::new(),
            cache_type: CacheType::default(),
            keeps_caches: true,
            window: None,
            long_from: None,
            adapters: 0,
            cell_tokens: None,
            bases: Vec::new(),
            mixes: Vec::new(),
            has_layers: true,
            rope_positions: ports.batch.positions,
            follow: Vec::new(),
            body: Vec::new(),
            ops: Vec::new(),
        }
    }

    /// For a second model that takes turns with `first` on its first device. Its plan has the same ports, and its graph has
    /// the values and the matrices of both.
    pub fn beside(first: &Plan) -> Self {
        Self {
            window: first.window,
            long_from: first.long_from,
            has_layers: false,
            ..Self::on(first.graph.clone(), first.ports)
        }
    }

    /// For a model that takes each sequence whole, in one step, and so has no cache.
    pub fn for_encoder() -> Self {
        Self { keeps_caches: false, ..Self::default() }
    }

    /// The same, with caches of this type.
    #[must_use]
    pub fn with_cache_type(self, cache_type: CacheType) -> Self {
        Self { cache_type, ..self }
    }

    /// The same, for a model whose tokens each choose one of so many adapters, or none.
    #[must_use]
    pub fn with_adapters(self, adapters: usize) -> Self {
        Self { adapters, ..self }
    }

    /// Says which layer the next ops and operands belong to, if any. A model is spread over devices by its layers.
    pub fn set_layer(&mut self, layer: Option<usize>) {
        self.graph.layer = layer.filter(|_| self.has_layers);
    }

    /// Adds a vector to the plan.
    pub fn vector(&mut self, numbers: Vec<f32>) -> Value {
        self.graph.constant(numbers)
    }

    /// Adds an embedding table, or a stack of experts, to the plan.
    pub fn matrix(&mut self, matrix: Matrix) -> Weight {
        self.graph.weight(matrix)
    }

    /// The embeddings of the step's tokens.
    pub fn embed(&mut self, table: Weight) -> Value {
        self.look_up(table, self.ports.tokens)
    }

    /// The rows of `table` at the step's positions.
    pub fn embed_positions(&mut self, table: Weight) -> Value {
        self.look_up(table, self.ports.batch.positions)
    }

    /// The rows of `table` at the types of the step's tokens, which the caller gives.
    pub fn embed_token_types(&mut self, table: Weight) -> Value {
        let declare = || self.graph.value(Role::Kept, Rows::Tokens, 1, DType::U32);
        let types = *self.inputs.token_types.get_or_insert_with(declare);
        self.look_up(table, types)
    }

    /// For each token, the rows that `hash` picks of the table that has these `shards`, side by side.
    pub fn embed_ngrams(&mut self, hash: NgramHash, shards: Vec<Matrix>) -> Value {
        assert!(hash.size() >= 2 && !hash.heads.is_empty() && hash.heads.len().is_multiple_of(hash.size() - 1));
        let port = self.graph.value(Role::Kept, Rows::Tokens, hash.heads.len() * shards[0].cols, DType::F32);
        self.ngrams.push(NgramTable { hash, shards, port });
        port
    }

    /// A row of so many numbers for those tokens that the caller gives one, such as an image's. The other rows may hold anything.
    pub fn given_rows(&mut self, width: usize) -> Value {
        let flags = self.graph.value(Role::Kept, Rows::Tokens, 1, DType::U32);
        let rows = self.graph.value(Role::Kept, Rows::Tokens, width, DType::F32);
        assert!(self.inputs.given_embeddings.replace([flags, rows]).is_none());
        rows
    }

    /// `x`, except that a token which has one of [`Self::given_rows`] takes its row of `replacements`.
    pub fn where_given(&mut self, x: Value, replacements: Value) -> Value {
        let [flags, _] = self.inputs.given_embeddings.expect("rows are given");
        assert_eq!((x.rows, x.width), (replacements.rows, replacements.width));
        self.record(x, x.width, |out| BasicOp::Replace { x, flags, replacements, out })
    }

    /// A row of so many numbers for each token, which the caller gives.
    pub fn patches(&mut self, width: usize) -> Value {
        let patches = self.graph.value(Role::Kept, Rows::Tokens, width, DType::F32);
        assert!(self.inputs.patches.replace(patches).is_none());
        patches
    }

    fn look_up(&mut self, table: Weight, tokens: Value) -> Value {
        let sampled = self.ports.sampled;
        self.record(tokens, table.cols, |out| BasicOp::Embed { table, tokens, sampled, out })
    }

    /// Records an op whose output has `width` columns, and the rows of `rows_of`.
    fn record<O: Into<Op>>(&mut self, rows_of: Value, width: usize, op: impl FnOnce(Value) -> O) -> Value {
        let out = self.graph.scratch(rows_of, width);
        self.ops.push(op(out).into());
        out
    }
}
