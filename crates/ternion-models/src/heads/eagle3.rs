//! EAGLE-3: one layer of Llama, which attends over a token's embedding and a state side by side.
//!
//! The first state is a projection of three of the model's layers' inputs, and each later one is the layer's own result. Its
//! logits are usually for only the commonest tokens. It may have an embedding of its own, or take the model's.

use std::path::Path;

use serde_json::{Value as Json, json};
use ternion_formats::gguf::Gguf;
use ternion_formats::json::Object;
use ternion_formats::{Error, Result, Weights, folder};
use ternion_plan::{Value, WeightSource};

use super::{DraftHead, Head, KINDS, Step, expect_size, follow_model, lacks, open_folder};
use crate::ModelConfig;
use crate::config::values::{Epsilon, Flag, HiddenSize, Width};
use crate::config::{self, Rotary};
use crate::families::llama;
use crate::gguf::Metadata;
use crate::layers::{Attention, Decoder, Embedding, FeedForward, Net, Recorded, Trace};

const SAFETENSORS: folder::TensorMap =
    folder::TensorMap { aliases: &[("layers.0.", "midlayer.")], ..folder::TensorMap::USUAL };
/// That of its GGUF files.
pub const ARCHITECTURE: &str = "eagle3";
const TABLE: &str = "model.embed_tokens";
const TAPS: &str = "eagle_aux_hidden_state_layer_ids";

struct Eagle {
    decoder: Decoder,
    attention: Attention,
    mlp: FeedForward,
    /// The layers of the model whose inputs it reads.
    taps: Vec<usize>,
    /// Whether those are normalized together first.
    norms_taps: bool,
    /// Whether the residual stream starts from the state after its norm.
    norms_residual: bool,
    has_table: bool,
    has_head: bool,
    /// The token of each of its logits, unless it has them all.
    tokens: Option<Vec<u32>>,
}

/// Refuses the heads that are not of this kind.
pub fn check_kind(file: &Object) -> Result<()> {
    let classes = file.strings("architectures")?.unwrap_or_default();
    let is_other = |class: &&str| !class.contains("Eagle3") && *class != "LlamaForCausalLM";
    if classes.iter().any(is_other) || file.get("speculators_model_type").is_some_and(|kind| kind != "eagle3") {
        return Err(file.error("architectures", format_args!("is that of another kind of draft head; {KINDS}")));
    }
    Ok(())
}

pub fn from_folder(path: &Path, file: &Object, model: &ModelConfig) -> Result<DraftHead> {
    check_kind(file)?;
    let json = file.object("transformer_layer_config")?.unwrap_or_else(|| file.clone());
    let json = json.with_defaults(&json!({"num_hidden_layers": 1})).with_defaults(&llama::defaults());
    config::expect(&json, "num_hidden_layers", &1.into())?;
    let nested = file.object("eagle_config")?;
    for keys in [file].into_iter().chain(&nested) {
        let usual =
            [("use_aux_hidden_state", true), ("fc_norm", false), ("norm_output", false), ("parallel_drafting", false)];
        usual.into_iter().try_for_each(|(key, usual)| config::expect(keys, key, &Json::Bool(usual)))?;
    }
    let is_set = |key| Ok::<_, Error>(file.is_set(key)? || nested.as_ref().map_or(Ok(false), |it| it.is_set(key))?);
    // The trainers that nest this list count a layer's output, and the others its input.
    let of_outputs = nested.as_ref().map(|it| it.field::<Vec<u16>>(TAPS)).transpose()?.flatten();
    let of_outputs = of_outputs.map(|layers| layers.into_iter().map(|layer| usize::from(layer) + 1).collect());
    let layers = model.layers();
    let taps = file.field(TAPS)?.or(of_outputs).unwrap_or_else(|| vec![2, layers / 2, layers.saturating_sub(3)]);

    let mut decoder = config::decoder(&json, json.require::<Epsilon>("rms_norm_eps")?)?;
    let attention = config::attention(&json, &mut decoder, Rotary::Whole)?.with_bias(json.is_set("attention_bias")?);
    let activation = config::activation(&json)?;
    let mlp = FeedForward::new(json.require::<Width>("intermediate_size")?.0, activation);
    let states = file.field::<HiddenSize>("target_hidden_size")?.map_or(decoder.hidden_size, |width| width.0);
    expect_size(path, "hidden size", states, model.hidden_size())?;
    let weights = open_folder(path, file, &SAFETENSORS, decoder.hidden_size, false)?;
    // Here each token is stored as its distance from its logit's index.
    let tokens =
        weights.longs("d2t")?.map(|offsets| (0..).zip(offsets).map(|(at, offset)| offset.saturating_add(at)).collect());
    let eagle = Eagle {
        norms_taps: is_set("norm_before_fc")?,
        norms_residual: is_set("norm_before_residual")?,
        ..Eagle::new(decoder, attention, mlp, taps)
    };
    eagle.with_weights(path, Box::new(weights), tokens, model)
}

pub fn from_gguf(file: Gguf, model: &ModelConfig) -> Result<DraftHead> {
    let metadata = Metadata::new(&file.metadata, &file.tensors)?;
    metadata.refuse_other_keys(&["target_layers", "target_hidden_size", "norm_before_residual", "norm_before_fc"])?;
    config::expect(&file.metadata, "eagle3.block_count", &1.into())?;
    let mut decoder = metadata.decoder_for(metadata.rows("token_embd").unwrap_or(model.vocab_size))?;
    let attention = metadata.attention(&mut decoder, Rotary::Whole)?;
    let path = file.metadata.path().to_owned();
    expect_size(&path, "hidden size", metadata.require::<HiddenSize>("target_hidden_size")?.0, model.hidden_size())?;
    let map =
        llama::permuted_tensors(&metadata, &decoder, &attention).with_names("", &[("hidden_norm", "attn_norm_2")]);
    let taps = file.metadata.require("eagle3.target_layers")?;
    let is_set = |key| metadata.get::<Flag>(key).map(|flag| flag.is_some_and(|it| it.0));
    let eagle = Eagle {
        norms_taps: is_set("norm_before_fc")?,
        norms_residual: is_set("norm_before_residual")?,
        ..Eagle::new(decoder, attention, metadata.feed_forward(&decoder)?, taps)
    };
    let weights =
        file.into_weights(map.with_outer_names(&[("model.fc", "fc"), ("model.input_norm", "enc.output_norm")]))?;
    let tokens = weights.longs("d2t")?;
    eagle.with_weights(&path, weights, tokens, model)
}

impl Eagle {
    fn new(decoder: Decoder, attention: Attention, mlp: FeedForward, taps: Vec<usize>) -> Self {
        let (norms_taps, norms_residual, has_table, has_head, tokens) = Default::default();
        Self { decoder, attention, mlp, taps, norms_taps, norms_residual, has_table, has_head, tokens }
    }

    /// Refuses a head that does not fit `model`. `tokens` are those of its logits.
    fn with_weights(
        mut self,
        path: &Path,
        weights: Box<dyn Weights>,
        tokens: Option<Vec<i64>>,
        model: &ModelConfig,
    ) -> Result<DraftHead> {
        if self.taps.is_empty() || self.taps.iter().any(|&layer| layer >= model.layers()) {
            let (taps, layers) = (&self.taps[..self.taps.len().min(8)], model.layers());
            return Err(Error::file(
                path,
                format_args!("this head reads the layers {taps:?}, and the model has {layers}"),
            ));
        }
        expect_size(path, "vocabulary's size", self.decoder.vocab_size, model.vocab_size)?;
        [self.has_table, self.has_head] = [TABLE, "lm_head"].map(|module| weights.has_module(module));
        if !self.has_table || !self.has_head {
            expect_size(path, "hidden size", self.decoder.hidden_size, model.hidden_size())?;
        }
        let known = |token: i64| u32::try_from(token).ok().filter(|&token| (token as usize) < model.vocab_size);
        let refusal = || Error::file(path, "tensor `d2t` names a token that the model does not have");
        let tokens = tokens.filter(|tokens| self.has_head && !tokens.is_empty());
        self.tokens =
            tokens.map(|all| all.into_iter().map(known).collect::<Option<_>>().ok_or_else(refusal)).transpose()?;
        Ok(DraftHead { head: Box::new(self), weights: Some(weights), tied_head: false })
    }

    /// The states that it starts from, for every token.
    fn fuse_taps(&self, net: &mut Net<'_>, model: &Trace) -> Recorded {
        let mut all = None;
        for &layer in &self.taps {
            let x = net.plan.tap(*model.layer_inputs.get(layer).ok_or_else(|| lacks("such layers"))?);
            let x = net.plan.copy(x);
            all = Some(all.map_or(x, |earlier| net.plan.join(earlier, x, 1)));
        }
        let mut all = all.expect("it has taps");
        if self.norms_taps {
            all = net.rms_norm("model.input_norm", all, self.decoder.eps)?;
        }
        net.linear("model.fc", all, self.decoder.hidden_size, false)
    }
}

impl Head for Eagle {
    fn record(&self, net: &mut Net<'_>, model: &Trace) -> Recorded {
        let Self { decoder: Decoder { vocab_size, hidden_size, eps, .. }, ref attention, .. } = *self;
        let embedding = match self.has_table {
            true => Embedding { table: net.embedding(TABLE, vocab_size, hidden_size)?, basis: None },
            false => model.embedding.clone().ok_or_else(|| lacks("embedding"))?,
        };
        let of_model = self.fuse_taps(net, model)?;
        net.enter("model.layers.0.");
        let embedding_norm = net.norm("input_layernorm", hidden_size, eps)?;
        let state_norm = net.norm("hidden_norm", hidden_size, eps)?;
        // The residual stream, and the input of attention.
        let inputs = |net: &mut Net<'_>, embeddings: Value, states: Value| {
            let embeddings = net.plan.rms_norm(embeddings, embedding_norm);
            let normed = net.plan.rms_norm(states, state_norm);
            (if self.norms_residual { normed } else { states }, net.plan.join(embeddings, normed, 1))
        };

        let Step { states, residual: x, input: h, key_value: [k, v], cache, spec } =
            follow_model(net, &embedding, attention, of_model, inputs)?;
        let q = attention.load_query(net, "self_attn", h)?;
        let q = net.plan.layer(q, 1.0);
        let qkv = net.plan.project(h, [q, k, v]);
        let h = net.plan.attention_in(cache, qkv, spec);
        let h = attention.output(net, "self_attn", h)?;
        let x = net.plan.add(x, h);
        let x = llama::feed_forward(net, &self.decoder, self.decoder.layers, &self.mlp, x)?;
        net.plan.pass_on(x, states);

        net.leave_layers();
        let x = net.rms_norm("model.norm", states, eps)?;
        if !self.has_head {
            return Ok(model.unembedding.as_ref().ok_or_else(|| lacks("head"))?.apply(net, x));
        }
        let logits = net.linear("lm_head", x, self.tokens.as_ref().map_or(vocab_size, Vec::len), false)?;
        Ok(self.tokens.as_ref().map_or(logits, |tokens| net.plan.widen_logits(logits, tokens, vocab_size)))
    }

    fn reads_last_states(&self) -> bool {
        false
    }
}
