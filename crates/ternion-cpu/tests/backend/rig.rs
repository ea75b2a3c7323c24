//! Declares one op's operands and runs it.

use std::sync::Arc;

use bytemuck::{Pod, cast_slice};
use ternion_cpu::CpuBackend;
use ternion_plan::{
    Address, Attention, BLOCK_TOKENS, Backend, Batch, Cache, DType, Graph, Layout, Matrix, Op, Program, Result, Role,
    RowClass, Rows, Sizes, TernaryScale, Value, Weight,
};

pub const TERNARY: Layout = Layout::Ternary(TernaryScale { value: 1.0, inverted: false });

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

    pub fn output(&mut self, width: usize) -> Value {
        self.value(Rows::Tokens, width, DType::F32)
    }

    pub fn packed(&mut self, rows: usize, cols: usize, layout: Layout, bytes: Vec<u8>) -> Weight {
        self.graph.weight(Matrix { experts: 1, rows, cols, layout, data: Arc::new(bytes) })
    }

    pub fn matrix(&mut self, rows: usize, cols: usize, layout: Layout) -> Weight {
        let bytes = match layout {
            Layout::Dense(dtype) => self.numbers(rows * cols, dtype),
            Layout::Ternary(_) | Layout::Affine(_) => {
                let byte = |_| (0..4).fold(0, |byte, _| byte << 2 | self.below(3) as u8);
                (0..layout.bytes(rows, cols)).map(byte).collect()
            }
        };
        self.packed(rows, cols, layout, bytes)
    }

    /// Attention for the step's tokens as one sequence, after `cached` earlier ones.
    pub fn attention(&mut self, cached: usize) -> Attention {
        let (heads, head_dim, tokens) = (2, 64, self.sizes.tokens);
        let blocks = (cached + tokens).div_ceil(BLOCK_TOKENS);
        (self.sizes.sequences, self.sizes.blocks, self.sizes.table_entries) = (1, blocks, blocks);
        let [keys, values] = [(); 2].map(|()| self.random(Rows::Blocks, heads * BLOCK_TOKENS * head_dim, DType::F16));
        let batch = Batch {
            positions: self.indices(Rows::Tokens, 1, &Vec::from_iter(cached as u32..(cached + tokens) as u32)),
            table_starts: self.value(Rows::Tokens, 1, DType::U32),
            spans: self.indices(Rows::Sequences, 2, &[0, tokens as u32]),
            tables: self.indices(Rows::TableEntries, 1, &Vec::from_iter((0..blocks as u32).rev())),
        };
        let (q, out) = (self.random(Rows::Tokens, 3 * heads * head_dim, DType::F32), self.output(3 * heads * head_dim));
        Attention { q, cache: Cache { keys, values, heads, head_dim }, batch, scale: 0.3, window: None, out }
    }

    /// Runs `op` on the first `tokens` tokens, and returns the words of its first output.
    pub fn run(&self, backend: &mut CpuBackend, op: &Op, tokens: usize) -> Result<Vec<u32>> {
        backend.clear()?;
        backend.load(self.graph.matrices())?;
        let mut addresses = Vec::new();
        for &(value, _) in self.graph.values() {
            addresses.push(Some(Address { buffer: backend.allocate(self.sizes.bytes(value))?, offset: 0 }));
        }
        let (ops, class) = (std::slice::from_ref(op), RowClass::of(tokens));
        let program = Program { ops, class, capacity: self.sizes, addresses: &addresses };
        for (value, bytes) in &self.contents {
            backend.write(program.address(*value), bytes)?;
        }
        let (handle, sizes, out) =
            (backend.compile(&program)?, Sizes { tokens, ..self.sizes }, op.operands().writes[0]);
        backend.run(handle, sizes)?;
        let mut words = vec![0; sizes.bytes(out) as usize / 4];
        backend.read(program.address(out), bytemuck::cast_slice_mut(&mut words))?;
        Ok(words)
    }
}
