//! The sizes of the shared layers, under llama.cpp's keys.

use ternion_formats::gguf::{Fused, TensorMap, floats};
use ternion_formats::{Error, Result};
use ternion_plan::{Activation, ExpertGroups, LatentShape, Routing, ScanShape};

use super::Metadata;
use crate::config::values::*;
use crate::config::{self, HeadKeys, LatentWidth, Rotary, RotaryWidth};
use crate::layers::{Attention, Decoder, Experts, FeedForward, LatentAttention, Rope, RopeScaling, Yarn};

impl Metadata<'_> {
    /// A decoder with RMSNorm, without the layers that predict further tokens.
    pub fn decoder(&self) -> Result<Decoder> {
        self.decoder_with(self.require("attention.layer_norm_rms_epsilon")?)
    }

    /// Likewise, for a draft head that may have no embedding to show its `vocab_size`.
    pub fn decoder_for(&self, vocab_size: usize) -> Result<Decoder> {
        self.sizes(self.require("attention.layer_norm_rms_epsilon")?, || Ok(vocab_size))
    }

    /// Likewise, with norms that have this epsilon.
    pub fn decoder_with(&self, eps: Epsilon) -> Result<Decoder> {
        self.sizes(eps, || {
            let missing = || Error::file(self.entries.path(), "tensor `token_embd.weight` is missing");
            let embedding = self.tensors.get("token_embd.weight").ok_or_else(missing)?;
            let rows = Some(embedding.shape[0]).filter(|rows| (1..=VocabSize::MAX).contains(rows));
            rows.ok_or_else(|| embedding.error(format_args!("must have from 1 to {} rows", VocabSize::MAX)))
        })
    }

    fn sizes(&self, Epsilon(eps): Epsilon, vocab_size: impl FnOnce() -> Result<usize>) -> Result<Decoder> {
        let key = self.key("block_count");
        let blocks = self.entries.size(&key, 2 * Layers::MAX)?;
        let layers = blocks - self.entries.integer(&self.key("nextn_predict_layers"), 0..=blocks - 1)?.unwrap_or(0);
        if layers > Layers::MAX {
            return Err(self.entries.error(&key, format_args!("must be at most {}, but is {blocks}", Layers::MAX)));
        }
        let hidden_size = self.require::<HiddenSize>("embedding_length")?.0;
        Ok(Decoder {
            vocab_size: vocab_size()?,
            hidden_size,
            layers,
            context: self.require::<Context>("context_length")?.0,
            eps,
            embedding_scale: 1.0,
            logit_scale: 1.0,
            logit_cap: None,
            padding_rows: 0,
        })
    }

    /// A map of the tensors of `decoder`, with no names for those of its layers yet.
    pub fn tensor_map(&self, decoder: &Decoder) -> TensorMap {
        TensorMap::new(self.architecture, decoder.layers)
    }

    /// Plain attention, whose projections have biases if the file does. Its RoPE may extend the context of `decoder`.
    pub fn attention(&self, decoder: &mut Decoder, rotary: Rotary) -> Result<Attention> {
        let mut attention = self.heads(decoder, self.get("attention.head_count_kv")?, "")?;
        if rotary != Rotary::None {
            let rope = self.rope(attention.head_dim, rotary, decoder.context)?;
            config::extend_context(decoder, &rope);
            attention.rope = Some(rope);
        }
        Ok(attention)
    }

    /// Attention without RoPE. `ending` ends the keys of its heads' lengths.
    pub fn heads(&self, decoder: &Decoder, kv_heads: Option<Heads>, ending: &str) -> Result<Attention> {
        let [key_length, value_length] = ["key", "value"].map(|which| format!("attention.{which}_length{ending}"));
        let stated =
            HeadKeys { heads: self.require("attention.head_count")?, kv_heads, head_dim: self.get(&key_length)? };
        let keys =
            ["attention.head_count", "attention.head_count_kv", &key_length, "embedding_length"].map(|it| self.key(it));
        let attention = stated.check(self.entries, keys.each_ref().map(String::as_str), decoder.hidden_size)?;
        if self.get::<HeadDim>(&value_length)?.is_some_and(|width| width.0 != attention.head_dim) {
            return Err(self.entries.error(&self.key(&value_length), "must equal the length of the keys"));
        }
        Ok(attention)
    }

    /// Latent attention. Its RoPE may extend the context of `decoder`.
    pub fn latent_attention(&self, decoder: &mut Decoder) -> Result<LatentAttention> {
        // The usual keys have the sizes of the cache, but for the first files.
        let length = |which| match self.get::<HeadDim>(&format!("attention.{which}_length_mla"))? {
            Some(length) => Ok(length.0),
            None => self.require::<HeadDim>(&format!("attention.{which}_length")).map(|length| length.0),
        };
        let (head_dim, key) = (length("key")?, "rope.dimension_count");
        let turned = config::whole_pairs(self.entries, &self.key(key), self.require::<RotaryWidth>(key)?)?;
        if turned >= head_dim {
            return Err(self.entries.error(&self.key(key), format_args!("must be less than a head's {head_dim}")));
        }
        let mut rope = self.rope(turned, Rotary::Whole, decoder.context)?;
        let mut growth = 1.0;
        // The converter multiplies `mscale_all_dim` by 0.1, and drops `mscale`, which equals it in every model.
        if let (RopeScaling::Yarn(yarn), Some(Correction(tenth))) =
            (&mut rope.scaling, self.get("rope.scaling.yarn_log_multiplier")?)
        {
            (growth, yarn.attention_factor) = (Yarn::growth(yarn.factor, 10.0 * tenth), 1.0);
        }
        config::extend_context(decoder, &rope);
        Ok(LatentAttention {
            hidden_size: decoder.hidden_size,
            shape: LatentShape {
                heads: self.require::<Heads>("attention.head_count")?.0,
                latent: self.require::<LatentWidth>("attention.kv_lora_rank")?.0,
                key: head_dim - turned,
                value: length("value")?,
            },
            query_rank: self.get::<HiddenSize>("attention.q_lora_rank")?.map(|rank| rank.0),
            rope,
            is_interleaved: true,
            scale: config::latent_scale(head_dim, growth),
            growth: None,
            bias: false,
            has_joined_maps: false,
        })
    }

    /// The groups that the router of `experts` chooses among first, unless it keeps them all.
    pub fn expert_groups(&self, experts: &Experts) -> Result<Option<ExpertGroups>> {
        let keys = ["expert_group_count", "expert_group_used_count"];
        let count = self.get::<ExpertCount>(keys[0])?.map_or(1, |count| count.0);
        let kept = self.get::<ExpertCount>(keys[1])?.map_or(count, |count| count.0);
        config::expert_groups(self.entries, experts, (&self.key(keys[0]), count), (&self.key(keys[1]), kept))
    }

    /// The one projection that some files have for queries of this width, the keys and the values.
    pub fn fused_qkv(attention: &Attention, queries: usize) -> Fused {
        let keys = attention.kv_heads * attention.head_dim;
        Fused { name: "attn_qkv", runs: 1, parts: vec![("attn_q", queries), ("attn_k", keys), ("attn_v", keys)] }
    }

    /// The gate's nonlinearity, which is SiLU unless the file names another.
    pub fn activation(&self) -> Result<Activation> {
        self.activation_or(Activation::Silu)
    }

    /// Likewise, in a family that usually has another.
    pub fn activation_or(&self, usual: Activation) -> Result<Activation> {
        Ok(self.get::<HiddenAct>("hidden_activation")?.map_or(usual, |stated| stated.0))
    }

    /// A factor or a bound, if the file states it.
    pub fn number(&self, suffix: &str) -> Result<Option<f32>> {
        Ok(self.get::<Multiplier>(suffix)?.map(|number| number.0))
    }

    /// The dense feed-forward block.
    pub fn feed_forward(&self, decoder: &Decoder) -> Result<FeedForward> {
        Ok(FeedForward::new(self.width_of(decoder, "ffn_down")?, self.activation()?))
    }

    pub fn has_experts(&self) -> Result<bool> {
        Ok(self.get::<ExpertCount>("expert_count")?.is_some())
    }

    /// The routed experts.
    pub fn experts(&self, decoder: &Decoder) -> Result<Experts> {
        let count = self.require::<ExpertCount>("expert_count")?.0;
        let key = "expert_used_count";
        let per_token = self.require::<Size<{ Routing::MAX_CHOSEN }>>(key)?.0;
        if per_token > count {
            return Err(self
                .entries
                .error(&self.key(key), format_args!("must be from 1 to {count}, but is {per_token}")));
        }
        let experts = Experts::new(count, per_token, self.width_of(decoder, "ffn_down_exps")?, self.activation()?);
        Ok(Experts { output_scale: self.number("expert_weights_scale")?.unwrap_or(1.0), ..experts })
    }

    /// Each layer's sliding window. Unless the file lists them, the last of each `period` layers has none.
    pub fn windows(&self, decoder: &Decoder, period: usize) -> Result<Vec<Option<usize>>> {
        let window = self.get::<Context>("attention.sliding_window")?.map(|window| window.0);
        let key = self.key("attention.sliding_window_pattern");
        let expected = format_args!("a period, or true or false for each of the {} layers", decoder.layers);
        let periodic = |period| config::mixers::periodic(decoder.layers, period);
        let stated = self.entries.typed(&key, expected, |pattern| match pattern.as_array() {
            Some(list) => list.get(..decoder.layers)?.iter().map(serde_json::Value::as_bool).collect(),
            None => Some(periodic(usize::try_from(pattern.as_u64()?).ok()?)),
        })?;
        Ok(stated.unwrap_or_else(|| periodic(period)).into_iter().map(|slides| window.filter(|_| slides)).collect())
    }

    /// Whether each layer is recurrent.
    pub fn recurrent_layers(&self, decoder: &Decoder) -> Vec<bool> {
        (0..decoder.layers).map(|layer| self.has(layer, "ssm_a")).collect()
    }

    /// The heads of the recurrent layers, and the taps of their convolution.
    pub fn scan(&self) -> Result<(ScanShape, usize)> {
        config::expect_silu(self.entries, &self.key("hidden_activation"))?;
        let heads: Heads = self.require("ssm.time_step_rank")?;
        let heads_key = self.key("ssm.time_step_rank");
        let inner = self.require::<Size<{ Heads::MAX * HeadDim::MAX }>>("ssm.inner_size")?.0;
        if !inner.is_multiple_of(heads.0) || inner / heads.0 > HeadDim::MAX {
            let problem = format!("is {inner}, but must divide into `{heads_key}` heads of at most {}", HeadDim::MAX);
            return Err(self.entries.error(&self.key("ssm.inner_size"), problem));
        }
        let groups = (&*self.key("ssm.group_count"), self.require("ssm.group_count")?);
        let state_size = self.require("ssm.state_size")?;
        let shape = config::check_scan(self.entries, (&heads_key, heads), groups, state_size, Size(inner / heads.0))?;
        Ok((shape, self.require::<Taps>("ssm.conv_kernel")?.0))
    }

    fn width_of(&self, decoder: &Decoder, down: &str) -> Result<usize> {
        Ok(self.inner_width(decoder.layers, down)?.map_or_else(|| self.require("feed_forward_length"), Ok)?.0)
    }

    pub fn rope(&self, head_dim: usize, rotary: Rotary, context: usize) -> Result<Rope> {
        let key = "rope.dimension_count";
        let width = self.get::<HeadDim>(key)?.map_or(head_dim, |width| width.0);
        if width != head_dim && (rotary == Rotary::Whole || width > head_dim || !width.is_multiple_of(2)) {
            let expected = if rotary == Rotary::Whole { "that of a head" } else { "even, and at most that of a head" };
            let problem = format_args!("must be {expected} ({head_dim}) in this architecture, but is {width}");
            return Err(self.entries.error(&self.key(key), problem));
        }
        let divisors = self.divisors("rope_freqs", width)?.unwrap_or_default();
        let theta = self.get::<Theta>("rope.freq_base")?.map_or(1e4, |theta| theta.0);
        Ok(Rope { width, theta, scaling: self.rope_scaling(width, context)?, divisors })
    }

    /// A tensor with a divisor for each frequency of a RoPE of this width.
    fn divisors(&self, name: &str, width: usize) -> Result<Option<Vec<f32>>> {
        let Some(tensor) = self.tensors.get(&format!("{name}.weight")) else { return Ok(None) };
        let divisors = floats(tensor, width / 2)?;
        if divisors.iter().all(|&divisor| divisor >= 1e-6) {
            Ok(Some(divisors))
        } else {
            Err(tensor.error("must be positive"))
        }
    }

    fn rope_scaling(&self, width: usize, context: usize) -> Result<RopeScaling> {
        match [self.divisors("rope_factors_short", width)?, self.divisors("rope_factors_long", width)?] {
            [Some(short), Some(long)] => {
                let original = self.require::<Context>("rope.scaling.original_context_length")?.0;
                let stated = self.get::<Stretch>("rope.scaling.attn_factor")?.map(|factor| factor.0);
                return Ok(config::long_rope([short, long], stated, context as f64 / original as f64, original));
            }
            [None, None] => {}
            _ => {
                return Err(Error::file(
                    self.entries.path(),
                    "only one of LongRoPE's two `rope_factors` tensors is there",
                ));
            }
        }
        let key = self.key("rope.scaling.type");
        let kind = self.entries.string(&key)?.unwrap_or("linear");
        if matches!(kind, "" | "none" | "default") {
            return Ok(RopeScaling::None);
        }
        // The second is the older spelling.
        let factor = self.get("rope.scaling.factor")?.or(self.get("rope.scale_linear")?);
        match (kind, factor) {
            ("linear" | "yarn", None) => Ok(RopeScaling::None),
            ("linear", Some(Stretch(factor))) => Ok(RopeScaling::Linear { factor }),
            ("yarn", Some(Stretch(factor))) => self.yarn(factor, context).map(RopeScaling::Yarn),
            _ => {
                let problem = format_args!("is `{kind:.100}`; only `none`, `linear` and `yarn` are supported");
                Err(self.entries.error(&key, problem))
            }
        }
    }

    pub fn yarn(&self, factor: f64, context: usize) -> Result<Yarn> {
        let original = self.get::<Context>("rope.scaling.original_context_length")?;
        let usual = Yarn::new(factor, original.map_or(context, |original| original.0));
        let setting = |name, usual| {
            self.get::<Correction>(&format!("rope.scaling.yarn_{name}")).map(|stated| stated.map_or(usual, |it| it.0))
        };
        Ok(Yarn {
            beta_fast: setting("beta_fast", usual.beta_fast)?,
            beta_slow: setting("beta_slow", usual.beta_slow)?,
            truncate: self.get::<Flag>("rope.scaling.yarn_truncate")?.is_none_or(|truncate| truncate.0),
            attention_factor: usual.attention_factor / Yarn::growth(factor, setting("log_multiplier", 0.0)?),
            ..usual
        })
    }
}
