//! SigLIP's encoder, which SmolVLM and Gemma 3 share: square views, learned positions, LayerNorms before each block, and biases
//! everywhere.

use ternion_formats::gguf;

use super::prelude::*;

#[derive(Deserialize)]
struct Config {
    hidden_size: HiddenSize,
    intermediate_size: Width,
    num_hidden_layers: Layers,
    num_attention_heads: Heads,
    image_size: Side,
    patch_size: Patch,
    hidden_act: HiddenAct,
    layer_norm_eps: Epsilon,
}

#[derive(Debug)]
pub struct Siglip {
    pub width: usize,
    /// Of a view, in pixels.
    pub side: usize,
    pub patch: usize,
    pub eps: f32,
    inner: usize,
    layers: usize,
    head_dim: usize,
    activation: Activation,
}

impl Siglip {
    /// `json` has the defaults of the sizes, in which its classes differ.
    pub fn from_config(json: Object) -> Result<Self> {
        let json = json.with_defaults(&json!({"intermediate_size": 3072, "num_hidden_layers": 12, "image_size": 224,
            "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}));
        let config: Config = json.parse()?;
        let (width, side, patch) = (config.hidden_size.0, config.image_size.0, config.patch_size.0);
        if !side.is_multiple_of(patch) {
            return Err(json.error("image_size", format_args!("is {side}, which is not whole patches of {patch}")));
        }
        Ok(Self {
            width,
            side,
            patch,
            eps: config.layer_norm_eps.0,
            inner: config.intermediate_size.0,
            layers: config.num_hidden_layers.0,
            head_dim: layers::head_dim(&json, "num_attention_heads", [width, config.num_attention_heads.0], 1)?,
            activation: config.hidden_act.0,
        })
    }

    /// Along each side of a view.
    pub fn patches(&self) -> usize {
        self.side / self.patch
    }

    pub fn locate(&self, [row, column]: [usize; 2], input: &mut TowerInput) {
        input.tokens.push((row * self.patches() + column) as u32);
    }

    /// Gives a row for each patch. Its names start with `root`.
    pub fn forward(&self, net: &mut Net<'_>, weights: &dyn Weights, root: &str) -> Recorded {
        let Self { width, patch, eps, .. } = *self;
        let patches = net.plan.patches(3 * patch * patch);
        let module = &format!("{root}.embeddings.patch_embedding");
        let x = layers::PatchKernel { module, outputs: width, side: patch, frames: 1, biased: true }
            .apply(net, weights, patches)?;
        let table = net.embedding(&format!("{root}.embeddings.position_embedding"), self.patches().pow(2), width)?;
        let positions = net.plan.embed(table);
        let mut x = net.plan.add(x, positions);
        let attention = layers::Attention::new(net, self.head_dim, None);
        for layer in 0..self.layers {
            net.enter(&format!("{root}.encoder.layers.{layer}."));
            let h = net.layer_norm("layer_norm1", x, eps)?;
            let h = attention.forward(net, ["self_attn", "out_proj"], h, true)?;
            x = net.plan.add(x, h);

            let h = net.layer_norm("layer_norm2", x, eps)?;
            let h = layers::perceptron(net, [("mlp.fc1", self.inner), ("mlp.fc2", width)], h, self.activation, true)?;
            x = net.plan.add(x, h);
        }
        net.leave_layers();
        net.layer_norm(&format!("{root}.post_layernorm"), x, eps)
    }
}

/// The settings and the names of an mmproj file whose tower has this `root`, and which has these `own` modules besides.
pub fn from_mmproj(file: &Mmproj<'_>, root: &str, own: gguf::Names) -> Result<Form> {
    const IN_LAYER: gguf::Names = &[
        ("layer_norm1", "ln1"),
        ("self_attn.q_proj", "attn_q"),
        ("self_attn.k_proj", "attn_k"),
        ("self_attn.v_proj", "attn_v"),
        ("self_attn.out_proj", "attn_out"),
        ("layer_norm2", "ln2"),
    ];
    let mut vision =
        file.vision_config(json!({"image_size": file.size("image_size", Side::MAX)?, "layer_norm_eps": file.eps()?}))?;
    // Older files have the two names of a block's projections the wrong way round, and some state another width than theirs.
    let is_swapped = matches!(file.shape("v.blk.0.ffn_down.weight"), Some(&[rows, cols]) if rows != cols && vision["hidden_size"] == cols);
    let (mlp, up): (gguf::Names, _) = match is_swapped {
        true => (&[("mlp.fc1", "ffn_down"), ("mlp.fc2", "ffn_up")], "v.blk.0.ffn_down.weight"),
        false => (&[("mlp.fc1", "ffn_up"), ("mlp.fc2", "ffn_down")], "v.blk.0.ffn_up.weight"),
    };
    if let Some(&[inner, _]) = file.shape(up) {
        vision["intermediate_size"] = inner.into();
    }
    let layers = format!("{root}.encoder.layers");
    let mut names = [file.names(own, &layers, IN_LAYER)?, file.names(&[], &layers, mlp)?].concat();
    let outer = [
        ("embeddings.patch_embedding", "patch_embd"),
        ("embeddings.position_embedding", "position_embd"),
        ("post_layernorm", "post_ln"),
    ];
    names.extend(outer.map(|(asked, stored)| (format!("v.{stored}"), format!("{root}.{asked}"))));
    Ok(Form { config: json!({"vision_config": vision}), names, ..Form::default() })
}
