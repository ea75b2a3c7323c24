//! A model of any family, as its callers see it.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use ternion_formats::Result;
use ternion_formats::Weights;
use ternion_formats::adapter::{Adapter, Base};
use ternion_formats::gguf::SideFile;
use ternion_formats::json::Object;
use ternion_formats::packing::{Quantization, Ternary};
use ternion_plan::{Builder, Plan, WeightSource};

use crate::family::{Family, Network};
use crate::layers::{Net, Sight, Trace};
use crate::{TowerSpec, registry};

/// Everything about a model but its weights. Only its family knows more of it than these few facts.
#[derive(Clone)]
pub struct ModelConfig {
    /// Rows of the embedding and the head. The tokenizer may have fewer tokens.
    pub vocab_size: usize,
    /// The longest sequence, in tokens.
    pub context: usize,
    /// Whether the embedding is also the head.
    pub tied_head: bool,
    pub(crate) family: &'static Family,
    pub(crate) network: Arc<dyn Network>,
    sight: Option<Sight>,
}

impl ModelConfig {
    /// Reads a `config.json`, and refuses one whose family or weight format is not supported.
    pub fn read(path: &Path) -> Result<Self> {
        let file = Object::read(path)?;
        let config = Self::parse(&file)?;
        config.quantization(&file).map(|_| config)
    }

    /// Like [`Self::read`], for weights that come from elsewhere: the format that the file declares does not matter.
    pub fn read_shape(path: &Path) -> Result<Self> {
        Self::parse(&Object::read(path)?)
    }

    /// The same model, whose plan also takes the features that its `tower` gives.
    #[must_use]
    pub fn seeing(&self, tower: &TowerSpec) -> Self {
        Self { sight: Some(tower.sight()), ..self.clone() }
    }

    /// The name of its family, as `config.json` has it.
    pub fn model_type(&self) -> &'static str {
        self.family.model_types[0]
    }

    /// The width of its hidden states.
    pub fn hidden_size(&self) -> usize {
        self.network.state_width()
    }

    /// How many layers it has.
    pub fn layers(&self) -> usize {
        self.network.decoder().layers
    }

    /// Whether its family is trained with ternary weights.
    pub fn is_ternary(&self) -> bool {
        self.family.ternary.is_some()
    }

    /// Opens the adapter at `path`, for this model with these `weights`.
    pub fn open_adapter<'a>(&self, weights: &'a dyn Weights, path: &Path) -> Result<Adapter<'a>> {
        Adapter::open(path, Base { folder: &self.family.safetensors, gguf: weights.gguf_map() })
    }

    pub(crate) fn new(family: &'static Family, network: Box<dyn Network>, tied_head: bool) -> Self {
        let decoder = *network.decoder();
        Self {
            vocab_size: decoder.vocab_size,
            context: decoder.context,
            tied_head,
            family,
            network: network.into(),
            sight: None,
        }
    }

    pub(crate) fn parse(file: &Object) -> Result<Self> {
        SideFile::of_config(file).map_or(Ok(()), |side| side.refuse(file.path()))?;
        let family = registry::of_config(file)?;
        let json = family.complete(file)?;
        let network = (family.from_config)(&json)?;
        Ok(Self::new(family, network, json.is_set("tie_word_embeddings")? || file.is_set("tie_word_embeddings")?))
    }

    /// How the weights are packed, according to the `config.json` that this was read from.
    pub(crate) fn quantization(&self, file: &Object) -> Result<Quantization> {
        let mut quantization = Quantization::parse(file)?;
        if let (None, Some(implied)) = (&quantization.ternary, self.family.ternary) {
            quantization.ternary = implied(&quantization).map(Ternary::implied).transpose()?;
        }
        Ok(quantization)
    }
}

impl fmt::Debug for ModelConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("ModelConfig");
        fields.field("model_type", &self.family.model_types[0]).field("tied_head", &self.tied_head);
        fields.field("network", &self.network).finish()
    }
}

/// Records the forward pass of the model that `config` describes. No matrix is read yet.
pub fn record(config: &ModelConfig, weights: &dyn WeightSource) -> ternion_plan::Result<Plan> {
    record_on(Builder::default(), config, weights)
}

/// Likewise, on a builder that may have another model's operands already.
pub fn record_on(builder: Builder, config: &ModelConfig, weights: &dyn WeightSource) -> ternion_plan::Result<Plan> {
    record_traced(builder, config, weights, Trace::default()).map(|(plan, _)| plan)
}

/// Likewise, and fills in `trace`.
pub(crate) fn record_traced(
    builder: Builder,
    config: &ModelConfig,
    weights: &dyn WeightSource,
    trace: Trace,
) -> ternion_plan::Result<(Plan, Trace)> {
    if config.network.is_two_way() {
        return Err(ternion_plan::Error::Invalid("this model embeds or ranks texts, and cannot generate".into()));
    }
    let mut net = Net::new(builder, weights, config.tied_head);
    (net.trace, net.sight) = (trace, config.sight);
    let logits = config.network.forward(&mut net)?;
    Ok((net.plan.finish(logits), net.trace))
}
