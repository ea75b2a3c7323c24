//! A model's files, opened: a folder of safetensors, or GGUF.

use std::fmt;
use std::path::{Path, PathBuf};

use ternion_formats::folder::{self, Folder};
use ternion_formats::gguf::{Gguf, Header, SideFile};
use ternion_formats::json::Object;
use ternion_formats::packing::Quantization;
use ternion_formats::pipeline::Pipeline;
use ternion_formats::{Error, GenerationDefaults, Result, Sources, TextFiles, Weights};

use crate::gguf::Metadata;
use crate::{ModelConfig, VisionTower, encoding, registry, towers};

/// Everything that running a model takes.
pub struct Checkpoint {
    /// What it was opened from.
    pub path: PathBuf,
    /// The shape of the model.
    pub config: ModelConfig,
    /// How to sample and when to stop, unless a request says otherwise.
    pub generation: GenerationDefaults,
    /// The tokenizer and the chat template.
    pub text: TextFiles,
    /// Set if it embeds or ranks texts.
    pub pipeline: Option<Pipeline>,
    /// They stay on disk until a back end reads them.
    pub weights: Box<dyn Weights>,
    /// Its vision tower, or why that cannot be read. The model still runs on text.
    pub tower: Option<Result<VisionTower>>,
    /// Set for a GGUF file: what a tower in an mmproj file needs to know of it.
    text_config: Option<serde_json::Value>,
    sources: Sources,
}

impl Checkpoint {
    /// Reads the configuration and the headers of a folder, or of a GGUF file and the rest of its split.
    pub fn open(path: &Path) -> Result<Self> {
        let mut checkpoint = match (path.is_dir(), path.exists()) {
            (true, _) => Self::open_folder(path),
            (false, true) => Self::open_gguf(path),
            (false, false) => Err(Error::file(path, "no such folder or file exists")),
        }?;
        checkpoint.generation.suppress_tokens.retain(|&token| (token as usize) < checkpoint.config.vocab_size);
        Ok(checkpoint)
    }

    /// Takes its vision tower from the mmproj file at `path`.
    pub fn use_mmproj(&mut self, path: &Path) {
        self.tower = Some(match &self.text_config {
            Some(text_config) => VisionTower::of_mmproj(path, text_config, &self.text.special_tokens),
            None => Err(Error::file(path, "an mmproj file goes only with a GGUF model")),
        });
    }

    /// A SHA-256 of the files that it is read from, whatever their place. This reads all of the weights.
    pub fn digest(&self) -> Result<[u8; 32]> {
        self.sources.digest()
    }

    fn open_folder(path: &Path) -> Result<Self> {
        let file = folder::read_config(path)?;
        let mut config = ModelConfig::parse(&file)?;
        let storage = folder::Config {
            map: &config.family.safetensors,
            quantization: config.quantization(&file)?,
            hidden_size: config.network.decoder().hidden_size,
            tied_head: config.tied_head,
        };
        let weights = Folder::open(path, storage)?;
        config.tied_head = weights.has_tied_head()?;
        let generation = GenerationDefaults::read(path, &file.text_part()?, config.family.stop_token)?;
        let text = TextFiles::read(path)?;
        Ok(Self {
            tower: VisionTower::of_folder(path, &file, &weights, &text.special_tokens).transpose(),
            text_config: None,
            generation,
            text,
            pipeline: encoding::of_folder(path, &file, &config)?,
            path: path.into(),
            config,
            weights: Box::new(weights),
            sources: Sources::of_folder(path)?,
        })
    }

    fn open_gguf(path: &Path) -> Result<Self> {
        let file = Gguf::open(path)?;
        let metadata = Metadata::new(&file.metadata, &file.tensors)?;
        let (family, form) = registry::of_gguf(&metadata)?;
        let (network, mut map) = (form.read)(&metadata)?;
        let config = ModelConfig::new(family, network, !file.tensors.contains_key("output.weight"));
        let (text, generation) = file.text(Some(form.repair))?;
        let pipeline = encoding::of_gguf(&metadata, &config, &mut map)?;
        let dense = encoding::dense_layers(&metadata);
        let text_config = Some(towers::text_config_of(&metadata, config.hidden_size()));
        let (sources, weights) = (file.sources(), file.into_weights(map)?);
        let pipeline =
            pipeline.map(|pipeline| encoding::with_dense_layers(pipeline, dense, &config, &*weights)).transpose()?;
        Ok(Self { path: path.into(), config, generation, text, pipeline, tower: None, text_config, sources, weights })
    }
}

/// Refuses a model whose `config.json` shows that it cannot run, and gives the packing of its weights.
pub fn check_config(file: &Object) -> Result<Quantization> {
    ModelConfig::parse(file)?.quantization(file)
}

/// Refuses a GGUF model whose first header shows that it cannot run.
pub fn check_gguf(header: &Header) -> Result<()> {
    match SideFile::of_part(header) {
        Some(side) => side.refuse(header.metadata.path()),
        None => registry::of_gguf(&Metadata::new(&header.metadata, &Default::default())?).map(drop),
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checkpoint").field("config", &self.config).finish_non_exhaustive()
    }
}
