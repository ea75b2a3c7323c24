//! The shape of a mixture of experts, and the layers that have one.

use ternion_plan::Routing;

use super::{Architecture, MAX_INTERMEDIATE_SIZE, MAX_LAYERS};
use crate::Result;
use crate::json::Object;

/// What a model's sparse layers share. All is zero if it has none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ExpertsConfig {
    /// Routed experts in a layer.
    pub count: usize,
    /// How many of them each token uses.
    pub chosen: usize,
    /// The inner width of each.
    pub width: usize,
    /// Whether the chosen experts' probabilities are rescaled to sum to one.
    pub normalized: bool,
    /// The inner width of the expert that every token uses, or 0.
    pub shared_width: usize,
}

impl ExpertsConfig {
    pub(super) fn parse(json: &Object, architecture: Architecture) -> Result<Self> {
        use Architecture::*;
        let (width_key, shared_key) = match architecture {
            BitNet | BitNetLlama | Granite | Llama | Mamba2 | Mistral | Qwen2 | Qwen3 | Qwen35 => {
                return Ok(Self::default());
            }
            GraniteMoe | Mixtral => ("intermediate_size", None),
            GraniteMoeHybrid => ("intermediate_size", Some("shared_intermediate_size")),
            Qwen3Moe => ("moe_intermediate_size", None),
            Qwen2Moe | Qwen3Next | Qwen35Moe => ("moe_intermediate_size", Some("shared_expert_intermediate_size")),
        };
        let count_key = if json.mentions("num_local_experts") { "num_local_experts" } else { "num_experts" };
        let count = match architecture == GraniteMoeHybrid || may_be_dense(architecture) {
            true => json.integer(count_key, 0..=Routing::MAX_EXPERTS)?.unwrap_or(0),
            false => json.size(count_key, Routing::MAX_EXPERTS)?,
        };
        if count == 0 {
            return Ok(Self::default());
        }
        let shared_width = shared_key.map(|key| json.integer(key, 0..=MAX_INTERMEDIATE_SIZE)).transpose()?;
        Ok(Self {
            count,
            chosen: json.size("num_experts_per_tok", count.min(Routing::MAX_CHOSEN))?,
            width: json.size(width_key, MAX_INTERMEDIATE_SIZE)?,
            normalized: !matches!(architecture, Qwen2Moe | Qwen3Moe | Qwen3Next) || json.is_set("norm_topk_prob")?,
            shared_width: shared_width.flatten().unwrap_or(0),
        })
    }

    /// Whether each layer has the experts.
    pub(super) fn placement(&self, json: &Object, architecture: Architecture, layers: usize) -> Result<Vec<bool>> {
        if self.count == 0 || !may_be_dense(architecture) {
            return Ok(vec![self.count > 0; layers]);
        }
        let step = json.integer("decoder_sparse_step", 1..=MAX_LAYERS)?.unwrap_or(1);
        let dense: Option<Vec<_>> = json.typed("mlp_only_layers", "a list of layer numbers", |value| {
            value.as_array()?.iter().map(|layer| usize::try_from(layer.as_u64()?).ok()).collect()
        })?;
        let dense = dense.unwrap_or_default();
        Ok((0..layers).map(|layer| (layer + 1).is_multiple_of(step) && !dense.contains(&layer)).collect())
    }
}

/// Whether single layers can have a plain feed-forward block in place of the experts.
fn may_be_dense(architecture: Architecture) -> bool {
    matches!(architecture, Architecture::Qwen2Moe | Architecture::Qwen3Moe | Architecture::Qwen3Next)
}
