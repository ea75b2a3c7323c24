//! The tower of Qwen3-VL and Qwen3.5: SigLIP's blocks over an image of any shape, with a RoPE on two axes, and learned positions that
//! are interpolated to its grid. A perceptron takes each cell's patches side by side.
//!
//! Qwen3-VL has more such *mergers* on some earlier layers, whose features are added after the language model's first layers.

use ternion_formats::rows::select;

use super::prelude::*;

pub(super) const KIND: Kind = Kind {
    model_types: &["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "qwen4_exp", "qwen4", "qwen4_moe"],
    safetensors: TensorMap { aliases: &[("visual.", "vision_tower.")], ..NAMES },
    from_config,
    projector_type: "qwen3vl_merger",
    from_mmproj,
};

const EPS: f32 = 1e-6;
/// The learned positions around a patch, as steps down and across from the first. Their shares follow the patch's pixels.
const CORNERS: [[usize; 2]; 4] = [[0, 0], [0, 1], [1, 0], [1, 1]];

#[derive(Deserialize)]
struct Config {
    hidden_size: HiddenSize,
    intermediate_size: Width,
    depth: Layers,
    num_heads: Heads,
    patch_size: Patch,
    temporal_patch_size: Size<8>,
    spatial_merge_size: Merge,
    out_hidden_size: HiddenSize,
    num_position_embeddings: Size<{ 1 << 20 }, 4>,
    hidden_act: HiddenAct,
}

#[derive(Debug)]
struct Qwen {
    processor: Processor,
    markup: Markup,
    width: usize,
    inner: usize,
    layers: usize,
    head_dim: usize,
    theta: f64,
    activation: Activation,
    frames: usize,
    /// The rows of the table of positions, which is a square.
    positions: usize,
    /// The layers that have a merger of their own.
    tapped: Vec<usize>,
    text_width: usize,
    /// See [`Sight::sections`].
    sections: [usize; 2],
}

fn from_config(configs: &Configs<'_>) -> Result<Box<dyn Tower>> {
    let json =
        &configs.vision.clone().with_defaults(&json!({"hidden_size": 1152, "intermediate_size": 4304, "depth": 27,
        "num_heads": 16, "patch_size": 16, "temporal_patch_size": 2, "spatial_merge_size": 2, "out_hidden_size": 3584,
        "num_position_embeddings": 2304, "hidden_act": "gelu_pytorch_tanh"}));
    let config: Config = json.parse()?;
    let has_taps = configs.whole.string("model_type")?.is_some_and(|name| name.starts_with("qwen3_vl"));
    let text = configs.whole.text_part()?;
    let rope = text.object("rope_scaling")?.or(text.object("rope_parameters")?);
    let stated = rope.map(|it| it.field::<[Size<{ HeadDim::MAX }, 0>; 3]>("mrope_section")).transpose()?.flatten();
    let sections = stated.map_or(if has_taps { [20, 20] } else { [11, 10] }, |[_, rows, columns]| [rows.0, columns.0]);
    let listed = json.field::<LayerList>("deepstack_visual_indexes")?.map_or_else(|| vec![8, 16, 24], |it| it.0);
    let tapped = if has_taps { listed } else { Vec::new() };
    if !tapped.is_sorted_by(|a, b| a < b) || tapped.last().is_some_and(|&last| last >= config.depth.0) {
        return Err(json.error("deepstack_visual_indexes", "must be layers of the tower, in rising order"));
    }
    let of_images = &configs.preprocessor.clone().with_defaults(&preprocessor::clip_defaults());
    // The `size` counts pixels here, and older keys overrule it.
    let pixels = |older: &str, key: &str, default: usize| -> Result<usize> {
        let most = Side::MAX.pow(2);
        Ok(of_images.integer(older, 1..=most)?.or(preprocessor::edge(of_images, "size", key, most)?).unwrap_or(default))
    };
    let (least, most) =
        (pixels("min_pixels", "shortest_edge", 56 * 56)?, pixels("max_pixels", "longest_edge", 28 * 28 * 1280)?);
    Ok(Box::new(Qwen {
        processor: preprocessor::processor(
            of_images,
            Sizing::Area { least, most },
            config.patch_size.0,
            config.spatial_merge_size.0,
        )?,
        markup: Markup {
            frame: [
                configs.token("vision_start_token", "<|vision_start|>"),
                configs.token("vision_end_token", "<|vision_end|>"),
            ],
            ..Markup::repeating(configs.token("image_token", "<|image_pad|>"))
        },
        width: config.hidden_size.0,
        inner: config.intermediate_size.0,
        layers: config.depth.0,
        head_dim: layers::head_dim(json, "num_heads", [config.hidden_size.0, config.num_heads.0], 4)?,
        theta: layers::theta(json, 10_000.0)?,
        activation: config.hidden_act.0,
        frames: config.temporal_patch_size.0,
        positions: config.num_position_embeddings.0,
        tapped,
        sections,
        text_width: config.out_hidden_size.0,
    }))
}

impl Tower for Qwen {
    fn processor(&self) -> Processor {
        self.processor
    }

    fn markup(&self) -> &Markup {
        &self.markup
    }

    fn sight(&self) -> Sight {
        Sight { deep_layers: self.tapped.len(), sections: Some(self.sections), ..Sight::default() }
    }

    fn locate(&self, place @ [row, column]: [usize; 2], grid: Grid, input: &mut TowerInput) {
        let side = self.positions.isqrt();
        // The corners of the grid lie on those of the table. The last step ends on the table's edge, and does not start there.
        let [(top, down), (left, across)] = [(row, grid.height), (column, grid.width)].map(|(at, count)| {
            let exact = (at * (side - 1)) as f32 / (count - 1).max(1) as f32;
            let first = (exact as usize).min(side - 2);
            (first, [1.0 - (exact - first as f32), exact - first as f32])
        });
        input.patches.extend(CORNERS.map(|[y, x]| down[y] * across[x]));
        layers::add_place(input, top * side + left, place);
    }

    fn forward(&self, net: &mut Net<'_>, weights: &dyn Weights) -> Recorded {
        let width = self.width;
        let mut x = self.embed(net, weights)?;
        let rotations = layers::rotations(net, self.head_dim, self.theta, [0, 1], [0.0; 2]);
        let attention = layers::Attention::new(net, self.head_dim, Some(rotations));
        let mut taps = Vec::new();
        for layer in 0..self.layers {
            net.enter(&format!("model.visual.blocks.{layer}."));
            let h = net.layer_norm("norm1", x, EPS)?;
            let qkv =
                net.project(h, net.load_split("attn.qkv", h, (1, [width; 3]), true)?.map(|it| attention.padded(it)));
            let h = attention.attend(net, qkv);
            let h = net.linear("attn.proj", h, width, true)?;
            x = net.plan.add(x, h);

            let h = net.layer_norm("norm2", x, EPS)?;
            let modules = [("mlp.linear_fc1", self.inner), ("mlp.linear_fc2", width)];
            let h = layers::perceptron(net, modules, h, self.activation, true)?;
            x = net.plan.add(x, h);
            taps.extend(self.tapped.contains(&layer).then_some(x));
        }

        // The last merger normalizes each patch, and the others a whole cell.
        let patches = self.processor.merge.pow(2);
        net.enter("model.visual.merger.");
        let x = net.layer_norm("norm", x, EPS)?;
        let cells = net.plan.cells(x, patches);
        let mut features = self.merge(net, cells)?;
        for (index, tap) in taps.into_iter().enumerate() {
            net.enter(&format!("model.visual.deepstack_merger_list.{index}."));
            let cells = net.plan.cells(tap, patches);
            let cells = net.layer_norm("norm", cells, EPS)?;
            let own = self.merge(net, cells)?;
            features = net.plan.join(features, own, 1);
        }
        Ok(features)
    }
}

impl Qwen {
    fn embed(&self, net: &mut Net<'_>, weights: &dyn Weights) -> Recorded {
        let (pixels, side) = (self.processor.patch_width(), self.positions.isqrt());
        let given = net.plan.patches(pixels + CORNERS.len());
        let patches = net.plan.slice(given, 1, 0..pixels);
        let (module, frames) = ("model.visual.patch_embed.proj", self.frames);
        let kernel =
            layers::PatchKernel { module, outputs: self.width, side: self.processor.patch, frames, biased: true };
        let mut x = kernel.apply(net, weights, patches)?;
        let table = net.load_table("model.visual.pos_embed", self.positions, self.width)?;
        for (index, [down, across]) in CORNERS.into_iter().enumerate() {
            // A token names the first corner, so each of the others has the table from its own row on.
            let shifted =
                net.plan.matrix(select(&table, std::slice::from_ref(&(down * side + across..self.positions))));
            let position = net.plan.embed(shifted);
            let share = net.plan.slice(given, 1, pixels + index..pixels + index + 1);
            let part = net.plan.multiply(position, share);
            x = net.plan.add(x, part);
        }
        Ok(x)
    }

    fn merge(&self, net: &mut Net<'_>, cells: Value) -> Recorded {
        let modules = [("linear_fc1", cells.width), ("linear_fc2", self.text_width)];
        layers::perceptron(net, modules, cells, Activation::Gelu, true)
    }
}

fn from_mmproj(file: &Mmproj<'_>) -> Result<Form> {
    let outer = &[
        ("model.visual.patch_embed.proj", "v.patch_embd"),
        ("model.visual.pos_embed", "v.position_embd"),
        ("model.visual.merger.norm", "v.post_ln"),
        ("model.visual.merger.linear_fc1", "mm.0"),
        ("model.visual.merger.linear_fc2", "mm.2"),
    ];
    let inner = &[
        ("norm1", "ln1"),
        ("attn.qkv", "attn_qkv"),
        ("attn.proj", "attn_out"),
        ("norm2", "ln2"),
        ("mlp.linear_fc1", "ffn_up"),
        ("mlp.linear_fc2", "ffn_down"),
    ];
    let mut names = file.names(outer, "model.visual.blocks", inner)?;
    let tapped = Vec::from_iter(
        (0..file.layers()?).filter(|layer| file.shape(&format!("v.deepstack.{layer}.fc1.weight")).is_some()),
    );
    for (index, layer) in tapped.iter().enumerate() {
        let name = |(asked, stored)| {
            (format!("v.deepstack.{layer}.{stored}"), format!("model.visual.deepstack_merger_list.{index}.{asked}"))
        };
        names.extend([("norm", "norm"), ("linear_fc1", "fc1"), ("linear_fc2", "fc2")].map(name));
    }
    let vision = file.vision_config(json!({"depth": file.layers()?, "num_heads": file.size("attention.head_count", Heads::MAX)?,
        "spatial_merge_size": file.size_or("spatial_merge_size", Merge::MAX, 2)?, "deepstack_visual_indexes": tapped,
        "out_hidden_size": file.size("projection_dim", HiddenSize::MAX)?,
        "num_position_embeddings": (file.size("image_size", Side::MAX)? / file.size("patch_size", Patch::MAX)?).pow(2)}))?;
    // Few files state these, and every published processor has the same.
    let pixels = |key, usual| file.size_or(key, Side::MAX.pow(2), usual);
    let preprocessor =
        json!({"min_pixels": pixels("image_min_pixels", 1 << 16)?, "max_pixels": pixels("image_max_pixels", 1 << 24)?});
    let model_type = if tapped.is_empty() { "qwen3_5" } else { "qwen3_vl" };
    Ok(Form {
        config: json!({"model_type": model_type, "vision_config": vision}),
        preprocessor,
        names,
        ..Form::default()
    })
}
