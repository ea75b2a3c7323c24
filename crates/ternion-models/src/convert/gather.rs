//! Noting each weight that a model asks for, under the name and in the shape that mlx-lm has for it.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use ternion_formats::folder::{MLX_LATENT_MAPS, PARTS, shard_name};
use ternion_formats::lazy;
use ternion_formats::write::{Item, Tensor};
use ternion_plan::{
    DType, Error, ExpertShape, ExpertStacks, LatentShape, Layout, Matrix, Projection, Result, Stack, WeightSource,
};

use super::Export;

/// Another source, whose answers it passes on and keeps.
pub struct Gatherer<'a> {
    source: &'a dyn WeightSource,
    export: &'a Export<'a>,
    /// That of the embedding, which is asked for first.
    float: Cell<DType>,
    items: RefCell<Vec<Item>>,
}

impl<'a> Gatherer<'a> {
    pub fn new(export: &'a Export<'a>, source: &'a dyn WeightSource) -> Self {
        Self { source, export, float: Cell::new(DType::F32), items: RefCell::default() }
    }

    pub fn finish(self) -> Vec<Item> {
        self.items.into_inner()
    }

    fn keep_matrix(&self, module: &str, axes: &[usize], matrix: &Matrix) -> Result<()> {
        let item = Item::module(&self.export.spell(module), axes, matrix.clone());
        let item = item.ok_or_else(|| Error::Weights(format!("`{module}` is {}, and not floats", matrix.layout)))?;
        self.items.borrow_mut().push(item);
        Ok(())
    }

    fn keep_projection(&self, module: &str, Projection { matrix, bias, .. }: &Projection) -> Result<()> {
        bias.iter().for_each(|bias| self.keep_floats(&format!("{module}.bias"), &[bias.len()], bias));
        self.keep_matrix(module, &[matrix.rows], matrix)
    }

    /// In the model's float type, unless that would round them.
    fn keep_floats(&self, name: &str, shape: &[usize], numbers: &[f32]) {
        let numbers: Vec<f64> = numbers.iter().map(|&number| number.into()).collect();
        let is_exact = |dtype: &DType| dtype.decode(&dtype.encode(&numbers)) == numbers;
        let dtype = Some(self.float.get()).filter(is_exact).unwrap_or(DType::F32);
        let matrix = Matrix::new(1, numbers.len(), Layout::Dense(dtype), Arc::new(dtype.encode(&numbers)));
        let tensors = vec![Tensor { name: self.export.spell(name), dtype, shape: shape.into() }];
        self.items.borrow_mut().push(Item { matrix, tensors });
    }
}

/// The projection that gives the outputs of `first` and then those of `second`, which is like it.
fn join(first: &Projection, second: &Projection) -> Projection {
    let Matrix { rows, cols, layout, .. } = first.matrix;
    let data = lazy::joined([first, second].map(|half| (half.matrix.data.clone(), 0..layout.bytes(rows, cols))));
    let bias = first.bias.as_deref().zip(second.bias.as_deref()).map(|(first, second)| [first, second].concat());
    Projection { matrix: Matrix::new(2 * rows, cols, layout, data), bias, ..first.clone() }
}

impl WeightSource for Gatherer<'_> {
    fn projection(&self, module: &str, rows: usize, cols: usize, biased: bool) -> Result<Projection> {
        let projection = self.source.projection(module, rows, cols, biased)?;
        self.keep_projection(module, &projection).map(|()| projection)
    }

    fn embedding(&self, module: &str, rows: usize, cols: usize) -> Result<Matrix> {
        let matrix = self.source.embedding(module, rows, cols)?;
        self.keep_matrix(module, &[rows], &matrix)?;
        // The last tensor is of floats, whether it is the weights or their biases.
        self.items.borrow().last().and_then(|item| item.tensors.last()).inspect(|last| self.float.set(last.dtype));
        Ok(matrix)
    }

    fn shards(&self, module: &str, rows: usize, cols: usize) -> Result<Vec<Matrix>> {
        let shards = self.source.shards(module, rows, cols)?;
        for (index, shard) in shards.iter().enumerate() {
            self.keep_matrix(&shard_name(module, index), &[shard.rows], shard)?;
        }
        Ok(shards)
    }

    fn router(&self, module: &str, rows: usize, cols: usize) -> Result<Matrix> {
        let matrix = self.source.router(module, rows, cols)?;
        self.keep_matrix(module, &[rows], &matrix).map(|()| matrix)
    }

    fn float_router(&self, module: &str, rows: usize, cols: usize) -> Result<Matrix> {
        let matrix = self.source.float_router(module, rows, cols)?;
        self.keep_matrix(module, &[rows], &matrix).map(|()| matrix)
    }

    fn feed_forward(&self, block: &str, hidden: usize, inner: usize, biased: bool) -> Result<[Projection; 3]> {
        let parts = self.source.feed_forward(block, hidden, inner, biased)?;
        let fused = self.export.fused(block);
        if let Some(fused) = fused.filter(|_| self.export.keeps_fused) {
            let [gate, up, down] = &parts;
            if gate.matrix.layout != up.matrix.layout {
                return Err(Error::Weights(format!("the gate and up projections of `{block}` differ in type")));
            }
            self.keep_projection(&format!("{block}.{}", fused.gate_up), &join(gate, up))?;
            self.keep_projection(&format!("{block}.{}", fused.down), down)?;
        } else {
            let block = fused.map_or(block.into(), |fused| fused.split_name(block));
            for (name, part) in PARTS.iter().zip(&parts) {
                self.keep_projection(&format!("{block}.{name}"), part)?;
            }
        }
        Ok(parts)
    }

    fn experts(&self, block: &str, shape: ExpertShape) -> Result<ExpertStacks> {
        let stacks = self.source.experts(block, shape)?;
        for (name, stack) in PARTS.iter().zip([stacks.gate.as_ref(), Some(&stacks.up), Some(&stacks.down)]) {
            let Some(Stack { matrix, biases }) = stack else { continue };
            let module = format!("{block}.switch_mlp.{name}");
            let axes = [shape.count, matrix.rows];
            biases.iter().for_each(|biases| self.keep_floats(&format!("{module}.bias"), &axes, biases));
            self.keep_matrix(&module, &axes, matrix)?;
        }
        Ok(stacks)
    }

    fn latent_maps(&self, block: &str, shape: LatentShape) -> Result<[Matrix; 2]> {
        let stacks = self.source.latent_maps(block, shape)?;
        for (name, stack) in MLX_LATENT_MAPS.iter().zip(&stacks) {
            self.keep_matrix(&format!("{block}.{name}"), &[shape.heads, stack.rows], stack)?;
        }
        Ok(stacks)
    }

    fn convolution(&self, module: &str, channels: usize, taps: usize) -> Result<Vec<f32>> {
        let weights = self.source.convolution(module, channels, taps)?;
        let shape = if self.export.has_pytorch_convolutions { [channels, 1, taps] } else { [channels, taps, 1] };
        self.keep_floats(&format!("{module}.weight"), &shape, &weights);
        Ok(weights)
    }

    fn vector(&self, name: &str, len: usize) -> Result<Vec<f32>> {
        let numbers = self.source.vector(name, len)?;
        let centre = if self.export.centred_norms.is_some_and(|is_centred| is_centred(name)) { 1.0 } else { 0.0 };
        self.keep_floats(name, &[len], &numbers.iter().map(|number| number - centre).collect::<Vec<_>>());
        Ok(numbers)
    }

    fn grid(&self, name: &str, rows: usize, cols: usize) -> Result<Vec<f32>> {
        self.source.grid(name, rows, cols).inspect(|numbers| self.keep_floats(name, &[rows, cols], numbers))
    }

    /// They follow from the config, and are not kept.
    fn longs(&self, name: &str) -> Result<Option<Vec<i64>>> {
        self.source.longs(name)
    }
}
