//! Vision towers, which turn the patches of an image into embeddings for a language model. Each is one file here, and a line in
//! `KINDS`.

mod gemma3;
mod gemma4;
mod layers;
mod pixtral;
mod preprocessor;
mod qwen3_vl;
mod siglip;
mod smolvlm;

use std::fmt::Debug;
use std::path::Path;

use ternion_formats::Result;
use ternion_formats::folder::{self, Folder, TensorMap};
use ternion_formats::json::Object;
use ternion_formats::packing::Quantization;
use ternion_image::{Processor, Size, View};
use ternion_plan::{Builder, Plan};

use crate::config::values::HiddenSize;
use crate::layers::{Net, Recorded, Sight};

/// What towers are written in.
mod prelude {
    pub use serde::Deserialize;
    pub use serde_json::json;
    pub use ternion_formats::Result;
    pub use ternion_formats::folder::{Folder, TensorMap};
    pub use ternion_formats::json::Object;
    pub use ternion_image::{Processor, Size as Grid, Sizing};
    pub use ternion_plan::{Activation, AttentionSpec, Value};

    pub(super) use super::layers::{self, Merge, Patch, Side};
    pub(super) use super::{Configs, Kind, NAMES, Tower, TowerInput, preprocessor};
    pub use crate::config::values::*;
    pub use crate::layers::{Net, Recorded, Sight, TwoWay};
}

static KINDS: [&Kind; 5] = [&gemma3::KIND, &gemma4::KIND, &pixtral::KIND, &qwen3_vl::KIND, &smolvlm::KIND];

/// A tower's names start with `model.`, which some checkpoints leave out.
const NAMES: TensorMap = TensorMap { prefixes: &[("model.", "model.")], ..TensorMap::USUAL };

/// How a kind of tower is recognized and read.
struct Kind {
    /// The `model_type`s of the whole models that have it.
    model_types: &'static [&'static str],
    safetensors: TensorMap,
    from_config: fn(&Configs) -> Result<Box<dyn Tower>>,
}

/// The parts of a checkpoint's settings.
struct Configs {
    /// All of `config.json`.
    whole: Object,
    /// Its `vision_config`.
    vision: Object,
    /// Those of its image processor.
    preprocessor: Object,
}

impl Configs {
    /// That of the language model, whose class has this `default`.
    fn text_width(&self, default: usize) -> Result<usize> {
        Ok(self.whole.text_part()?.field::<HiddenSize>("hidden_size")?.map_or(default, |it| it.0))
    }
}

/// A tower, with the sizes and constants of one checkpoint.
trait Tower: Debug + Send + Sync {
    fn processor(&self) -> Processor;

    /// How the language model takes its features.
    fn sight(&self) -> Sight {
        Sight::default()
    }

    /// See [`VisionTower::stand_in`].
    fn stand_in(&self) -> Option<u32> {
        None
    }

    /// Adds what its plan takes for the patch at this row and column of `grid`, besides the pixels, which `input` has just been given.
    fn locate(&self, place: [usize; 2], grid: Size, input: &mut TowerInput);

    /// Records the pass from patches to a row for each cell.
    fn forward(&self, net: &mut Net<'_>, weights: &Folder) -> Recorded;
}

/// One view of an image, as a tower's plan takes it. A list that the plan has no use for is empty.
#[derive(Clone, Debug, Default)]
pub struct TowerInput {
    /// For each patch, a row of a table of positions.
    pub tokens: Vec<u32>,
    /// And another.
    pub types: Vec<u32>,
    /// Each patch's row and column.
    pub coordinates: Vec<u32>,
    /// Each patch's numbers.
    pub patches: Vec<f32>,
}

/// The part of a checkpoint that sees.
pub struct VisionTower {
    tower: Box<dyn Tower>,
    weights: Folder,
}

impl VisionTower {
    /// That of a folder of safetensors, if it has one of a known kind. Only settings and headers are read.
    pub fn open(path: &Path) -> Result<Option<Self>> {
        let whole = folder::read_config(path)?;
        let name = whole.string("model_type")?.unwrap_or_default();
        let Some(kind) = KINDS.iter().find(|kind| kind.model_types.contains(&name)) else { return Ok(None) };
        let Some(vision) = whole.object("vision_config")? else { return Ok(None) };
        let quantization = Quantization::parse(&whole)?;
        let hidden_size = vision.field::<HiddenSize>("hidden_size")?.map_or(0, |it| it.0);
        let tower = (kind.from_config)(&Configs { whole, vision, preprocessor: preprocessor::read(path)? })?;
        let storage = folder::Config { map: &kind.safetensors, quantization, hidden_size, tied_head: false };
        Ok(Some(Self { tower, weights: Folder::open(path, storage)? }))
    }

    /// How it wants its images.
    pub fn processor(&self) -> Processor {
        self.tower.processor()
    }

    /// The token that the language model looks up in the place of an image's, if that is not their placeholder.
    pub fn stand_in(&self) -> Option<u32> {
        self.tower.stand_in()
    }

    pub(crate) fn sight(&self) -> Sight {
        self.tower.sight()
    }

    /// Records its pass. A row of the result is a token's embedding, and then any features for the language model's first layers.
    pub fn record(&self) -> ternion_plan::Result<Plan> {
        let mut net = Net::new(Builder::for_encoder(), &self.weights, false);
        let features = self.tower.forward(&mut net, &self.weights)?;
        Ok(net.plan.finish_pooled(features))
    }

    /// What that plan takes for `view`.
    pub fn input(&self, view: &View) -> TowerInput {
        let mut input = TowerInput::default();
        for place in view.places() {
            view.write_patch(place, &mut input.patches);
            self.tower.locate(place, view.grid(), &mut input);
        }
        input
    }
}
