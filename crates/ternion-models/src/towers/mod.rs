//! Vision towers, which turn the patches of an image into embeddings for a language model. Each is one file here, and a line in
//! `KINDS`.

mod gemma3;
mod gemma4;
mod gemma4_unified;
mod layers;
mod markup;
mod mmproj;
mod pixtral;
mod preprocessor;
mod qwen3_vl;
mod siglip;
mod smolvlm;
mod spec;

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::path::Path;
use std::sync::Arc;

use ternion_formats::folder::{self, Folder, TensorMap};
use ternion_formats::json::Object;
use ternion_formats::packing::Quantization;
use ternion_formats::write::Item;
use ternion_formats::{Result, Weights};
use ternion_image::{Processor, Size};
use ternion_plan::{Builder, Plan};

pub use self::markup::Markup;
use self::mmproj::{Form, Mmproj};
pub use self::mmproj::{check_mmproj, text_config_of};
pub use self::spec::{Run, TowerInput, TowerSpec};
use crate::config::values::HiddenSize;
use crate::layers::{Net, Recorded, Sight};

/// What towers are written in.
mod prelude {
    pub use serde::Deserialize;
    pub use serde_json::json;
    pub use ternion_formats::folder::TensorMap;
    pub use ternion_formats::json::Object;
    pub use ternion_formats::{Result, Weights};
    pub use ternion_image::{Processor, Size as Grid, Sizing};
    pub use ternion_plan::{Activation, AttentionSpec, Value};

    pub(super) use super::layers::{self, Merge, Patch, Side};
    pub(super) use super::{Configs, Form, Kind, Markup, Mmproj, NAMES, Tower, TowerInput, preprocessor};
    pub use crate::config::values::*;
    pub use crate::layers::{Net, Recorded, Sight, TwoWay};
}

static KINDS: [&Kind; 6] =
    [&gemma3::KIND, &gemma4::KIND, &gemma4_unified::KIND, &pixtral::KIND, &qwen3_vl::KIND, &smolvlm::KIND];

/// A tower's names start with `model.`, which some checkpoints leave out.
const NAMES: TensorMap = TensorMap { prefixes: &[("model.", "model.")], ..TensorMap::USUAL };

/// How a kind of tower is recognized and read.
struct Kind {
    /// The `model_type`s of the whole models that have it.
    model_types: &'static [&'static str],
    safetensors: TensorMap,
    from_config: fn(&Configs<'_>) -> Result<Box<dyn Tower>>,
    /// Its `projector_type` in an mmproj file.
    projector_type: &'static str,
    /// Gives the settings that such a file stands for.
    from_mmproj: fn(&Mmproj<'_>) -> Result<Form>,
}

impl Kind {
    /// That of the model with this `config.json`, and its `vision_config`.
    fn of(whole: &Object) -> Result<Option<(&'static Self, Object)>> {
        let name = whole.string("model_type")?.unwrap_or_default();
        let Some(&kind) = KINDS.iter().find(|kind| kind.model_types.contains(&name)) else { return Ok(None) };
        Ok(whole.object("vision_config")?.map(|vision| (kind, vision)))
    }
}

/// Whether a `config.json` has a tower of a kind that runs.
pub fn has_tower(config: &Object) -> bool {
    Kind::of(config).is_ok_and(|kind| kind.is_some())
}

/// The parts of a checkpoint's settings.
struct Configs<'a> {
    /// All of `config.json`.
    whole: Object,
    /// Its `vision_config`.
    vision: Object,
    /// Those of its image processor.
    preprocessor: Object,
    /// The tokenizer's special tokens, by their names.
    tokens: &'a BTreeMap<String, String>,
    /// Whether they stand for an mmproj file, whose converter changes a few tensors.
    is_of_mmproj: bool,
}

impl Configs<'_> {
    /// That of the language model, whose class has this `default`.
    fn text_width(&self, default: usize) -> Result<usize> {
        Ok(self.whole.text_part()?.field::<HiddenSize>("hidden_size")?.map_or(default, |it| it.0))
    }

    /// The spelling of a special token.
    fn token(&self, name: &str, usual: &str) -> String {
        self.tokens.get(name).map_or(usual, String::as_str).into()
    }
}

/// A tower, with the sizes and constants of one checkpoint.
trait Tower: Debug + Send + Sync {
    fn processor(&self) -> Processor;

    fn markup(&self) -> &Markup;

    /// How the language model takes its features.
    fn sight(&self) -> Sight {
        Sight::default()
    }

    /// See [`TowerSpec::stand_in`].
    fn stand_in(&self) -> Option<u32> {
        None
    }

    /// Adds what its plan takes for the patch at this row and column of `grid`, besides the pixels, which `input` has just been given.
    fn locate(&self, place: [usize; 2], grid: Size, input: &mut TowerInput);

    /// Records the pass from patches to a row for each cell.
    fn forward(&self, net: &mut Net<'_>, weights: &dyn Weights) -> Recorded;
}

enum Stored {
    Folder(Box<Folder>),
    Mmproj(Box<dyn Weights + Send>),
}

/// The part of a checkpoint that sees.
pub struct VisionTower {
    /// All but its weights.
    pub spec: TowerSpec,
    weights: Stored,
}

impl VisionTower {
    /// That of the safetensors in the folder `path`, if `whole` has one of a known kind. `model` is the language model's part.
    pub(crate) fn of_folder(
        path: &Path,
        whole: &Object,
        model: &Folder,
        tokens: &BTreeMap<String, String>,
    ) -> Result<Option<Self>> {
        let Some((kind, vision)) = Kind::of(whole)? else { return Ok(None) };
        // No tower is ternary, whatever its language model is.
        let quantization = Quantization { ternary: None, ..Quantization::parse(whole)? };
        let hidden_size = vision.field::<HiddenSize>("hidden_size")?.map_or(0, |it| it.0);
        let configs = Configs {
            whole: whole.clone(),
            vision,
            preprocessor: preprocessor::read(path)?,
            tokens,
            is_of_mmproj: false,
        };
        let spec = TowerSpec::new(Arc::from((kind.from_config)(&configs)?));
        let storage = folder::Config { map: &kind.safetensors, quantization, hidden_size, tied_head: false };
        let weights = model.part(storage, |name| !name.contains("language_model."));
        Ok(Some(Self { spec, weights: Stored::Folder(weights.into()) }))
    }

    /// Records its pass. A row of the result is a token's embedding, and then any features for the language model's first layers.
    pub fn record(&self) -> ternion_plan::Result<Plan> {
        let weights: &dyn Weights = match &self.weights {
            Stored::Folder(folder) => &**folder,
            Stored::Mmproj(file) => &**file,
        };
        let mut net = Net::new(Builder::for_encoder(), weights, false);
        let features = self.spec.tower.forward(&mut net, weights)?;
        Ok(net.plan.finish_pooled(features))
    }

    /// Its tensors as they are stored, under the names that mlx-lm passes over.
    pub(crate) fn items(&self) -> ternion_plan::Result<Vec<Item>> {
        let Stored::Folder(folder) = &self.weights else { return Ok(Vec::new()) };
        self.record()?;
        let rename = |name: &str| name.strip_prefix("model.").unwrap_or(name).replacen("visual.", "vision_tower.", 1);
        Ok(folder.used_items(rename)?)
    }
}
