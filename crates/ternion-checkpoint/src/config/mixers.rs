//! How each layer looks at earlier tokens.

use super::{Architecture, MAX_CONTEXT, MAX_LAYERS};
use crate::Result;
use crate::json::Object;

/// The block through which a layer sees earlier tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mixer {
    /// Attention over all of them.
    Attention,
    /// Attention over this many of the latest, the token itself included.
    Window(usize),
    /// The architecture's recurrence.
    Recurrence,
}

pub(super) fn parse(json: &Object, architecture: Architecture, layers: usize) -> Result<Vec<Mixer>> {
    use Architecture::*;
    let window = match architecture {
        Mistral | Mixtral => json.integer("sliding_window", 1..=MAX_CONTEXT)?,
        Qwen2 | Qwen2Moe | Qwen3 | Qwen3Moe if json.is_set("use_sliding_window")? => {
            json.integer("sliding_window", 1..=MAX_CONTEXT)?
        }
        Qwen2 | Qwen2Moe | Qwen3 | Qwen3Moe | Qwen3Next | Qwen35 | Qwen35Moe => None,
        BitNet | BitNetLlama | Granite | GraniteMoe | GraniteMoeHybrid | Llama | Mamba2 => None,
    };
    let recurrent = architecture.has_delta_rule() || matches!(architecture, GraniteMoeHybrid | Mamba2);
    // What the architecture has besides full attention.
    let other = if recurrent { Mixer::Recurrence } else { window.map_or(Mixer::Attention, Mixer::Window) };

    let key = if json.get("layers_block_type").is_some() { "layers_block_type" } else { "layer_types" };
    let Some(names) = json.strings(key)? else {
        let mixer = |layer| Ok(if attends_fully(json, architecture, layer)? { Mixer::Attention } else { other });
        return (0..layers).map(mixer).collect();
    };
    if names.len() != layers {
        return Err(json.error(key, format_args!("has {} entries, but `num_hidden_layers` is {layers}", names.len())));
    }
    // Transformers gives these the same mixer in every layer, whatever the list says.
    let uniform = matches!(architecture, Mamba2 | Mixtral | Qwen3Moe);
    let mixer = |name| match (name, other) {
        ("full_attention" | "attention", _) if !uniform || other == Mixer::Attention => Ok(Mixer::Attention),
        ("sliding_attention", Mixer::Window(_)) | ("linear_attention" | "mamba", Mixer::Recurrence) => Ok(other),
        ("sliding_attention", _) => Err(json.error(key, "has `sliding_attention`, but no `sliding_window` is in use")),
        _ => Err(json.error(key, format_args!("has `{name}`, which this model cannot have"))),
    };
    names.into_iter().map(mixer).collect()
}

/// The pattern of a config that lists no layer types.
fn attends_fully(json: &Object, architecture: Architecture, layer: usize) -> Result<bool> {
    use Architecture::*;
    let is_early = || json.integer("max_window_layers", 0..=MAX_LAYERS).map(|early| layer < early.unwrap_or(0));
    Ok(match architecture {
        BitNet | BitNetLlama | Granite | GraniteMoe | Llama => true,
        GraniteMoeHybrid | Mamba2 | Mistral | Mixtral | Qwen3Moe => false,
        Qwen2 | Qwen3 => is_early()?,
        Qwen2Moe => !(is_early()? && layer.is_multiple_of(2)),
        Qwen3Next | Qwen35 | Qwen35Moe => (layer + 1).is_multiple_of(json.size("full_attention_interval", MAX_LAYERS)?),
    })
}
