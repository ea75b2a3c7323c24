//! Declares one op's operands and runs it.

use std::sync::Arc;

use bytemuck::{Pod, cast_slice};
use ternion_cpu::CpuBackend;
use ternion_plan::{
    Activation, Address, Affine, Attention, BLOCK_TOKENS, Backend, Batch, Cache, CachePool, Convolution, DType,
    FusedOp, Graph, Layout, Matrix, Moe, Norm, Op, Program, Result, Role, Routing, RowClass, Rows, Rule, Scan,
    ScanShape, Segment, SharedExpert, Sizes, State, Store, TernaryScale, Value, Weight, fallback,
};

pub const TERNARY: Layout = Layout::Ternary(TernaryScale { value: 1.0, inverted: false });

pub const fn affine(bits: usize) -> Layout {
    Layout::Affine(Affine::plain(bits, 64, DType::F16))
}

#[derive(Default)]
pub struct Rig {
    pub sizes: Sizes,
    graph: Graph,
    contents: Vec<(Value, Vec<u8>)>,
    random_state: u64,
}

impl Rig {
    pub fn new(tokens: usize) -> Self {
        Self { sizes: Sizes { tokens, outputs: tokens, ..Sizes::default() }, ..Self::default() }
    }

    pub fn seeded(tokens: usize, seed: u64) -> Self {
        Self { random_state: seed, ..Self::new(tokens) }
    }

    pub fn below(&mut self, bound: usize) -> usize {
        self.random_state = self.random_state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.random_state >> 33) as usize % bound
    }

    fn numbers(&mut self, count: usize, dtype: DType) -> Vec<u8> {
        dtype.encode(&(0..count).map(|_| self.below(2001) as f64 / 1000.0 - 1.0).collect::<Vec<_>>())
    }

    /// A value that starts as zeros.
    pub fn value(&mut self, rows: Rows, width: usize, dtype: DType) -> Value {
        self.graph.value(Role::Kept, rows, width, dtype)
    }

    pub fn set<T: Pod>(&mut self, value: Value, elements: &[T]) -> Value {
        self.contents.push((value, cast_slice(elements).to_vec()));
        value
    }

    pub fn indices(&mut self, rows: Rows, width: usize, indices: &[u32]) -> Value {
        let value = self.value(rows, width, DType::U32);
        self.set(value, indices)
    }

    pub fn random(&mut self, rows: Rows, width: usize, dtype: DType) -> Value {
        let value = self.value(rows, width, dtype);
        let bytes = self.numbers(self.sizes.rows(value) * width, dtype);
        self.set(value, &bytes)
    }

    pub fn input(&mut self, width: usize) -> Value {
        self.random(Rows::Tokens, width, DType::F32)
    }

    pub fn vector(&mut self, width: usize) -> Value {
        self.random(Rows::One, width, DType::F32)
    }

    pub fn output(&mut self, width: usize) -> Value {
        self.value(Rows::Tokens, width, DType::F32)
    }

    pub fn packed(&mut self, rows: usize, cols: usize, layout: Layout, bytes: Vec<u8>) -> Weight {
        self.graph.weight(Matrix::new(rows, cols, layout, Arc::new(bytes)))
    }

    pub fn matrix(&mut self, rows: usize, cols: usize, layout: Layout) -> Weight {
        self.stack(1, rows, cols, layout)
    }

    pub fn stack(&mut self, experts: usize, rows: usize, cols: usize, layout: Layout) -> Weight {
        let bytes = match layout {
            Layout::Dense(dtype) => self.numbers(experts * rows * cols, dtype),
            Layout::Ternary(_) => {
                let byte = |_| (0..4).fold(0, |byte, _| byte << 2 | self.below(3) as u8);
                (0..layout.bytes(rows, cols)).map(byte).collect()
            }
            Layout::Fp8(fp8) => {
                let row = |_| {
                    let codes = Vec::from_iter((0..cols).map(|_| (self.below(0x7f) + 0x80 * self.below(2)) as u8));
                    [codes, self.numbers(fp8.scales(cols), DType::F32)].concat()
                };
                (0..experts * rows).flat_map(row).collect()
            }
            Layout::Affine(affine) => {
                let row = |_| {
                    let [code_bytes, .., factor_bytes] = affine.row_parts(cols);
                    let [codes, mut factors] =
                        [code_bytes, factor_bytes].map(|len| Vec::from_iter((0..len).map(|_| self.below(256) as u8)));
                    if let Some(words) = affine.record_words() {
                        // Random bytes would give scales that overflow.
                        for record in factors.chunks_mut(if affine.form.has_paired_scales() { 2 } else { 4 * words }) {
                            record[..affine.scales.size()].copy_from_slice(&self.numbers(1, affine.scales));
                        }
                        return [codes, factors].concat();
                    }
                    [codes, self.numbers(2 * (cols / affine.span()), affine.scales), factors].concat()
                };
                (0..experts * rows).flat_map(row).collect()
            }
        };
        self.graph.weight(Matrix { experts, rows, cols, layout, data: Arc::new(bytes) })
    }

    /// A mixture of 3 of 7 experts, with everything merged around it.
    pub fn moe(&mut self, layout: Layout) -> Moe {
        let experts = 7;
        let count = 3;
        let width = 320;
        let inner = 192;
        let [x, logits, product, gate, residual] = [width, experts, width, 1, width].map(|width| self.input(width));
        let chosen = self.value(Rows::Tokens, count, DType::U32);
        let shares = self.output(count);
        Moe {
            x,
            norm: Some(Norm { weight: self.vector(width), eps: 1e-5 }),
            routing: Routing::softmax(logits, false, chosen, shares),
            gate: Some(Segment { weight: self.stack(experts, inner, width, layout), bias: None }),
            up: Segment { weight: self.stack(experts, inner, width, layout).scaled(0.3), bias: None },
            // Small enough that rounding the addends in another order would show.
            down: Segment { weight: self.stack(experts, width, inner, layout).scaled(1e-4), bias: None },
            activation: Activation::Silu,
            shared: Some(SharedExpert { product, gate: Some(gate) }),
            residual: Some(residual),
            hidden: self.output(count * inner),
            products: self.output(count * width),
            out: self.output(width),
        }
    }

    /// The convolution and both scans, for sequences with these spans and slots. There are three slots.
    pub fn recurrences(&mut self, spans: &[[u32; 2]], slots: &[[u32; 2]]) -> Vec<Op> {
        (self.sizes.sequences, self.sizes.slots) = (spans.len(), 3);
        let shape @ ScanShape { heads, key_dim, value_dim, .. } =
            ScanShape { heads: 6, key_heads: 2, key_dim: 64, value_dim: 56, alternating: false };
        let [spans, slots] = [spans, slots].map(|pairs| self.indices(Rows::Sequences, 2, pairs.as_flattened()));
        let x = self.input(shape.input_width());
        let [window, state] = [3 * x.width, heads * value_dim * key_dim].map(|width| State {
            store: self.random(Rows::Slots, width, DType::F32),
            spans,
            slots,
        });
        let weights = self.vector(4 * x.width);
        let bias = Some(self.vector(x.width));
        let out = self.output(x.width);
        let convolution =
            FusedOp::Convolution { convolution: Convolution { x, weights, bias, state: window, out }, has_silu: true }
                .into();

        let rates = self.value(Rows::One, heads, DType::F32);
        self.set(rates, &vec![-0.2f32; heads]);
        let steps = self.input(heads);
        let step_bias = self.vector(heads);
        let out = self.output(heads * value_dim);
        let rules = [
            Rule::Selective { skip: self.vector(heads), step_limits: [0.0, 1.0] },
            Rule::GatedDelta { beta: self.input(heads) },
        ];
        let scans =
            rules.map(|rule| FusedOp::Scan(Scan { shape, rule, x, steps, step_bias, rates, state, out }).into());
        [convolution].into_iter().chain(scans).collect()
    }

    pub fn fallback(&mut self, op: &FusedOp) -> Vec<Op> {
        fallback(&mut self.graph, op).into_iter().map(Op::Basic).collect()
    }

    /// Attention for the step's tokens as one sequence, after `cached` earlier ones.
    pub fn attention(&mut self, cached: usize) -> Attention {
        let heads = 2;
        let head_dim = 64;
        let tokens = self.sizes.tokens;
        let blocks = (cached + tokens).div_ceil(BLOCK_TOKENS);
        self.sizes = Sizes { sequences: 1, blocks: [blocks, 0], table_entries: blocks, ..self.sizes };
        let [keys, values] = [(); 2].map(|()| {
            let elements = self.random(Rows::Blocks(CachePool::Full), heads * BLOCK_TOKENS * head_dim, DType::F16);
            Store { elements, scales: None, head_dim }
        });
        let batch = Batch {
            positions: self.indices(Rows::Tokens, 1, &Vec::from_iter(cached as u32..(cached + tokens) as u32)),
            table_starts: self.value(Rows::Tokens, 1, DType::U32),
            spans: self.indices(Rows::Sequences, 2, &[0, tokens as u32]),
            tables: self.indices(Rows::TableEntries, 1, &Vec::from_iter((0..blocks as u32).rev())),
        };
        let q = self.random(Rows::Tokens, 3 * heads * head_dim, DType::F32);
        let out = self.output(3 * heads * head_dim);
        Attention::causal(q, Cache { keys, values, heads }, batch, 0.3, out)
    }

    /// Runs `op` on the first `tokens` tokens, and returns the words of its first output.
    pub fn run(&self, backend: &mut CpuBackend, op: &(impl Clone + Into<Op>), tokens: usize) -> Result<Vec<u32>> {
        let op: Op = op.clone().into();
        self.run_all(backend, std::slice::from_ref(&op), tokens, op.operands().writes[0])
    }

    /// Like [`Self::run`], for several ops and any of their outputs.
    pub fn run_all(&self, backend: &mut CpuBackend, ops: &[Op], tokens: usize, out: Value) -> Result<Vec<u32>> {
        backend.clear()?;
        backend.load(self.graph.matrices())?;
        let mut addresses = Vec::new();
        for &(value, _) in self.graph.values() {
            addresses.push(Some(Address { buffer: backend.allocate(self.sizes.bytes(value))?, offset: 0 }));
        }
        let program =
            Program { ops, class: RowClass::of(tokens), capacity: self.sizes, addresses: &addresses, workspace: None };
        for (value, bytes) in &self.contents {
            backend.write(program.address(*value), bytes)?;
        }
        let handle = backend.compile(&program)?;
        let sizes = Sizes { tokens, ..self.sizes };
        backend.run(handle, sizes)?;
        let mut words = vec![0; sizes.bytes(out) as usize / 4];
        backend.read(program.address(out), bytemuck::cast_slice_mut(&mut words))?;
        Ok(words)
    }
}
