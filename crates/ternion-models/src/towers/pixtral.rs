//! The tower of Mistral 3, which is Pixtral's: Llama's blocks over an image of any shape, with a RoPE on two axes and no other
//! positions. A cell's patches are projected side by side, and a perceptron follows.

use ternion_plan::Basis;

use super::prelude::*;
use crate::config::expect;
use crate::layers::FeedForward;

pub(super) const KIND: Kind = Kind {
    model_types: &["mistral3"],
    safetensors: TensorMap { aliases: &[("vision_tower.", "vision_tower.vision_model.")], ..NAMES },
    from_config,
};

/// That of the tower's own norms, which no key sets.
const EPS: f32 = 1e-5;

#[derive(Deserialize)]
struct Config {
    hidden_size: HiddenSize,
    intermediate_size: Width,
    num_hidden_layers: Layers,
    num_attention_heads: Heads,
    patch_size: Patch,
    hidden_act: HiddenAct,
}

#[derive(Deserialize)]
struct ProjectorConfig {
    spatial_merge_size: Merge,
    projector_hidden_act: HiddenAct,
    multimodal_projector_bias: Flag,
}

#[derive(Debug)]
struct Pixtral {
    processor: Processor,
    width: usize,
    layers: usize,
    head_dim: usize,
    theta: f64,
    mlp: FeedForward,
    projector: Projector,
}

#[derive(Debug)]
struct Projector {
    text_width: usize,
    eps: f32,
    activation: Activation,
    biased: bool,
}

fn from_config(configs: &Configs) -> Result<Box<dyn Tower>> {
    let json = &configs.vision.clone().with_defaults(&json!({"hidden_size": 1024, "intermediate_size": 4096,
        "num_hidden_layers": 24, "num_attention_heads": 16, "patch_size": 16, "hidden_act": "gelu"}));
    let config: Config = json.parse()?;
    let whole = configs.whole.clone().with_defaults(&json!({"spatial_merge_size": 2, "projector_hidden_act": "gelu"}));
    expect(&whole, "vision_feature_layer", &json!(-1))?;
    let of_projector: ProjectorConfig = whole.parse()?;
    let of_images = &configs.preprocessor.clone().with_defaults(&preprocessor::clip_defaults());
    let sizing =
        Sizing::Within { longest: preprocessor::edge(of_images, "size", "longest_edge", Side::MAX)?.unwrap_or(1024) };
    Ok(Box::new(Pixtral {
        processor: preprocessor::processor(of_images, sizing, config.patch_size.0, of_projector.spatial_merge_size.0)?,
        width: config.hidden_size.0,
        layers: config.num_hidden_layers.0,
        head_dim: layers::head_dim(
            json,
            "num_attention_heads",
            [config.hidden_size.0, config.num_attention_heads.0],
            4,
        )?,
        theta: layers::theta(json, 10_000.0)?,
        mlp: FeedForward::new(config.intermediate_size.0, config.hidden_act.0),
        projector: Projector {
            text_width: configs.text_width(5120)?,
            eps: whole.text_part()?.field::<Epsilon>("rms_norm_eps")?.map_or(EPS, |it| it.0),
            activation: of_projector.projector_hidden_act.0,
            biased: of_projector.multimodal_projector_bias.0,
        },
    }))
}

impl Tower for Pixtral {
    fn processor(&self) -> Processor {
        self.processor
    }

    fn locate(&self, place: [usize; 2], _: Grid, input: &mut TowerInput) {
        layers::add_place(input, 0, place);
    }

    fn forward(&self, net: &mut Net<'_>, weights: &Folder) -> Recorded {
        let width = self.width;
        let patches = net.plan.patches(self.processor.patch_width());
        let (module, side) = ("model.vision_tower.patch_conv", self.processor.patch);
        let x = layers::PatchKernel { module, outputs: width, side, frames: None, biased: false }
            .apply(net, weights, patches)?;
        let mut x = net.rms_norm("model.vision_tower.ln_pre", x, EPS)?;
        // The axes take a plain RoPE's frequencies in turn.
        let rotations = layers::rotations(net, self.head_dim, self.theta, [0, 1], [0.0, 0.5]);
        let spec = layers::two_way(net, self.head_dim, Some(rotations));
        for layer in 0..self.layers {
            net.enter(&format!("model.vision_tower.transformer.layers.{layer}."));
            let h = net.rms_norm("attention_norm", x, EPS)?;
            let h = layers::attention(net, ["attention", "o_proj"], h, spec, false)?;
            x = net.plan.add(x, h);

            let h = net.rms_norm("ffn_norm", x, EPS)?;
            let h = self.mlp.forward(net, "feed_forward", h)?;
            x = net.plan.add(x, h);
        }
        net.enter("model.multi_modal_projector.");
        self.projector.forward(net, x, self.processor.merge.pow(2))
    }
}

impl Projector {
    fn forward(&self, net: &mut Net<'_>, x: Value, patches: usize) -> Recorded {
        let x = net.rms_norm("norm", x, self.eps)?;
        let cells = net.plan.cells(x, patches);
        // Its matrix has each column of all of a cell's patches together.
        let order = (0..cells.width).map(|column| (column % patches * x.width + column / patches) as u32);
        let cells = net.plan.change_basis(cells, Basis { order: Some(order.collect()), signs: None, block: 1 });
        let h = net.linear("patch_merger.merging_layer", cells, x.width, false)?;
        let modules = [("linear_1", self.text_width), ("linear_2", self.text_width)];
        layers::perceptron(net, modules, h, self.activation, self.biased)
    }
}
