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
    projector_type: "pixtral",
    from_mmproj,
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
    markup: Markup,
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

fn from_config(configs: &Configs<'_>) -> Result<Box<dyn Tower>> {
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
        markup: Markup {
            ends: [String::new(), "[IMG_END]".into()],
            row_break: Some("[IMG_BREAK]".into()),
            ..Markup::repeating("[IMG]".into())
        },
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

    fn markup(&self) -> &Markup {
        &self.markup
    }

    fn locate(&self, place: [usize; 2], _: Grid, input: &mut TowerInput) {
        layers::add_place(input, 0, place);
    }

    fn forward(&self, net: &mut Net<'_>, weights: &dyn Weights) -> Recorded {
        let width = self.width;
        let patches = net.plan.patches(self.processor.patch_width());
        let (module, side) = ("model.vision_tower.patch_conv", self.processor.patch);
        let x = layers::PatchKernel { module, outputs: width, side, frames: 1, biased: false }
            .apply(net, weights, patches)?;
        let mut x = net.rms_norm("model.vision_tower.ln_pre", x, EPS)?;
        // The axes take a plain RoPE's frequencies in turn.
        let rotations = layers::rotations(net, self.head_dim, self.theta, [0, 1], [0.0, 0.5]);
        let attention = layers::Attention::new(net, self.head_dim, Some(rotations));
        for layer in 0..self.layers {
            net.enter(&format!("model.vision_tower.transformer.layers.{layer}."));
            let h = net.rms_norm("attention_norm", x, EPS)?;
            let h = attention.forward(net, ["attention", "o_proj"], h, false)?;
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

fn from_mmproj(file: &Mmproj<'_>) -> Result<Form> {
    let outer = &[
        ("model.vision_tower.patch_conv", "v.patch_embd"),
        ("model.vision_tower.ln_pre", "v.pre_ln"),
        ("model.multi_modal_projector.norm", "mm.input_norm"),
        ("model.multi_modal_projector.patch_merger.merging_layer", "mm.patch_merger"),
        ("model.multi_modal_projector.linear_1", "mm.1"),
        ("model.multi_modal_projector.linear_2", "mm.2"),
    ];
    let inner = &[
        ("attention_norm", "ln1"),
        ("attention.q_proj", "attn_q"),
        ("attention.k_proj", "attn_k"),
        ("attention.v_proj", "attn_v"),
        ("attention.o_proj", "attn_out"),
        ("ffn_norm", "ln2"),
        ("feed_forward_gate", "ffn_gate"),
        ("feed_forward_up", "ffn_up"),
        ("feed_forward_down", "ffn_down"),
    ];
    let activation = if file.get::<Flag>("use_silu")?.is_some_and(|it| it.0) { "silu" } else { "gelu" };
    let vision = file.vision_config(
        json!({"hidden_act": activation, "rope_theta": file.get::<Theta>("rope.freq_base")?.map(|it| it.0)}),
    )?;
    let head_dim = file.size("embedding_length", HiddenSize::MAX)? / file.size("attention.head_count", Heads::MAX)?;
    Ok(Form {
        config: json!({"vision_config": vision, "spatial_merge_size": file.size("spatial_merge_size", Merge::MAX)?,
            "multimodal_projector_bias": file.shape("mm.1.bias").is_some()}),
        preprocessor: json!({"size": {"longest_edge": file.size("image_size", Side::MAX)?}}),
        names: file.names(outer, "model.vision_tower.transformer.layers", inner)?,
        interleaved: vec![("q_proj", head_dim), ("k_proj", head_dim)],
    })
}
