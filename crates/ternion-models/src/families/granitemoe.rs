//! GraniteMoe: Granite with a mixture of experts for its feed-forward block.
//!
//! The experts are stacked, each with its gate and up in one matrix. GGUF's `granitemoe` may also have a shared
//! expert, so those files are read in `granitemoehybrid`.

use super::granite::{self, Constants};
use super::prelude::*;

pub const FAMILY: Family =
    Family { stop_token: Some(2), safetensors: SAFETENSORS, ..Family::new(&["granitemoe"], defaults, from_config) };

pub const SAFETENSORS: folder::TensorMap = folder::TensorMap {
    aliases: &[(".block_sparse_moe.", ".mlp."), (".router.layer.", ".router.")],
    fused_experts: Some(["input_linear.weight", "output_linear.weight"]),
    atypical_modules: &[".router.layer", ".output_linear"],
    ..folder::TensorMap::USUAL
};

pub fn defaults() -> Json {
    inherit(json!({"num_experts": 8, "num_experts_per_tok": 2}), granite::defaults())
}

#[derive(Deserialize)]
struct Config {
    hidden_act: HiddenAct,
}

#[derive(Debug)]
struct GraniteMoe {
    decoder: Decoder,
    attention: Attention,
    experts: Experts,
}

fn from_config(json: &Object) -> Result<Box<dyn Network>> {
    let config: Config = json.parse()?;
    let constants: Constants = json.parse()?;
    let experts = config::experts(json, "intermediate_size", config.hidden_act.0)?;
    let experts = Experts { output_scale: constants.residual_multiplier.0, ..experts };
    let mut decoder = constants.decoder(json)?;
    mixers::expect_all_attend(json, decoder.layers, None)?;
    let attention = constants.attention(json, &mut decoder, Rotary::Whole)?;
    Ok(Box::new(GraniteMoe { decoder, attention, experts }))
}

impl Network for GraniteMoe {
    fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    fn forward(&self, net: &mut Net<'_>) -> Recorded {
        let Self { decoder, attention, experts } = self;
        let (table, mut x) = decoder.embed(net)?;
        let rope = attention.rotations(net);
        for layer in 0..decoder.layers {
            net.enter_layer(layer, x);
            let h = net.rms_norm("input_layernorm", x, decoder.eps)?;
            let h = attention.forward(net, "self_attn", h, rope, None)?;
            x = net.plan.add(x, h);

            let h = net.rms_norm("post_attention_layernorm", x, decoder.eps)?;
            let logits = experts.route(net, "block_sparse_moe.router.layer", h)?;
            let h = experts.mix(net, "block_sparse_moe", h, logits, None)?;
            x = net.plan.add(x, h);
        }
        decoder.head(net, table, x)
    }

    fn export(&self, mlx: &mut Export<'_>) -> Result<()> {
        mlx.attention(&self.attention, Rotary::Whole)?;
        mlx.lacks_head_size(&self.attention);
        mlx.expert_count(self.experts.count);
        Ok(())
    }
}
