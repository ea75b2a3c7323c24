//! Gemma 4's tower: the blocks of its language model over an image of any shape, with a learned position for each row and each
//! column, and a RoPE on both. A cell's mean is perhaps standardized, and then normalized and projected.
//!
//! In the small models, each projection clamps its input and its result to the ranges that it was trained with.

use ternion_plan::{Norm, Projection};

use super::prelude::*;

pub(super) const KIND: Kind = Kind { model_types: &["gemma4"], safetensors: NAMES, from_config };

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
    text_width: usize,
    two_way: TwoWay,
    pad_token: u32,
}

fn from_config(configs: &Configs) -> Result<Box<dyn Tower>> {
    let json = &configs.vision.clone().with_defaults(&json!({"hidden_size": 768, "intermediate_size": 3072,
        "num_hidden_layers": 16, "num_attention_heads": 12, "num_key_value_heads": 12, "head_dim": 64, "patch_size": 16,
        "hidden_activation": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6, "pooling_kernel_size": 3,
        "position_embedding_size": 10_240}));
    let config: Config = json.parse()?;
    let heads @ [queries, keys] = [config.num_attention_heads.0, config.num_key_value_heads.0];
    if !queries.is_multiple_of(keys) {
        return Err(json.error("num_key_value_heads", format_args!("is {keys}, which does not divide {queries} heads")));
    }
    let of_images = &configs.preprocessor.clone().with_defaults(&json!({"resample": 3, "do_normalize": false}));
    let (merge, positions) = (config.pooling_kernel_size.0, config.position_embedding_size.0);
    // A thin image has all of its cells along one axis.
    let cells =
        of_images.integer("max_soft_tokens", 1..=positions / merge)?.unwrap_or(280.min(positions / merge).max(1));
    let mut processor = preprocessor::processor(of_images, Sizing::Filling { cells }, config.patch_size.0, merge)?;
    processor.scalings = processor.scalings.map(|[factor, addend]| [2.0 * factor, 2.0 * addend - 1.0]);
    let text = configs.whole.text_part()?;
    let looks_ahead = text.string("use_bidirectional_attention")? == Some("vision");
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
        text_width: configs.text_width(2304)?,
        two_way: if looks_ahead { TwoWay::InWindows } else { TwoWay::Nowhere },
        pad_token: text.integer("pad_token_id", 0..=VocabSize::MAX)?.unwrap_or(0) as u32,
    }))
}

impl Tower for Gemma4 {
    fn processor(&self) -> Processor {
        self.processor
    }

    fn sight(&self) -> Sight {
        Sight { two_way: self.two_way, ..Sight::default() }
    }

    fn stand_in(&self) -> Option<u32> {
        Some(self.pad_token)
    }

    fn locate(&self, place @ [row, column]: [usize; 2], _: Grid, input: &mut TowerInput) {
        layers::add_place(input, column, place);
        input.types.push((self.positions + row) as u32);
    }

    fn forward(&self, net: &mut Net<'_>, weights: &Folder) -> Recorded {
        let Self { width, head_dim, eps, .. } = *self;
        let mut x = self.embed(net, weights)?;
        let rotations = layers::rotations(net, head_dim, self.theta, [1, 0], [0.0; 2]);
        let value_norm = Some(net.bare_norm(head_dim, eps));
        let spec = AttentionSpec { scale: 1.0, value_norm, ..layers::two_way(net, head_dim, Some(rotations)) };
        for layer in 0..self.layers {
            let block = Block { tower: self, weights, prefix: format!("model.vision_tower.encoder.layers.{layer}.") };
            net.enter(&block.prefix);
            let h = net.rms_norm("input_layernorm", x, eps)?;
            let h = block.attend(net, h, spec)?;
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
        net.linear("model.embed_vision.embedding_projection", x, self.text_width, false)
    }
}

impl Gemma4 {
    fn embed(&self, net: &mut Net<'_>, weights: &Folder) -> Recorded {
        let patches = net.plan.patches(self.processor.patch_width());
        let x = net.linear("model.vision_tower.patch_embedder.input_proj", patches, self.width, false)?;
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
    weights: &'a Folder,
    prefix: String,
}

impl Block<'_> {
    /// Each axis turns the two halves of its own half of a head. With the middle quarters swapped, that is an ordinary RoPE.
    fn attend(&self, net: &mut Net<'_>, x: Value, spec: AttentionSpec) -> Recorded {
        let Gemma4 { width, head_dim, eps, heads, .. } = *self.tower;
        let [queries, keys] = heads.map(|heads| heads * head_dim);
        let modules = [("self_attn.q_proj", queries), ("self_attn.k_proj", keys), ("self_attn.v_proj", keys)];
        let swap = |index, it| if index < 2 { layers::with_quarters_swapped(&it, head_dim) } else { it };
        let qkv = self.project(net, x, modules, swap)?;
        let mut norm = |name: &str| -> Recorded<Norm> {
            let mut factors = net.numbers(name, head_dim)?;
            factors[head_dim / 4..3 * head_dim / 4].rotate_left(head_dim / 4);
            Ok(net.plan.norm(factors, eps))
        };
        let norms = Some([norm("self_attn.q_norm.weight")?, norm("self_attn.k_norm.weight")?]);
        let (h, _) = net.plan.attention(qkv, AttentionSpec { norms, ..spec });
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
            let (numbers, _) =
                layers::numbers(self.weights, &format!("{}{module}.{side}_{end}", self.prefix), &[&[], &[1]])?;
            Ok(numbers[0] as f32)
        };
        Ok([bound("min")?, bound("max")?])
    }
}
