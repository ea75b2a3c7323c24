//! Gemma 3's tower: SigLIP on the whole image as a square, the mean of each cell, a norm and a projection.

use ternion_formats::transpose;
use ternion_plan::Projection;

use super::prelude::*;
use super::siglip::Siglip;
use crate::config::expect;

pub(super) const KIND: Kind = Kind {
    model_types: &["gemma3"],
    safetensors: TensorMap { aliases: &[("vision_tower.", "vision_tower.vision_model.")], ..NAMES },
    from_config,
};

#[derive(Debug)]
struct Gemma3 {
    encoder: Siglip,
    processor: Processor,
    text_width: usize,
}

fn from_config(configs: &Configs) -> Result<Box<dyn Tower>> {
    let sizes = json!({"hidden_size": 768, "num_attention_heads": 12, "patch_size": 16});
    let encoder = Siglip::from_config(configs.vision.clone().with_defaults(&sizes))?;
    let tokens = configs.whole.integer("mm_tokens_per_image", 1..=1 << 16)?.unwrap_or(256);
    let merge = encoder.patches() / tokens.isqrt();
    if merge * merge * tokens != encoder.patches().pow(2) || merge > Merge::MAX {
        let problem =
            format_args!("is {tokens}, which are not equal squares of a side of {} patches", encoder.patches());
        return Err(configs.whole.error("mm_tokens_per_image", problem));
    }
    let json = &configs.preprocessor.clone().with_defaults(&json!({"resample": 2}));
    expect(json, "do_pan_and_scan", &json!(false))?;
    let processor = preprocessor::processor(json, Sizing::Square { side: encoder.side }, encoder.patch, merge)?;
    Ok(Box::new(Gemma3 { encoder, processor, text_width: configs.text_width(2304)? }))
}

impl Tower for Gemma3 {
    fn processor(&self) -> Processor {
        self.processor
    }

    fn sight(&self) -> Sight {
        Sight { two_way: TwoWay::Everywhere, ..Sight::default() }
    }

    fn locate(&self, place: [usize; 2], _: Grid, input: &mut TowerInput) {
        self.encoder.locate(place, input);
    }

    fn forward(&self, net: &mut Net<'_>, weights: &Folder) -> Recorded {
        let Siglip { width, eps, .. } = self.encoder;
        let x = self.encoder.forward(net, weights, "model.vision_tower")?;
        let x = layers::pooled(net, x, self.processor.merge.pow(2), 1.0);
        let centred = net.numbers("model.multi_modal_projector.mm_soft_emb_norm.weight", width)?;
        let norm = net.plan.norm(centred.iter().map(|it| it + 1.0).collect(), eps);
        let x = net.plan.rms_norm(x, norm);
        let (stored, _) =
            weights.tensor("model.multi_modal_projector.mm_input_projection_weight", &[&[width, self.text_width]])?;
        let [x] = net.project(x, [Projection::new(transpose(stored), None)]);
        Ok(x)
    }
}
