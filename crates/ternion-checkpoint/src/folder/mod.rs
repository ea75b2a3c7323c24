//! A folder of model files, as a source of named weights.

mod affine;
mod feed_forward;
mod foreign;
mod header;
mod names;
mod ternary;
mod trits;

use std::path::Path;
use std::sync::Arc;

use safetensors::Dtype;
use ternion_plan::{ByteSource, InputPrecision, Layout, Matrix, Projection, WeightSource};

use crate::config::{self, Quantization};
use crate::digest::Sources;
use crate::json::Object;
use crate::tensor::Tensor;
use crate::{Checkpoint, GenerationDefaults, ModelConfig, Result, TextFiles, Weights, adapter, file, shards};
pub use header::read_header;
use names::Tensors;
pub use names::{MAMBA, NESTED_BY_MLX, Prefixes, spell};

const EMBEDDING: &str = "model.embed_tokens";
const HEAD: &str = "lm_head";

/// A safetensors checkpoint in a layout that transformers or mlx-lm saves.
pub struct Folder {
    config: ModelConfig,
    quantization: Quantization,
    tensors: Tensors,
    /// Whether norms are stored as their weights less one.
    centred_norms: bool,
    /// Whether only the weights' shapes and layouts matter.
    is_outline: bool,
}

/// A matrix or a stack of them, as a model expects it.
#[derive(Clone, Copy)]
struct Shape {
    experts: Option<usize>,
    rows: usize,
    cols: usize,
}

impl Shape {
    fn new(rows: usize, cols: usize) -> Self {
        Self { experts: None, rows, cols }
    }

    fn dimensions(self) -> Vec<usize> {
        self.experts.into_iter().chain([self.rows, self.cols]).collect()
    }

    fn matrix(self, layout: Layout, data: Arc<dyn ByteSource>) -> Matrix {
        Matrix { experts: self.experts.unwrap_or(1), rows: self.rows, cols: self.cols, layout, data }
    }
}

impl Folder {
    pub fn open(folder: &Path) -> Result<Checkpoint> {
        adapter::check(folder)?;
        let config_file = folder.join(file::CONFIG);
        if !file::is_listed(&config_file)
            && let Some(error) = shards::other_weights(folder)
        {
            return Err(error);
        }
        let json = Object::read(&config_file)?;
        let mut config = ModelConfig::parse(&json)?;
        let quantization = Quantization::parse(&json, config.architecture)?;
        let tensors = Tensors::read(folder, config.architecture)?;
        foreign::refuse(&tensors, &quantization)?;
        config.tied_head = config.tied_head && !has_own_head(&tensors)?;
        let centred_norms = config.architecture.has_delta_rule() && !is_converted_by_mlx(&tensors);
        let weights = Self { config: config.clone(), quantization, tensors, centred_norms, is_outline: false };
        // Such a head has the embedding's floats, but rounds them.
        config.tied_head &= !weights.has_masters(HEAD)?;
        let texts = [file::CONFIG, file::TOKENIZER].into_iter().chain(file::OPTIONAL).map(|name| folder.join(name));
        let texts = texts.filter(|path| file::is_listed(path)).collect();
        Ok(Checkpoint {
            generation: GenerationDefaults::read(folder, &config::text_part(&json)?, config.architecture)?,
            text: TextFiles::read(folder)?,
            config,
            weights: Box::new(weights),
            sources: Sources { texts, weights: shards::paths(folder)? },
        })
    }

    fn linear(&self, module: &str, rows: usize, cols: usize, biased: bool) -> Result<Projection> {
        if let Some(format) = self.ternary_format(module)? {
            return self.ternary(module, Shape::new(rows, cols), biased, format);
        }
        let matrix = self.matrix(module, Shape::new(rows, cols))?;
        Ok(Projection { matrix, bias: self.bias(module, rows, biased)?, precision: InputPrecision::Float, norm: None })
    }

    /// The module under which the weights of `module` are stored. A tied table may be under either of its names.
    fn holder<'a>(&self, module: &'a str) -> &'a str {
        let is_stored = |module: &&str| self.tensors.has(&format!("{module}.weight"));
        let is_tied = self.config.tied_head && [EMBEDDING, HEAD].contains(&module);
        [module, EMBEDDING, HEAD].into_iter().filter(|_| is_tied).find(is_stored).unwrap_or(module)
    }

    /// A module's weights, in floats or affine codes.
    fn matrix(&self, module: &str, shape: Shape) -> Result<Matrix> {
        self.affine(module, shape)?.map_or_else(|| self.dense(&format!("{module}.weight"), shape), Ok)
    }

    fn dense(&self, name: &str, shape: Shape) -> Result<Matrix> {
        let tensor = self.tensors.require(name)?;
        if matches!(tensor.dtype, Dtype::U8 | Dtype::U32) {
            return Err(tensor.error("is packed, but config.json has no `quantization_config` that covers it"));
        }
        let layout = Layout::Dense(tensor.expect_float()?);
        tensor.expect_shape(&shape.dimensions())?;
        Ok(shape.matrix(layout, tensor.clone()))
    }

    fn bias(&self, module: &str, len: usize, biased: bool) -> Result<Option<Vec<f32>>> {
        biased.then(|| self.floats(&format!("{module}.bias"), &[len])).transpose()
    }

    fn floats(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        let tensor = self.tensors.require(name)?;
        tensor.expect_shape(shape)?;
        tensor.read_floats()
    }
}

/// As in transformers, a stored head that differs from the embedding overrules the configuration.
fn has_own_head(tensors: &Tensors) -> Result<bool> {
    for part in ["weight", "scales", "biases"] {
        if let [Some(head), Some(embedding)] = [HEAD, EMBEDDING].map(|module| tensors.find(&format!("{module}.{part}")))
            && !head.equals(embedding)?
        {
            return Ok(true);
        }
    }
    Ok(false)
}

/// mlx-lm adds the one to centred norms as it turns convolutions, and only its other changes show that it has.
fn is_converted_by_mlx(tensors: &Tensors) -> bool {
    match tensors.iter().find(|tensor| tensor.name.ends_with(".conv1d.weight")) {
        Some(convolution) => convolution.shape.ends_with(&[1]),
        None => {
            let signs = [".switch_mlp.", ".scales", "language_model.model."];
            tensors.iter().any(|tensor| signs.iter().any(|sign| tensor.name.contains(sign)))
        }
    }
}

/// Whether the models that store norms as their weights less one do so with this tensor.
pub fn is_centred_norm(name: &str) -> bool {
    name.ends_with("norm.weight") && !name.contains(".linear_attn.")
}

impl WeightSource for Folder {
    fn projection(&self, module: &str, rows: usize, cols: usize, biased: bool) -> ternion_plan::Result<Projection> {
        Ok(self.linear(module, rows, cols, biased)?)
    }

    fn embedding(&self, module: &str, rows: usize, cols: usize) -> ternion_plan::Result<Matrix> {
        Ok(self.matrix(self.holder(module), Shape::new(rows, cols))?)
    }

    fn router(&self, module: &str, rows: usize, cols: usize) -> ternion_plan::Result<Matrix> {
        self.expect_no_masters(module)?;
        Ok(self.matrix(module, Shape::new(rows, cols))?)
    }

    fn feed_forward(
        &self,
        block: &str,
        hidden: usize,
        inner: usize,
        biased: bool,
    ) -> ternion_plan::Result<[Projection; 3]> {
        Ok(self.dense_block(block, hidden, inner, biased)?)
    }

    fn experts(&self, block: &str, count: usize, hidden: usize, inner: usize) -> ternion_plan::Result<[Matrix; 3]> {
        Ok(self.expert_stacks(block, count, hidden, inner)?)
    }

    fn convolution(&self, module: &str, channels: usize, taps: usize) -> ternion_plan::Result<Vec<f32>> {
        // PyTorch and MLX put the axis of length one in different places, which moves no element.
        let name = format!("{module}.weight");
        let is_mlx = self.tensors.require(&name)?.shape.ends_with(&[1]);
        Ok(self.floats(&name, &if is_mlx { [channels, taps, 1] } else { [channels, 1, taps] })?)
    }

    fn vector(&self, name: &str, len: usize) -> ternion_plan::Result<Vec<f32>> {
        let mut numbers = self.floats(name, &[len])?;
        if self.centred_norms && is_centred_norm(name) {
            numbers.iter_mut().for_each(|number| *number += 1.0);
        }
        Ok(numbers)
    }
}

impl Weights for Folder {
    fn check_unused(&self) -> Result<()> {
        // Transformers saves a block of width zero, and older versions saved RoPE's frequencies.
        let has_weights = |tensor: &&Arc<Tensor>| !tensor.shape.contains(&0) && !tensor.name.ends_with(".inv_freq");
        let unused: Vec<_> = self.tensors.unused("model.layers.").filter(has_weights).collect();
        if let Some(first) = unused.iter().map(|tensor| &tensor.name).min() {
            let count = unused.len();
            tracing::warn!("config.json leaves {count} of the tensors unused, such as `{first}`; does it match them?");
        }
        Ok(())
    }

    fn outline(&mut self) {
        self.is_outline = true;
    }
}
