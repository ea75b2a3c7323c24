//! Writing a float checkpoint out again with affine weights, as mlx-lm lays them out.

mod export;
mod gather;

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use serde_json::Value;
use ternion_formats::json::Object;
use ternion_formats::write::{self, Draft, Item};
use ternion_formats::{Bits, Error, Quantizer, Result, file};
use ternion_plan::{Builder, Plan};

use crate::{Checkpoint, DraftHead, ModelConfig, record};
pub use export::Export;
use gather::Gatherer;

/// Ternion reads none of these, but other programs' tokenizers may.
const OTHER_TOKENIZER_FILES: [&str; 5] =
    [file::TIKTOKEN, "tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json"];

const NO_ENCODERS: &str =
    "mlx-lm loads no model that embeds or ranks texts, so none is converted; `--quantize` quantizes one as it loads";

/// A quantized checkpoint that is yet to be written. Its matrices are still unread in the source.
pub struct Conversion {
    source: PathBuf,
    config: Value,
    items: Vec<Item>,
}

impl Conversion {
    /// Refuses a folder that [`Self::write`] would not write to.
    pub fn check_target(target: &Path) -> Result<()> {
        write::expect_vacant(target)
    }

    /// Plans to write what the forward pass asks of the checkpoint in `source`, so that nothing but the model is kept. Its vision
    /// tower stays in floats.
    pub fn plan(source: &Path, bits: Bits) -> Result<Self> {
        if source.is_file() {
            return Err(write::refuse_gguf(source));
        }
        let checkpoint = Checkpoint::open(source)?;
        let json = Object::read(&source.join(file::CONFIG))?;
        check_conversion(&json)?;
        if checkpoint.pipeline.as_ref().is_some_and(|pipeline| !pipeline.also_generates()) {
            return Err(Error::file(source, NO_ENCODERS));
        }

        let Checkpoint { config, weights, tower, .. } = &checkpoint;
        let of_tower = tower
            .as_ref()
            .map(|tower| tower.as_ref().map_err(Error::to_string)?.items().map_err(|why| why.to_string()));
        let of_tower = of_tower
            .and_then(|items| items.inspect_err(|why| tracing::warn!("the vision tower is left out: {why}")).ok());
        let export = Export::new(&json, config, of_tower.is_some())?;
        // Each attempt has its own quantizer, which counts the matrices that it is asked for.
        let gather = |head: Option<&DraftHead>| -> ternion_plan::Result<Vec<Item>> {
            let quantizer = Quantizer::new(&**weights, bits, config.tied_head);
            let gatherer = Gatherer::new(&export, &quantizer);
            if let Some(head) = head {
                let beside = |plan: &mut Plan| {
                    quantizer.check_at_once();
                    Builder::beside(plan)
                };
                head.record((Builder::default(), config, &gatherer), beside, &gatherer)?;
            } else {
                record(config, &gatherer)?;
            }
            quantizer.report();
            Ok(gatherer.finish())
        };
        let head = DraftHead::within(config, &**weights).filter(|_| export.keeps_draft_head);
        let mut items = match gather(head.as_ref()) {
            Err(why) if head.is_some() => {
                gather(None).inspect(|_| tracing::warn!("the draft head is left out: {why}"))?
            }
            items => items?,
        };
        checkpoint.weights.check_unused()?;
        let config = export.finish(&json, export::quantization(bits, &items));
        items.extend(of_tower.into_iter().flatten());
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
        for name in [file::TOKENIZER].into_iter().chain(file::OPTIONAL).chain(file::PROCESSORS).filter(is_there) {
            // This drops a byte-order mark, which Python refuses in JSON.
            draft.add(name, file::read_text(&self.source.join(name))?.as_bytes())?;
        }
        for name in OTHER_TOKENIZER_FILES.into_iter().filter(is_there) {
            draft.add(name, file::open(&self.source.join(name))?.0)?;
        }
        draft.add(file::CONFIG, format!("{:#}\n", self.config).as_bytes())?;
        write::write_weights(&draft, &self.items, shard_bytes, &mut |bytes| match advance(bytes) {
            ControlFlow::Continue(()) => Ok(()),
            ControlFlow::Break(()) => Err(Error::file(target, "the conversion was interrupted, and nothing is kept")),
        })?;
        draft.publish()
    }
}

/// Refuses a model whose weights are not plain floats.
pub fn check_conversion(json: &Object) -> Result<()> {
    const REMEDY: &str = "only float weights can be converted, and Ternion runs this model as it is";
    let config = ModelConfig::parse(json)?;
    if config.network.is_two_way() {
        return Err(Error::file(json.path(), NO_ENCODERS));
    }
    let packing = config.quantization(json)?;
    if packing.ternary.is_some() || config.is_ternary() {
        let key = if json.mentions("quantization_config") { "quantization_config" } else { "model_type" };
        return Err(json.error(key, format_args!("is that of a ternary model; {REMEDY}")));
    }
    if packing.is_packed() {
        let key = if packing.mlx.is_some() { "quantization" } else { "quantization_config" };
        return Err(json.error(key, format_args!("says that the model is already quantized; {REMEDY}")));
    }
    Ok(())
}
