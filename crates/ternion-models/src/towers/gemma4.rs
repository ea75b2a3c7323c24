//! Gemma 4's tower: the blocks of its language model over an image of any shape, with a learned position for each row and each
//! column, and a RoPE on both. A cell's mean is perhaps standardized, and then normalized and projected.
//!
//! In the small models, each projection clamps its input and its result to the ranges that it was trained with.

use ternion_plan::{Norm, Projection};

use super::prelude::*;

pub(super) const KIND: Kind =
    Kind { model_types: &["gemma4"], safetensors: NAMES, from_config, projector_type: "gemma4v", from_mmproj };

#[derive(Deserialize)]
struct Config {
    hidden_size: HiddenSize,
    intermediate_size: Width,
    num_hidden_layers: Layers,
    num_attention_heads: Heads,
    num_key_value_heads: Heads,
    head_dim: HeadDim,
    hidden_activation: HiddenAct,
    rms_norm_eps: Epsilon,
    patch_size: Patch,
    pooling_kernel_size: Merge,
    position_embedding_size: Size<{ 1 << 20 }>,
    use_clipped_linears: Flag,
    standardize: Flag,
}

#[derive(Debug)]
struct Gemma4 {
    processor: Processor,
    width: usize,
    inner: usize,
    layers: usize,
    /// Those of the queries, and those of the keys.
    heads: [usize; 2],
    head_dim: usize,
    theta: f64,
    activation: Activation,
    eps: f32,
    /// On each axis.
    positions: usize,
    is_clamped: bool,
    is_standardized: bool,
    text: Text,
}

/// What Gemma 4's two kinds of tower know of their language model.
#[derive(Debug)]
pub struct Text {
    pub width: usize,
    /// Whether the tokens of an image see one another both ways.
    pub looks_ahead: bool,
    pub pad_token: u32,
    pub markup: Markup,
}

impl Text {
    pub fn from_config(configs: &Configs<'_>) -> Result<Self> {
        let json = configs.whole.text_part()?;
        let ends = [configs.token("boi_token", "<|image>"), configs.token("eoi_token", "<image|>")];
        Ok(Self {
            width: configs.text_width(2304)?,
            looks_ahead: json.string("use_bidirectional_attention")? == Some("vision"),
            pad_token: json.integer("pad_token_id", 0..=VocabSize::MAX)?.unwrap_or(0) as u32,
            markup: Markup { ends, ..Markup::repeating(configs.token("image_token", "<|image|>")) },
        })
    }
}

/// For a tower that has positions for so many `cells` along an axis. A thin image has all of its cells along one.
pub fn processor(configs: &Configs<'_>, cells: usize, patch: usize, merge: usize) -> Result<Processor> {
    let json = &configs.preprocessor.clone().with_defaults(&json!({"resample": 3, "do_normalize": false}));
    let cells = json.integer("max_soft_tokens", 1..=cells)?.unwrap_or(cells.clamp(1, 280));
    preprocessor::processor(json, Sizing::Filling { cells }, patch, merge)
}

fn from_config(configs: &Configs<'_>) -> Result<Box<dyn Tower>> {
    let json = &configs.vision.clone().with_defaults(&json!({"hidden_size": 768, "intermediate_size": 3072,
        "num_hidden_layers": 16, "num_attention_heads": 12, "num_key_value_heads": 12, "head_dim": 64, "patch_size": 16,
        "hidden_activation": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6, "pooling_kernel_size": 3,
        "position_embedding_size": 10_240}));
    let config: Config = json.parse()?;
    let heads @ [queries, keys] = [config.num_attention_heads.0, config.num_key_value_heads.0];
    if !queries.is_multiple_of(keys) {
        return Err(json.error("num_key_value_heads", format_args!("is {keys}, which does not divide {queries} heads")));
    }
    let (merge, positions) = (config.pooling_kernel_size.0, config.position_embedding_size.0);
    let mut processor = processor(configs, positions / merge, config.patch_size.0, merge)?;
    processor.scalings = processor.scalings.map(|[factor, addend]| [2.0 * factor, 2.0 * addend - 1.0]);
    Ok(Box::new(Gemma4 {
        processor,
        width: config.hidden_size.0,
        inner: config.intermediate_size.0,
        layers: config.num_hidden_layers.0,
        heads,
        head_dim: layers::head_dim(json, "num_attention_heads", [queries * config.head_dim.0, queries], 4)?,
        theta: layers::theta(json, 100.0)?,
        activation: config.hidden_activation.0,
        eps: config.rms_norm_eps.0,
        positions,
        is_clamped: config.use_clipped_linears.0,
        is_standardized: config.standardize.0,
        text: Text::from_config(configs)?,
    }))
}

impl Tower for Gemma4 {
    fn processor(&self) -> Processor {
        self.processor
    }

    fn markup(&self) -> &Markup {
        &self.text.markup
    }

    fn sight(&self) -> Sight {
        Sight { two_way: if self.text.looks_ahead { TwoWay::InWindows } else { TwoWay::Nowhere }, ..Sight::default() }
    }

    fn stand_in(&self) -> Option<u32> {
        Some(self.text.pad_token)
    }

    fn locate(&self, place @ [row, column]: [usize; 2], _: Grid, input: &mut TowerInput) {
        layers::add_place(input, column, place);
        input.types.push((self.positions + row) as u32);
    }

    fn forward(&self, net: &mut Net<'_>, weights: &dyn Weights) -> Recorded {
        let Self { width, head_dim, eps, .. } = *self;
        let mut x = self.embed(net, weights)?;
        let rotations = layers::rotations(net, head_dim, self.theta, [1, 0], [0.0; 2]);
        let mut attention = layers::Attention::new(net, head_dim, Some(rotations));
        let value_norm = Some(attention.norm(net, vec![1.0; head_dim], eps));
        attention.spec = AttentionSpec { scale: 1.0, value_norm, ..attention.spec };
        for layer in 0..self.layers {
            let block = Block { tower: self, weights, prefix: format!("model.vision_tower.encoder.layers.{layer}.") };
            net.enter(&block.prefix);
            let h = net.rms_norm("input_layernorm", x, eps)?;
            let h = block.attend(net, h, attention)?;
            x = net.add_normed(x, "post_attention_layernorm", h, eps)?;

            let h = net.rms_norm("pre_feedforward_layernorm", x, eps)?;
            let [gate, up] =
                block.project(net, h, [("mlp.gate_proj", self.inner), ("mlp.up_proj", self.inner)], |_, it| it)?;
            let h = net.plan.gate(self.activation, gate, up);
            let [h] = block.project(net, h, [("mlp.down_proj", width)], |_, it| it)?;
            x = net.add_normed(x, "post_feedforward_layernorm", h, eps)?;
        }
        net.leave_layers();

        let mut x = layers::pooled(net, x, self.processor.merge.pow(2), (width as f32).sqrt());
        if self.is_standardized {
            let means = net.numbers("model.vision_tower.std_bias", width)?;
            let (less_means, scales) = (
                net.plan.vector(means.iter().map(|it| -it).collect()),
                net.vector("model.vision_tower.std_scale", width)?,
            );
            let centred = net.plan.add(x, less_means);
            x = net.plan.multiply(centred, scales);
        }
        let norm = net.bare_norm(width, eps);
        let x = net.plan.rms_norm(x, norm);
        net.linear("model.embed_vision.embedding_projection", x, self.text.width, false)
    }
}

impl Gemma4 {
    fn embed(&self, net: &mut Net<'_>, weights: &dyn Weights) -> Recorded {
        let patches = net.plan.patches(self.processor.patch_width());
        let (module, side) = ("model.vision_tower.patch_embedder.input_proj", self.processor.patch);
        let x = layers::PatchKernel { module, outputs: self.width, side, frames: 1, biased: false }
            .apply(net, weights, patches)?;
        // The columns' positions, and then the rows'.
        let name = "model.vision_tower.patch_embedder.position_embedding_table";
        let (table, _) = weights.tensor(name, &[&[2, self.positions, self.width]])?;
        let table = net.plan.matrix(table);
        let (of_column, of_row) = (net.plan.embed(table), net.plan.embed_token_types(table));
        let x = net.plan.add(x, of_column);
        Ok(net.plan.add(x, of_row))
    }
}

/// One layer, which `net` has entered.
struct Block<'a> {
    tower: &'a Gemma4,
    weights: &'a dyn Weights,
    prefix: String,
}

impl Block<'_> {
    /// Each axis turns the two halves of its own half of a head. With the middle quarters swapped, that is an ordinary RoPE.
    fn attend(&self, net: &mut Net<'_>, x: Value, mut attention: layers::Attention) -> Recorded {
        let Gemma4 { width, head_dim, eps, heads, .. } = *self.tower;
        let [queries, keys] = heads.map(|heads| heads * head_dim);
        let modules = [("self_attn.q_proj", queries), ("self_attn.k_proj", keys), ("self_attn.v_proj", keys)];
        let arrange =
            |index, it| attention.padded(if index < 2 { layers::with_quarters_swapped(&it, head_dim) } else { it });
        let qkv = self.project(net, x, modules, arrange)?;
        let mut norm = |name: &str| -> Recorded<Norm> {
            let mut factors = net.numbers(name, head_dim)?;
            factors[head_dim / 4..3 * head_dim / 4].rotate_left(head_dim / 4);
            Ok(attention.norm(net, factors, eps))
        };
        attention.spec.norms = Some([norm("self_attn.q_norm.weight")?, norm("self_attn.k_norm.weight")?]);
        let h = attention.attend(net, qkv);
        let [h] = self.project(net, h, [("self_attn.o_proj", width)], |_, it| it)?;
        Ok(h)
    }

    /// Each of `modules` has its name and its outputs. `arrange` gets each one's index and weights.
    fn project<const N: usize>(
        &self,
        net: &mut Net<'_>,
        x: Value,
        modules: [(&str, usize); N],
        arrange: impl Fn(usize, Projection) -> Projection,
    ) -> Recorded<[Value; N]> {
        let mut loaded = Vec::new();
        for (index, (module, outputs)) in modules.into_iter().enumerate() {
            let projection = arrange(index, net.load(&format!("{module}.linear"), x, outputs, false)?);
            loaded.push((projection, self.range(module, "input")?, self.range(module, "output")?));
        }
        // Those with the same range of inputs are one product.
        let mut results: [Value; N] = if loaded.iter().all(|it| it.1 == loaded[0].1) {
            let x = net.plan.clamp(x, loaded[0].1);
            net.project(x, std::array::from_fn(|index| loaded[index].0.clone()))
        } else {
            std::array::from_fn(|index| {
                let x = net.plan.clamp(x, loaded[index].1);
                net.project(x, [loaded[index].0.clone()])[0]
            })
        };
        results.iter_mut().zip(&loaded).for_each(|(result, &(.., range))| *result = net.plan.clamp(*result, range));
        Ok(results)
    }

    /// The least and the most of one `side` of a projection.
    fn range(&self, module: &str, side: &str) -> Recorded<[f32; 2]> {
        if !self.tower.is_clamped {
            return Ok([f32::NEG_INFINITY, f32::INFINITY]);
        }
        let bound = |end: &str| -> Recorded<f32> {
            let name = format!("{}{module}.{side}_{end}", self.prefix);
            Ok(layers::floats(&self.weights.tensor(&name, &[&[], &[1]])?.0, &name)?[0] as f32)
        };
        Ok([bound("min")?, bound("max")?])
    }
}

fn from_mmproj(file: &Mmproj<'_>) -> Result<Form> {
    const LAYERS: &str = "model.vision_tower.encoder.layers";
    let outer = &[
        ("model.vision_tower.patch_embedder.input_proj", "v.patch_embd"),
        ("model.vision_tower.patch_embedder.position_embedding_table", "v.position_embd.weight"),
        ("model.vision_tower.std_bias", "v.std_bias"),
        ("model.vision_tower.std_scale", "v.std_scale"),
        ("model.embed_vision.embedding_projection", "mm.input_projection"),
    ];
    let norms = &[
        ("input_layernorm", "ln1"),
        ("self_attn.q_norm", "attn_q_norm"),
        ("self_attn.k_norm", "attn_k_norm"),
        ("post_attention_layernorm", "attn_post_norm"),
        ("pre_feedforward_layernorm", "ln2"),
        ("post_feedforward_layernorm", "ffn_post_norm"),
    ];
    let projections = &[
        ("self_attn.q_proj", "attn_q"),
        ("self_attn.k_proj", "attn_k"),
        ("self_attn.v_proj", "attn_v"),
        ("self_attn.o_proj", "attn_out"),
        ("mlp.gate_proj", "ffn_gate"),
        ("mlp.up_proj", "ffn_up"),
        ("mlp.down_proj", "ffn_down"),
    ];
    let mut names = file.names(outer, LAYERS, norms)?;
    for (stored, asked) in file.names(&[], LAYERS, projections)? {
        names.extend([(format!("{stored}.weight"), format!("{asked}.linear.weight")), (stored, asked)]);
    }
    let side = |tensor: &str, axis: usize| file.shape(tensor).and_then(|shape| shape.get(axis).copied());
    let head_dim = side("v.blk.0.attn_q_norm.weight", 0);
    let key_heads = side("v.blk.0.attn_k.weight", 0).zip(head_dim).and_then(|(rows, each)| rows.checked_div(each));
    let vision = file.vision_config(
        json!({"head_dim": head_dim, "num_key_value_heads": key_heads, "rms_norm_eps": file.eps()?,
        "pooling_kernel_size": file.size_or("projector.scale_factor", Merge::MAX, 3)?,
        "position_embedding_size": side("v.position_embd.weight", 1), "standardize": file.shape("v.std_bias").is_some(),
        "use_clipped_linears": file.shape("v.blk.0.attn_q.input_max").is_some()}),
    )?;
    Ok(Form { config: json!({"vision_config": vision}), names, ..Form::default() })
}
