//! Noting each weight that a model asks for, under the name and in the shape that mlx-lm has for it.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use ternion_plan::{DType, Error, Layout, Matrix, Projection, Result, WeightSource};

use super::writer::{Item, Tensor};
use crate::folder::{self, Prefixes};
use crate::{Architecture, Mixer, ModelConfig, lazy};

const PARTS: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];

/// Another source, whose answers it passes on and keeps.
pub struct Gatherer<'a> {
    source: &'a dyn WeightSource,
    prefixes: Prefixes,
    has_experts: bool,
    /// Whether norms stay less one, and convolutions as PyTorch has them. From those mlx-lm knows to add the one in
    /// Qwen3.5. Adding it here takes f32 to be exact, and mlx-lm would then run the whole model in f32.
    centred_norms: bool,
    /// That of the embedding, which is asked for first.
    float: Cell<DType>,
    items: RefCell<Vec<Item>>,
}

impl<'a> Gatherer<'a> {
    pub fn new(config: &ModelConfig, source: &'a dyn WeightSource) -> Self {
        let is_nested = super::config::is_nested(config.architecture);
        let prefixes = match config.architecture == Architecture::Mamba2 {
            true => folder::MAMBA,
            false if is_nested => folder::NESTED_BY_MLX,
            false => &[],
        };
        Self {
            source,
            prefixes,
            has_experts: config.experts.count > 0,
            centred_norms: is_nested && config.layers.iter().any(|layer| layer.mixer == Mixer::Recurrence),
            float: Cell::new(DType::F32),
            items: RefCell::default(),
        }
    }

    pub fn finish(self) -> Vec<Item> {
        self.items.into_inner()
    }

    fn keep_matrix(&self, module: &str, axes: &[usize], matrix: &Matrix) -> Result<()> {
        let item = Item::module(&folder::spell(self.prefixes, module), axes, matrix.clone());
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
        let tensors = vec![Tensor { name: folder::spell(self.prefixes, name), dtype, shape: shape.into() }];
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

    fn router(&self, module: &str, rows: usize, cols: usize) -> Result<Matrix> {
        let matrix = self.source.router(module, rows, cols)?;
        self.keep_matrix(module, &[rows], &matrix).map(|()| matrix)
    }

    fn feed_forward(&self, block: &str, hidden: usize, inner: usize, biased: bool) -> Result<[Projection; 3]> {
        let parts = self.source.feed_forward(block, hidden, inner, biased)?;
        // Granite's block stays in two matrices beside experts. Without them it is an ordinary one.
        if block.ends_with(".shared_mlp") && self.has_experts {
            let [gate, up, down] = &parts;
            if gate.matrix.layout != up.matrix.layout {
                return Err(Error::Weights(format!("the gate and up projections of `{block}` differ in type")));
            }
            self.keep_projection(&format!("{block}.input_linear"), &join(gate, up))?;
            self.keep_projection(&format!("{block}.output_linear"), down)?;
        } else {
            for (name, part) in PARTS.iter().zip(&parts) {
                self.keep_projection(&format!("{}.{name}", block.replace(".shared_mlp", ".mlp")), part)?;
            }
        }
        Ok(parts)
    }

    fn experts(&self, block: &str, count: usize, hidden: usize, inner: usize) -> Result<[Matrix; 3]> {
        let stacks = self.source.experts(block, count, hidden, inner)?;
        for (name, stack) in PARTS.iter().zip(&stacks) {
            self.keep_matrix(&format!("{block}.switch_mlp.{name}"), &[count, stack.rows], stack)?;
        }
        Ok(stacks)
    }

    fn convolution(&self, module: &str, channels: usize, taps: usize) -> Result<Vec<f32>> {
        let weights = self.source.convolution(module, channels, taps)?;
        let shape = if self.centred_norms { [channels, 1, taps] } else { [channels, taps, 1] };
        self.keep_floats(&format!("{module}.weight"), &shape, &weights);
        Ok(weights)
    }

    fn vector(&self, name: &str, len: usize) -> Result<Vec<f32>> {
        let numbers = self.source.vector(name, len)?;
        let centre = if self.centred_norms && folder::is_centred_norm(name) { 1.0 } else { 0.0 };
        self.keep_floats(name, &[len], &numbers.iter().map(|number| number - centre).collect::<Vec<_>>());
        Ok(numbers)
    }
}
