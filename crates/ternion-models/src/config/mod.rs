//! Readers for the groups of keys that most of transformers' configs spell alike.
//!
//! A family calls those that apply to it, and reads its other keys itself. One that spells a group otherwise fills in
//! the layer's fields from its own keys.

mod attention;
mod experts;
mod latent_attention;
pub mod mixers;
mod ngrams;
mod recurrence;
mod rope;
pub mod values;

use serde::Deserialize;
use serde_json::{Value, json};
use ternion_formats::Result;
use ternion_formats::json::Object;
use ternion_plan::Activation;

pub use attention::{HeadKeys, Rotary, attention, extend_context};
pub use experts::{expert_groups, experts, experts_under, optional_experts};
pub use latent_attention::{LatentWidth, RotaryWidth, latent_attention, latent_scale, whole_pairs};
pub use ngrams::{NgramHeads, NgramSize, ngrams};
pub use recurrence::{check_scan, expect_silu, mamba_head_dim};
pub use rope::{long as long_rope, of_layer_type as rope_of_layer_type, parameters as rope_parameters};
use values::{Context, Epsilon, HiddenAct, HiddenSize, Layers, VocabSize};

use crate::layers::Decoder;

/// The defaults of a class that differs from a relative's only in `own`.
pub fn inherit(mut own: Value, relative: Value) -> Value {
    if let (Value::Object(own), Value::Object(relative)) = (&mut own, relative) {
        for (key, value) in relative {
            own.entry(key).or_insert(value);
        }
    }
    own
}

/// The sizes of a decoder whose norms have this epsilon.
pub fn decoder(json: &Object, eps: Epsilon) -> Result<Decoder> {
    expect(json, "per_layer_config", &json!({}))?;
    decoder_with_unlike_layers(json, eps)
}

/// Likewise, in a family that reads `per_layer_config`.
pub fn decoder_with_unlike_layers(json: &Object, Epsilon(eps): Epsilon) -> Result<Decoder> {
    #[derive(Deserialize)]
    struct Keys {
        vocab_size: VocabSize,
        hidden_size: HiddenSize,
        num_hidden_layers: Layers,
        max_position_embeddings: Context,
    }
    refuse_unusual(json)?;
    let keys: Keys = json.parse()?;
    Ok(Decoder {
        vocab_size: keys.vocab_size.0,
        hidden_size: keys.hidden_size.0,
        layers: keys.num_hidden_layers.0,
        context: keys.max_position_embeddings.0,
        eps,
        embedding_scale: 1.0,
        logit_scale: 1.0,
        logit_cap: None,
        padding_rows: 0,
    })
}

/// Keys that would change the arithmetic of such a decoder, unless they have their usual values.
fn refuse_unusual(json: &Object) -> Result<()> {
    let usual = [
        ("attn_output_gate", json!(true)),
        ("input_bits", json!(8)),
        ("is_causal", json!(true)),
        ("normalization_function", json!("rmsnorm")),
        ("rope_traditional", json!(false)),
    ];
    usual.iter().try_for_each(|(key, usual)| expect(json, key, usual))
}

/// That under `hidden_act`, which is SiLU unless it is stated.
pub fn activation(json: &Object) -> Result<Activation> {
    Ok(json.field::<HiddenAct>("hidden_act")?.map_or(Activation::Silu, |stated| stated.0))
}

/// Refuses a key that has any value but the `usual` one.
pub fn expect(json: &Object, key: &str, usual: &Value) -> Result<()> {
    json.typed(key, format_args!("{usual} (nothing else is supported)"), |value| {
        (value == usual || value.as_f64().is_some_and(|it| Some(it) == usual.as_f64())).then_some(())
    })
    .map(drop)
}
