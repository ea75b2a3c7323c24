//! The tower of SmolVLM and Idefics 3: SigLIP on tiles and a thumbnail, and one projection of each cell's patches side by side.

use super::prelude::*;
use super::siglip::{self, Siglip};

pub(super) const KIND: Kind = Kind {
    model_types: &["idefics3", "smolvlm"],
    safetensors: NAMES,
    from_config,
    projector_type: "idefics3",
    from_mmproj,
};

const AROUND: &str = "<fake_token_around_image>";

#[derive(Debug)]
struct SmolVlm {
    encoder: Siglip,
    processor: Processor,
    markup: Markup,
    text_width: usize,
}

fn from_config(configs: &Configs<'_>) -> Result<Box<dyn Tower>> {
    let sizes = json!({"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32});
    let encoder = Siglip::from_config(configs.vision.clone().with_defaults(&sizes))?;
    let merge = configs.whole.field::<Merge>("scale_factor")?.map_or(2, |it| it.0);
    if !encoder.patches().is_multiple_of(merge) {
        return Err(configs
            .whole
            .error("scale_factor", format_args!("is {merge}, and a side has {} patches", encoder.patches())));
    }
    let json = &configs.preprocessor.clone().with_defaults(&json!({"resample": 1}));
    let side = encoder.side;
    if let Some(other) = preprocessor::edge(json, "max_image_size", "longest_edge", Side::MAX)?.filter(|&it| it != side)
    {
        return Err(json.error("max_image_size", format_args!("is {other}, but the tower takes tiles of {side}")));
    }
    let sizing = match json.flag("do_image_splitting")? {
        Some(false) => Sizing::Square { side },
        Some(true) | None => Sizing::Tiles {
            longest: preprocessor::edge(json, "size", "longest_edge", Side::MAX)?.unwrap_or(4 * side),
            side,
        },
    };
    let processor = preprocessor::processor(json, sizing, encoder.patch, merge)?;
    let markup = Markup {
        ends: [format!("{AROUND}<global-img>"), AROUND.into()],
        tile: Some(|[row, column]| format!("{AROUND}<row_{row}_col_{column}>")),
        ..Markup::repeating("<image>".into())
    };
    Ok(Box::new(SmolVlm { encoder, processor, markup, text_width: configs.text_width(4096)? }))
}

impl Tower for SmolVlm {
    fn processor(&self) -> Processor {
        self.processor
    }

    fn markup(&self) -> &Markup {
        &self.markup
    }

    fn locate(&self, place: [usize; 2], _: Grid, input: &mut TowerInput) {
        self.encoder.locate(place, input);
    }

    fn forward(&self, net: &mut Net<'_>, weights: &dyn Weights) -> Recorded {
        let x = self.encoder.forward(net, weights, "model.vision_model")?;
        let cells = net.plan.cells(x, self.processor.merge.pow(2));
        net.linear("model.connector.modality_projection.proj", cells, self.text_width, false)
    }
}

fn from_mmproj(file: &Mmproj<'_>) -> Result<Form> {
    let mut form = siglip::from_mmproj(
        file,
        "model.vision_model",
        &[("model.connector.modality_projection.proj", "mm.model.fc")],
    )?;
    form.config["scale_factor"] = file.size_or("projector.scale_factor", Merge::MAX, 2)?.into();
    form.preprocessor =
        json!({"size": {"longest_edge": file.get::<Side>("vision.preproc_image_size")?.map(|it| it.0)}});
    Ok(form)
}
