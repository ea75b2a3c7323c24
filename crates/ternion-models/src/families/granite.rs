//! Granite: Llama with constant factors on the embeddings, the attention scores, each block's output and the logits.
//!
//! The factors join those of the neighbouring matmuls, so they add no op. GGUF's `granite` also covers the Granite 4
//! models that have no Mamba2, so those files are read in `granitemoehybrid`.

use super::llama;
use super::prelude::*;

pub const FAMILY: Family = Family { stop_token: Some(2), ..Family::new(&["granite"], defaults, from_config) };

pub fn defaults() -> Json {
    let own = json!({"embedding_multiplier": 1.0, "attention_multiplier": 1.0, "residual_multiplier": 1.0, "logits_scaling": 1.0});
    inherit(own, llama::defaults())
}

#[derive(Deserialize)]
struct Config {
    intermediate_size: Width,
    hidden_act: HiddenAct,
    mlp_bias: Flag,
}

/// The keys that every Granite has.
#[derive(Deserialize)]
pub struct Constants {
    rms_norm_eps: Epsilon,
    embedding_multiplier: Multiplier,
    pub residual_multiplier: Multiplier,
    /// Divides the logits.
    logits_scaling: Multiplier,
}

impl Constants {
    pub fn decoder(&self, json: &Object) -> Result<Decoder> {
        Ok(Decoder {
            embedding_scale: self.embedding_multiplier.0,
            logit_scale: self.logits_scaling.0.recip(),
            ..config::decoder(json, self.rms_norm_eps)?
        })
    }

    pub fn attention(&self, json: &Object, decoder: &mut Decoder, rotary: Rotary) -> Result<Attention> {
        Ok(Attention {
            scale: json.require::<Multiplier>("attention_multiplier")?.0,
            output_scale: self.residual_multiplier.0,
            ..config::attention(json, decoder, rotary)?.with_bias(json.is_set("attention_bias")?)
        })
    }
}

#[derive(Debug)]
struct Granite {
    decoder: Decoder,
    attention: Attention,
    mlp: FeedForward,
}

fn from_config(json: &Object) -> Result<Box<dyn Network>> {
    let config: Config = json.parse()?;
    let constants: Constants = json.parse()?;
    let mut decoder = constants.decoder(json)?;
    mixers::expect_all_attend(json, decoder.layers, None)?;
    let attention = constants.attention(json, &mut decoder, Rotary::Whole)?;
    let mlp = FeedForward {
        width: config.intermediate_size.0,
        activation: config.hidden_act.0,
        bias: config.mlp_bias.0,
        output_scale: constants.residual_multiplier.0,
    };
    Ok(Box::new(Granite { decoder, attention, mlp }))
}

impl Network for Granite {
    fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    fn forward(&self, net: &mut Net<'_>) -> Recorded {
        llama::forward(net, &self.decoder, &self.attention, &vec![None; self.decoder.layers], &self.mlp)
    }

    fn export(&self, mlx: &mut Export<'_>) -> Result<()> {
        mlx.set(json!({"mlp_bias": self.mlp.bias}));
        mlx.attention(&self.attention, Rotary::Whole)?;
        mlx.lacks_head_size(&self.attention);
        Ok(())
    }
}
