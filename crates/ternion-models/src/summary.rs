//! What a list of models says of each, which takes neither its tokenizer nor its weights.

use std::path::Path;

use ternion_formats::gguf::Gguf;
use ternion_formats::pipeline::{Pipeline, Task};
use ternion_formats::{Result, TextFiles, folder};

use crate::gguf::Metadata;
use crate::{ModelConfig, encoding, registry, towers};

/// A few facts of a checkpoint.
#[derive(Clone, Debug, Default)]
pub struct Summary {
    /// With none, it generates.
    pub task: Option<Task>,
    /// Its `model_type`.
    pub family: &'static str,
    /// The longest sequence.
    pub context: usize,
    /// The width of its hidden states.
    pub width: usize,
    /// The size of its weights on disk.
    pub bytes: u64,
    /// The source of its chat template.
    pub template: Option<String>,
    /// Whether it has a vision tower. That of a GGUF file lies elsewhere.
    pub sees: bool,
}

impl Summary {
    /// Of a folder or a GGUF file. It refuses a model whose configuration cannot run.
    pub fn read(path: &Path) -> Result<Self> {
        if path.is_dir() {
            let json = folder::read_config(path)?;
            let config = ModelConfig::parse(&json)?;
            let template = TextFiles::read(path)?.chat_template.and_then(Result::ok);
            let bytes = ternion_formats::Sources::of_folder(path)?.weight_bytes();
            let summary = Self::new(&config, encoding::of_folder(path, &json, &config)?, bytes, template);
            return Ok(Self { sees: towers::has_tower(&json), ..summary });
        }
        let file = Gguf::open(path)?;
        let metadata = Metadata::new(&file.metadata, &file.tensors)?;
        let (family, form) = registry::of_gguf(&metadata)?;
        let (network, mut map) = (form.read)(&metadata)?;
        let config = ModelConfig::new(family, network, false);
        let template = file.metadata.get("tokenizer.chat_template").and_then(|it| it.as_str()).map(Into::into);
        Ok(Self::new(
            &config,
            encoding::of_gguf(&metadata, &config, &mut map)?,
            file.sources().weight_bytes(),
            template,
        ))
    }

    fn new(config: &ModelConfig, pipeline: Option<Pipeline>, bytes: u64, template: Option<String>) -> Self {
        Self {
            task: pipeline.as_ref().map(|pipeline| pipeline.task),
            family: config.model_type(),
            context: pipeline.map_or(config.context, |pipeline| pipeline.context_within(config.context)),
            width: config.hidden_size(),
            bytes,
            template,
            sees: false,
        }
    }
}
