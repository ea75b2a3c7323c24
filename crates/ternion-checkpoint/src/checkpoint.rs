//! A folder of model files, as a source of named weights.

use std::collections::HashMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use safetensors::Dtype;
use ternion_plan::{InputPrecision, Layout, Matrix, Projection, TernaryScale, WeightSource};

use crate::config::{LinearClass, Ternary};
use crate::json::Object;
use crate::tensor::Tensor;
use crate::{Error, GenerationDefaults, ModelConfig, Result, TextFiles, file, shards};

const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";

/// A safetensors checkpoint in the layout that transformers saves.
pub struct Checkpoint {
    /// The shape of the model.
    pub config: ModelConfig,
    /// How to sample and when to stop, unless a request says otherwise.
    pub generation: GenerationDefaults,
    /// The tokenizer and the chat template.
    pub text: TextFiles,
    folder: PathBuf,
    ternary: Option<Ternary>,
    tensors: HashMap<String, Arc<Tensor>>,
}

impl Checkpoint {
    /// Reads the configuration and every shard's header. The weights stay on disk until a back end asks for them.
    pub fn open(folder: &Path) -> Result<Self> {
        if !folder.is_dir() {
            return Err(file::not_a_folder(folder));
        }
        let config_file = folder.join(file::CONFIG);
        if !file::is_listed(&config_file)
            && let Some(error) = shards::other_weights(folder)
        {
            return Err(error);
        }
        let json = Object::read(&config_file)?;
        let (config, ternary) = ModelConfig::parse(&json)?;
        let mut checkpoint = Self {
            tensors: shards::read_headers(folder)?,
            generation: GenerationDefaults::read(folder, &json, config.architecture)?,
            text: TextFiles::read(folder)?,
            config,
            folder: folder.into(),
            ternary,
        };
        checkpoint.settle_tied_head()?;
        Ok(checkpoint)
    }

    /// As in transformers, a tied table may be stored under either name, and a stored head that differs from the
    /// embedding overrules the configuration.
    fn settle_tied_head(&mut self) -> Result<()> {
        let Some(head) = self.find(HEAD).filter(|_| self.config.tied_head).cloned() else { return Ok(()) };
        match self.find(EMBEDDING) {
            Some(embedding) => self.config.tied_head = embedding.equals(&head)?,
            None => drop(self.tensors.insert(EMBEDDING.into(), head)),
        }
        Ok(())
    }

    /// A model saved without its head has no `model.` prefix.
    fn find(&self, name: &str) -> Option<&Arc<Tensor>> {
        self.tensors.get(name).or_else(|| self.tensors.get(name.strip_prefix("model.")?))
    }

    fn tensor(&self, name: &str) -> Result<&Arc<Tensor>> {
        self.find(name).ok_or_else(|| {
            Error::file(&self.folder, format_args!("tensor `{name}` is missing; do the weights match config.json?"))
        })
    }

    fn dense(&self, module: &str, rows: usize, cols: usize) -> Result<Matrix> {
        let tensor = self.tensor(&format!("{module}.weight"))?;
        if tensor.dtype == Dtype::U8 && self.find(&format!("{module}.weight_scale")).is_some() {
            return Err(tensor.error("is packed, but config.json has no `quantization_config` that covers it"));
        }
        let layout = Layout::Dense(tensor.expect_float()?);
        tensor.expect_shape(&[rows, cols])?;
        Ok(Matrix { experts: 1, rows, cols, layout, data: tensor.clone() })
    }

    fn packed(&self, module: &str, rows: usize, cols: usize, class: LinearClass) -> Result<Matrix> {
        let tensor = self.tensor(&format!("{module}.weight"))?;
        if tensor.dtype != Dtype::U8 {
            let dtype = tensor.dtype;
            let problem = format!("is {dtype}, but must be packed U8 unless `modules_to_not_convert` lists it");
            return Err(tensor.error(problem));
        }
        tensor.expect_shape(&[rows.div_ceil(4), cols])?;
        Ok(Matrix { experts: 1, rows, cols, layout: Layout::Ternary(self.scale(module, class)?), data: tensor.clone() })
    }

    fn scale(&self, module: &str, class: LinearClass) -> Result<TernaryScale> {
        let tensor = self.tensor(&format!("{module}.weight_scale"))?;
        if tensor.shape.iter().any(|&size| size != 1) {
            return Err(tensor.error(format_args!("has shape {:?}, but must hold one number", tensor.shape)));
        }
        let scale = TernaryScale { value: tensor.read_floats()?[0], inverted: class == LinearClass::BitLinear };
        if !scale.value.is_finite() {
            return Err(tensor.error(format_args!("is {}, but must be finite", scale.value)));
        }
        if !scale.multiplier().is_finite() {
            return Err(tensor.error(format_args!("is {:?}, and `bitlinear` cannot divide by that", scale.value)));
        }
        Ok(scale)
    }
}

impl WeightSource for Checkpoint {
    fn projection(&self, module: &str, rows: usize, cols: usize, biased: bool) -> ternion_plan::Result<Projection> {
        let bias = || biased.then(|| self.vector(&format!("{module}.bias"), rows)).transpose();
        let Some(ternary) = self.ternary.as_ref().filter(|ternary| ternary.converts(module)) else {
            let matrix = self.dense(module, rows, cols)?;
            return Ok(Projection { matrix, bias: bias()?, precision: InputPrecision::Float });
        };
        let matrix = self.packed(module, rows, cols, ternary.class)?;
        let mut bias = bias()?;
        if let (LinearClass::AutoBitLinear, Layout::Ternary(scale)) = (ternary.class, matrix.layout) {
            // This class scales after its bias, and a `Projection` before.
            bias.iter_mut().flatten().for_each(|element| *element *= scale.value);
        }
        Ok(Projection { matrix, bias, precision: InputPrecision::Int8 })
    }

    fn embedding(&self, module: &str, rows: usize, cols: usize) -> ternion_plan::Result<Matrix> {
        Ok(self.dense(module, rows, cols)?)
    }

    fn vector(&self, name: &str, len: usize) -> ternion_plan::Result<Vec<f32>> {
        let tensor = self.tensor(name)?;
        tensor.expect_shape(&[len])?;
        Ok(tensor.read_floats()?)
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checkpoint").field("folder", &self.folder).field("config", &self.config).finish_non_exhaustive()
    }
}
