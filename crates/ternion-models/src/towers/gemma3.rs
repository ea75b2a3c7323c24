//! Gemma 3's tower: SigLIP on the whole image as a square, the mean of each cell, a norm and a projection.

use ternion_formats::transpose;
use ternion_plan::{Error, Layout, Projection};

use super::prelude::*;
use super::siglip::{self, Siglip};
use crate::config::expect;

pub(super) const KIND: Kind = Kind {
    model_types: &["gemma3"],
    safetensors: TensorMap { aliases: &[("vision_tower.", "vision_tower.vision_model.")], ..NAMES },
    from_config,
    projector_type: "gemma3",
    from_mmproj,
};

#[derive(Debug)]
struct Gemma3 {
    encoder: Siglip,
    processor: Processor,
    markup: Markup,
    text_width: usize,
    /// What the projector's norm adds to its stored weights. An mmproj file has the sums.
    norm_centre: f32,
}

const PROJECTION: &str = "model.multi_modal_projector.mm_input_projection_weight";

fn from_config(configs: &Configs<'_>) -> Result<Box<dyn Tower>> {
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
    let [start, end] = [configs.token("boi_token", "<start_of_image>"), configs.token("eoi_token", "<end_of_image>")];
    let markup = Markup {
        ends: [format!("\n\n{start}"), format!("{end}\n\n")],
        placeholder: start,
        cell: configs.token("image_token", "<image_soft_token>"),
        ..Markup::default()
    };
    let norm_centre = if configs.is_of_mmproj { 0.0 } else { 1.0 };
    Ok(Box::new(Gemma3 { encoder, processor, markup, text_width: configs.text_width(2304)?, norm_centre }))
}

impl Tower for Gemma3 {
    fn processor(&self) -> Processor {
        self.processor
    }

    fn markup(&self) -> &Markup {
        &self.markup
    }

    fn sight(&self) -> Sight {
        Sight { two_way: TwoWay::Everywhere, ..Sight::default() }
    }

    fn locate(&self, place: [usize; 2], _: Grid, input: &mut TowerInput) {
        self.encoder.locate(place, input);
    }

    fn forward(&self, net: &mut Net<'_>, weights: &dyn Weights) -> Recorded {
        let Siglip { width, eps, .. } = self.encoder;
        let x = self.encoder.forward(net, weights, "model.vision_tower")?;
        let x = layers::pooled(net, x, self.processor.merge.pow(2), 1.0);
        let centred = net.numbers("model.multi_modal_projector.mm_soft_emb_norm.weight", width)?;
        let norm = net.plan.norm(centred.iter().map(|it| it + self.norm_centre).collect(), eps);
        let x = net.plan.rms_norm(x, norm);
        let (stored, _) = weights.tensor(PROJECTION, &[&[width, self.text_width]])?;
        if !matches!(stored.layout, Layout::Dense(_)) {
            return Err(Error::Weights(format!("`{PROJECTION}` must be floats")));
        }
        let [x] = net.project(x, [Projection::new(transpose(stored), None)]);
        Ok(x)
    }
}

fn from_mmproj(file: &Mmproj<'_>) -> Result<Form> {
    let own = &[
        ("model.multi_modal_projector.mm_soft_emb_norm", "mm.soft_emb_norm"),
        (PROJECTION, "mm.input_projection.weight"),
    ];
    let mut form = siglip::from_mmproj(file, "model.vision_tower", own)?;
    let cell = file.size("patch_size", Patch::MAX)? * file.size_or("projector.scale_factor", Merge::MAX, 4)?;
    form.config["mm_tokens_per_image"] = (file.size("image_size", Side::MAX)? / cell).pow(2).into();
    Ok(form)
}
