//! A folder of model files, as a source of named weights.

mod affine;
mod experts;
mod feed_forward;
mod foreign;
mod fp8;
mod header;
mod integers;
mod microscaled;
mod names;
mod sharded;
mod ternary;
mod trits;

use std::fmt::Display;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use safetensors::Dtype;
use ternion_plan::{
    Basis, ByteSource, ExpertShape, ExpertStacks, LatentShape, Layout, Matrix, Projection, WeightSource,
};

use crate::json::Object;
use crate::packing::{OTHER_RELEASES, Quantization};
use crate::tensor::Tensor;
use crate::transpose::transpose;
use crate::{Error, Result, Weights, adapter, file, shards, write};
pub use feed_forward::PARTS;
pub use header::read_header;
pub use names::{CentredNorms, FusedFeedForward, NESTED_BY_MLX, Prefixes, TensorMap, Tensors, spell};
pub use sharded::shard_name;

const EMBEDDING: &str = "model.embed_tokens";
const HEAD: &str = "lm_head";
/// What a module's matrix is called: as floats or most codes, by AWQ and GPTQ, and by compressed-tensors.
const MATRIX_PARTS: [&str; 3] = ["weight", "qweight", "weight_packed"];

/// A safetensors checkpoint in a layout that transformers or mlx-lm saves.
pub struct Folder {
    config: Config,
    tensors: Tensors,
    /// Picks out the tensors that are stored as their weights less one.
    is_centred: Option<fn(&str) -> bool>,
    /// Whether a draft head's norms are, once that has been looked into.
    has_centred_head: OnceLock<bool>,
    /// Whether only the weights' shapes and layouts matter.
    is_outline: bool,
}

/// What finding a model's weights takes from its family and its `config.json`.
pub struct Config {
    /// How the tensors are named.
    pub map: &'static TensorMap,
    /// How they are packed.
    pub quantization: Quantization,
    /// The width of the residual stream, which most matrices read.
    pub hidden_size: usize,
    /// Whether the embedding is said to be the head too.
    pub tied_head: bool,
}

/// What mlx-lm calls the two of [`WeightSource::latent_maps`].
pub const MLX_LATENT_MAPS: [&str; 2] = ["embed_q", "unembed_out"];

/// Reads a folder's `config.json`, or explains what the folder holds instead.
pub fn read_config(folder: &Path) -> Result<Object> {
    adapter::check(folder)?;
    let path = folder.join(file::CONFIG);
    if !file::is_listed(&path)
        && let Some(error) = shards::other_weights(folder)
    {
        return Err(error);
    }
    Object::read(&path)
}

/// A matrix or a stack of them, as a model expects it.
#[derive(Clone, Copy)]
struct StackShape {
    experts: Option<usize>,
    rows: usize,
    cols: usize,
}

impl StackShape {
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
    /// Reads the headers of the weights.
    pub fn open(folder: &Path, mut config: Config) -> Result<Self> {
        let tensors = Tensors::read(folder, config.map)?;
        foreign::refuse(&tensors, &config.quantization)?;
        config.tied_head = config.tied_head && !has_own_head(&tensors)?;
        let is_centred = config.map.centred_norms.filter(|norms| (norms.are_in)(&tensors)).map(|norms| norms.is_one);
        Ok(Self { config, tensors, is_centred, has_centred_head: OnceLock::new(), is_outline: false })
    }

    /// Whether the embedding really is the head. A head of master weights has the embedding's floats, but rounds them.
    pub fn has_tied_head(&self) -> Result<bool> {
        Ok(!self.has_masters(HEAD)? && self.config.tied_head)
    }

    /// The same files, for another part of the model. Only the tensors that `belongs` picks by their names are kept.
    #[must_use]
    pub fn part(&self, config: Config, belongs: impl Fn(&str) -> bool) -> Self {
        let tensors = self.tensors.part(config.map, belongs);
        Self { config, tensors, is_centred: None, has_centred_head: OnceLock::new(), is_outline: false }
    }

    /// The tensors that have been asked for, to be written as they are, under the names that `rename` gives.
    pub fn used_items(&self, rename: impl Fn(&str) -> String) -> Result<Vec<write::Item>> {
        let mut used = Vec::from_iter(self.tensors.used());
        used.sort_by_key(|tensor| &tensor.name);
        let item = |stored: &Arc<Tensor>| {
            let tensor = write::Tensor {
                name: rename(&stored.name),
                dtype: stored.expect_float()?,
                shape: stored.shape.clone(),
            };
            Ok(write::Item { matrix: stored.in_rows(tensor.dtype), tensors: vec![tensor] })
        };
        used.into_iter().map(item).collect()
    }

    fn linear(&self, module: &str, rows: usize, cols: usize, biased: bool) -> Result<Projection> {
        if let Some(format) = self.ternary_format(module)? {
            return self.ternary(module, StackShape::new(rows, cols), biased, format);
        }
        let (matrix, basis) = self.matrix_and_basis(module, StackShape::new(rows, cols))?;
        Ok(Projection { basis, ..Projection::new(matrix, self.bias(module, rows, biased)?) })
    }

    /// Whether `module` has a matrix, in any format.
    fn has_matrix(&self, module: &str) -> bool {
        MATRIX_PARTS.iter().any(|part| self.tensors.has(&format!("{module}.{part}")))
    }

    /// `problem` continues a sentence that starts with the name of the module's matrix.
    fn refuse(&self, module: &str, problem: impl Display) -> Error {
        let tensor = MATRIX_PARTS.iter().find_map(|part| self.tensors.find(&format!("{module}.{part}")));
        tensor.map_or_else(|| self.tensors.error(format_args!("`{module}` {problem}")), |it| it.error(&problem))
    }

    /// The Hadamard rotation of the module's input, if config.json lists one.
    fn rotation(&self, module: &str, cols: usize) -> Result<Option<Basis>> {
        let name = format!("{module}.signs");
        let Some(&block) = self.config.quantization.rotations.get(module) else {
            let unlisted =
                self.tensors.find(&name).map(|it| it.error("is for a rotation that config.json does not list"));
            return unlisted.map_or(Ok(None), Err);
        };
        let tensor = self.tensors.require(&name)?;
        let signs = self.floats(&name, &[cols])?;
        if !Basis::suits(block, cols) {
            return Err(
                tensor.error(format_args!("is for blocks of {block}, which {cols} columns cannot be rotated in"))
            );
        }
        if !self.is_outline && signs.iter().any(|sign| sign.abs() != 1.0) {
            return Err(tensor.error("has other numbers than 1 and -1"));
        }
        Ok(Some(Basis { order: None, signs: Some(signs), block }))
    }

    /// The module under which the weights of `module` are stored. A tied table may be under either of its names.
    fn holder<'a>(&self, module: &'a str) -> &'a str {
        let is_stored = |module: &&str| self.has_matrix(module);
        let is_tied = self.config.tied_head && [EMBEDDING, HEAD].contains(&module);
        [module, EMBEDDING, HEAD].into_iter().filter(|_| is_tied).find(is_stored).unwrap_or(module)
    }

    /// The weights of a module that takes its input as it is.
    fn matrix(&self, module: &str, shape: StackShape) -> Result<Matrix> {
        match self.matrix_and_basis(module, shape)? {
            (matrix, None) => Ok(matrix),
            (_, Some(_)) => Err(self.refuse(
                module,
                format_args!(
                    "has act-order or a rotation, which experts, routers and `kv_b_proj` may not; {OTHER_RELEASES}"
                ),
            )),
        }
    }

    /// A module's weights, in floats, FP8 or affine codes, and the basis that they expect their input in.
    fn matrix_and_basis(&self, module: &str, shape: StackShape) -> Result<(Matrix, Option<Basis>)> {
        if let Some(matrix) = self.microscaled(module, shape)? {
            return Ok((matrix, self.rotation(module, shape.cols)?));
        }
        if shape.experts.is_none()
            && let Some(found) = self.integers(module, shape)?
        {
            return Ok(found);
        }
        let name = format!("{module}.weight");
        let matrix = match self.affine(module, shape)? {
            Some(matrix) => matrix,
            None if self.tensors.is_transposed(module) => {
                transpose(self.dense(&name, StackShape::new(shape.cols, shape.rows))?)
            }
            None => self.floats_or_fp8(&name, shape)?,
        };
        Ok((matrix, self.rotation(module, shape.cols)?))
    }

    fn floats_or_fp8(&self, name: &str, shape: StackShape) -> Result<Matrix> {
        let tensor = self.tensors.require(name)?;
        if tensor.dtype != Dtype::F8_E4M3 {
            return self.dense(name, shape);
        }
        tensor.expect_shape(&shape.dimensions())?;
        self.fp8(name, tensor, shape)
    }

    fn dense(&self, name: &str, shape: StackShape) -> Result<Matrix> {
        let tensor = self.tensors.require(name)?;
        if matches!(tensor.dtype, Dtype::U8 | Dtype::U32) {
            return Err(tensor.error("is packed, but config.json has no `quantization_config` that covers it"));
        }
        let layout = Layout::Dense(tensor.expect_float()?);
        tensor.expect_shape(&shape.dimensions())?;
        Ok(shape.matrix(layout, tensor.clone()))
    }

    /// Some converters add the one to a model's norms, and not to those of its draft head. Only their sizes show that.
    fn is_of_centred_head(&self, name: &str) -> Result<bool> {
        let is_one = name.starts_with("mtp.") && self.config.map.centred_norms.is_some_and(|it| (it.is_one)(name));
        let Some(witness) = self.tensors.find("mtp.layers.0.input_layernorm.weight").filter(|_| is_one) else {
            return Ok(false);
        };
        if let Some(&is_centred) = self.has_centred_head.get() {
            return Ok(is_centred);
        }
        witness.expect_shape(&[self.config.hidden_size])?;
        let sum: f32 = witness.read_floats()?.iter().sum();
        Ok(*self.has_centred_head.get_or_init(|| sum < 0.5 * self.config.hidden_size as f32))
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
    let kind = |module| MATRIX_PARTS.into_iter().find(|part| tensors.has(&format!("{module}.{part}")));
    if kind(HEAD).zip(kind(EMBEDDING)).is_some_and(|(head, embedding)| head != embedding) {
        return Ok(true);
    }
    let scalings = ["scales", "biases", "weight_scale", "weight_scale_inv", "weight_scale_2"];
    for part in MATRIX_PARTS.into_iter().chain(scalings) {
        if let [Some(head), Some(embedding)] = [HEAD, EMBEDDING].map(|module| tensors.find(&format!("{module}.{part}")))
            && !head.equals(embedding)?
        {
            return Ok(true);
        }
    }
    Ok(false)
}

impl WeightSource for Folder {
    fn projection(&self, module: &str, rows: usize, cols: usize, biased: bool) -> ternion_plan::Result<Projection> {
        Ok(self.linear(module, rows, cols, biased)?)
    }

    fn embedding(&self, module: &str, rows: usize, cols: usize) -> ternion_plan::Result<Matrix> {
        let holder = self.holder(module);
        match self.matrix_and_basis(holder, StackShape::new(rows, cols))? {
            (_, Some(basis)) if basis.order.is_some() || module != EMBEDDING => {
                Err(self.refuse(holder, "has act-order or a rotation, which this table may not").into())
            }
            (matrix, _) => Ok(matrix),
        }
    }

    fn shards(&self, module: &str, rows: usize, cols: usize) -> ternion_plan::Result<Vec<Matrix>> {
        Ok(self.table_shards(module, rows, cols)?)
    }

    fn table_basis(&self, module: &str, cols: usize) -> ternion_plan::Result<Option<Basis>> {
        Ok(self.rotation(self.holder(module), cols)?)
    }

    fn router(&self, module: &str, rows: usize, cols: usize) -> ternion_plan::Result<Matrix> {
        self.expect_no_masters(module)?;
        Ok(self.matrix(module, StackShape::new(rows, cols))?)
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

    fn experts(&self, block: &str, shape: ExpertShape) -> ternion_plan::Result<ExpertStacks> {
        Ok(self.expert_stacks(block, shape)?)
    }

    fn latent_maps(&self, block: &str, shape: LatentShape) -> ternion_plan::Result<[Matrix; 2]> {
        let LatentShape { heads, latent, key, value } = shape;
        let [of_queries, of_values] = MLX_LATENT_MAPS.map(|module| format!("{block}.{module}"));
        if self.has_matrix(&of_queries) {
            let stack = |module, rows, cols| self.matrix(module, StackShape { experts: Some(heads), rows, cols });
            return Ok([stack(&of_queries, latent, key)?, stack(&of_values, value, latent)?]);
        }
        let whole = self.matrix(&format!("{block}.kv_b_proj"), StackShape::new(heads * (key + value), latent))?;
        Ok(crate::latent::split(&whole, shape))
    }

    fn convolution(&self, module: &str, channels: usize, taps: usize) -> ternion_plan::Result<Vec<f32>> {
        // PyTorch and MLX put the axis of length one in different places, which moves no element.
        let name = format!("{module}.weight");
        let is_mlx = self.tensors.require(&name)?.shape.ends_with(&[1]);
        Ok(self.floats(&name, &if is_mlx { [channels, taps, 1] } else { [channels, 1, taps] })?)
    }

    fn vector(&self, name: &str, len: usize) -> ternion_plan::Result<Vec<f32>> {
        let mut numbers = self.floats(name, &[len])?;
        if self.is_centred.is_some_and(|is_centred| is_centred(name)) || self.is_of_centred_head(name)? {
            numbers.iter_mut().for_each(|number| *number += 1.0);
        }
        Ok(numbers)
    }

    fn grid(&self, name: &str, rows: usize, cols: usize) -> ternion_plan::Result<Vec<f32>> {
        Ok(self.floats(name, &[rows, cols])?)
    }

    fn longs(&self, name: &str) -> ternion_plan::Result<Option<Vec<i64>>> {
        let read = |tensor: &Arc<Tensor>| match tensor.dtype == Dtype::I64 {
            true => tensor.read_longs(),
            false => Err(tensor.error(format_args!("is {}, but must be I64", tensor.dtype))),
        };
        Ok(self.tensors.has(name).then(|| read(self.tensors.require(name)?)).transpose()?)
    }
}

impl Weights for Folder {
    fn check_unused(&self) -> Result<()> {
        // These layers predict further tokens, and are read only for speculation.
        let predictors = Vec::from_iter(
            self.tensors
                .iter()
                .filter_map(|it| it.name.strip_suffix("enorm.weight"))
                .filter(|layer| layer.ends_with('.')),
        );
        // Transformers saves a block of width zero, and older versions saved RoPE's frequencies.
        let has_weights = |tensor: &&Arc<Tensor>| {
            !tensor.shape.contains(&0)
                && !predictors.iter().any(|layer| tensor.name.starts_with(layer))
                && !fp8::CALIBRATIONS.iter().chain(&[".inv_freq"]).any(|end| tensor.name.ends_with(end))
        };
        let unused: Vec<_> = self.tensors.unused("model.layers.").filter(has_weights).collect();
        if let Some(first) = unused.iter().map(|tensor| &tensor.name).min() {
            let count = unused.len();
            tracing::warn!("config.json leaves {count} of the tensors unused, such as `{first}`; does it match them?");
        }
        Ok(())
    }

    fn has_module(&self, module: &str) -> bool {
        self.has_matrix(module)
    }

    fn tensor(&self, name: &str, shapes: &[&[usize]]) -> Result<(Matrix, usize)> {
        let tensor = self.tensors.require(name)?;
        let found = shapes.iter().position(|&shape| tensor.shape == shape).unwrap_or(0);
        tensor.expect_shape(shapes[found])?;
        Ok((tensor.in_rows(tensor.expect_float()?), found))
    }

    fn outline(&mut self) {
        self.is_outline = true;
    }
}
