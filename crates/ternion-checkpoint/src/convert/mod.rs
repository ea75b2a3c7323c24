//! Writing a float checkpoint out again with affine weights, as mlx-lm lays them out.

mod config;
mod draft;
mod gather;
mod writer;

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use serde_json::Value;
use ternion_plan::{Plan, WeightSource};

use crate::config::Quantization;
use crate::json::Object;
use crate::{Architecture, Bits, Checkpoint, Error, ModelConfig, Quantizer, Result, file};
use draft::Draft;
use gather::Gatherer;
use writer::Item;

/// Ternion reads none of these, but other programs' tokenizers may.
const OTHER_TOKENIZER_FILES: [&str; 4] = ["tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json"];

/// A quantized checkpoint that is yet to be written. Its matrices are still unread in the source.
pub struct Conversion {
    source: PathBuf,
    config: Value,
    items: Vec<Item>,
}

impl Conversion {
    /// Refuses a folder that [`Self::write`] would not write to.
    pub fn check_target(target: &Path) -> Result<()> {
        draft::expect_vacant(target)
    }

    /// Plans to write what `record` asks of the checkpoint in `source`, so that nothing but the model is kept.
    pub fn plan(
        source: &Path,
        bits: Bits,
        record: impl FnOnce(&ModelConfig, &dyn WeightSource) -> ternion_plan::Result<Plan>,
    ) -> Result<Self> {
        if source.is_file() {
            return Err(refuse_file(source));
        }
        let checkpoint = Checkpoint::open(source)?;
        let json = Object::read(&source.join(file::CONFIG))?;
        check_config(&json)?;

        let quantizer = Quantizer::new(&*checkpoint.weights, bits);
        let gatherer = Gatherer::new(&checkpoint.config, &quantizer);
        record(&checkpoint.config, &gatherer)?;
        let items = gatherer.finish();
        quantizer.report();
        checkpoint.weights.check_unused()?;
        for feature in config::lacking_in_mlx(&checkpoint.config) {
            tracing::warn!("mlx-lm lacks this model's {feature}, so only Ternion will run the result as intended");
        }
        let config = config::for_mlx(&json, &checkpoint.config, config::quantization(bits, &items))?;
        Ok(Self { source: source.into(), config, items })
    }

    /// The size of the weights.
    pub fn bytes(&self) -> u64 {
        self.items.iter().map(Item::bytes).sum()
    }

    /// Makes `target` the whole checkpoint, or else leaves it as it was. A file of weights exceeds `shard_bytes` only
    /// if one matrix does. `advance` is told each number of bytes written, and may break off.
    pub fn write(
        &self,
        target: &Path,
        shard_bytes: u64,
        advance: &mut dyn FnMut(u64) -> ControlFlow<()>,
    ) -> Result<()> {
        let draft = Draft::start(target)?;
        file::expect_space(target, self.bytes(), "free some, or write to another disk")?;
        let is_there = |name: &&str| self.source.join(name).exists();
        for name in [file::TOKENIZER].into_iter().chain(file::OPTIONAL).filter(is_there) {
            // This drops a byte-order mark, which Python refuses in JSON.
            draft.add(name, file::read_text(&self.source.join(name))?.as_bytes())?;
        }
        for name in OTHER_TOKENIZER_FILES.into_iter().filter(is_there) {
            draft.add(name, file::open(&self.source.join(name))?.0)?;
        }
        draft.add(file::CONFIG, format!("{:#}\n", self.config).as_bytes())?;
        writer::write(&draft, &self.items, shard_bytes, &mut |bytes| match advance(bytes) {
            ControlFlow::Continue(()) => Ok(()),
            ControlFlow::Break(()) => Err(Error::file(target, "the conversion was interrupted, and nothing is kept")),
        })?;
        draft.publish()
    }
}

/// Refuses a model whose weights are not plain floats.
pub fn check_config(json: &Object) -> Result<()> {
    const REMEDY: &str = "only float weights can be converted, and Ternion runs this model as it is";
    let architecture = ModelConfig::parse(json)?.architecture;
    let packing = Quantization::parse(json, architecture)?;
    if packing.ternary.is_some() || architecture == Architecture::BitNet {
        let key = if json.mentions("quantization_config") { "quantization_config" } else { "model_type" };
        return Err(json.error(key, format_args!("is that of a ternary model; {REMEDY}")));
    }
    if packing.mlx.is_some() {
        return Err(json.error("quantization", format_args!("says that the model is already quantized; {REMEDY}")));
    }
    Ok(())
}

pub fn refuse_file(model: &Path) -> Error {
    Error::file(model, "only a folder of safetensors can be converted; a GGUF file runs as it is")
}
