//! Gemma 4's assistant: a few narrow layers of Gemma 4 that have no cache, and read those of the model's last two kinds of layer.
//!
//! Its input is a projection of the model's embedding of a token, and the hidden state before that. All of its guesses are made
//! at that token's position. Some rank only the tokens of a few clusters, and here the whole vocabulary is ranked.

use std::path::Path;

use ternion_formats::gguf::Gguf;
use ternion_formats::json::Object;
use ternion_formats::{Result, folder};
use ternion_plan::LinearLayer;

use super::{DraftHead, Head, expect_size, lacks, last_states, open_folder};
use crate::ModelConfig;
use crate::config::values::HiddenSize;
use crate::families::gemma4::{self, Gemma4};
use crate::gguf::Metadata;
use crate::layers::{Decoder, Net, Recorded, Trace};

/// That of its GGUF files.
pub const ARCHITECTURE: &str = "gemma4-assistant";

struct Assistant {
    layers: Gemma4,
}

pub fn claims(file: &Object) -> bool {
    file.get("model_type").is_some_and(|name| name == "gemma4_assistant" || name == "gemma4_unified_assistant")
}

pub fn from_folder(path: &Path, file: &Object, model: &ModelConfig) -> Result<DraftHead> {
    let is_unified = file.get("model_type").is_some_and(|name| name == "gemma4_unified_assistant");
    let json = if is_unified { gemma4::UNIFIED.complete(file) } else { gemma4::FAMILY.complete(file) }?;
    let layers = gemma4::read_config(&json.with("num_kv_shared_layers", 0.into()))?;
    let states = file.field::<HiddenSize>("backbone_hidden_size")?.map_or(1536, |width| width.0);
    expect_fit(path, &layers.decoder, states, model)?;
    let is_tied = file.flag("tie_word_embeddings")? != Some(false);
    let weights = open_folder(path, file, &folder::TensorMap::USUAL, layers.decoder.hidden_size, is_tied)?;
    let tied_head = weights.has_tied_head()?;
    Ok(DraftHead { head: Box::new(Assistant { layers }), weights: Some(Box::new(weights)), tied_head })
}

pub fn from_gguf(mut file: Gguf, model: &ModelConfig) -> Result<DraftHead> {
    // The file counts all of its layers as ones that predict further tokens, and that borrow.
    for key in ["nextn_predict_layers", "attention.shared_kv_layers"] {
        file.metadata = file.metadata.with(&format!("{ARCHITECTURE}.{key}"), 0.into());
    }
    let metadata = Metadata::new(&file.metadata, &file.tensors)?;
    metadata.refuse_other_keys(&[gemma4::GGUF_KEYS, &["embedding_length_out"]].concat())?;
    let (layers, map) = gemma4::read_gguf(&metadata)?;
    expect_fit(
        file.metadata.path(),
        &layers.decoder,
        metadata.require::<HiddenSize>("embedding_length_out")?.0,
        model,
    )?;
    let ends = &[("pre_projection", "nextn.pre_projection"), ("post_projection", "nextn.post_projection")];
    let mut map = map.with_outer_names(ends);
    map.spare.push("masked_embd_".into());
    let head = Box::new(Assistant { layers });
    Ok(DraftHead { head, weights: Some(file.into_weights(map)?), tied_head: true })
}

fn expect_fit(path: &Path, own: &Decoder, states: usize, model: &ModelConfig) -> Result<()> {
    expect_size(path, "hidden size", states, model.hidden_size())?;
    expect_size(path, "vocabulary's size", own.vocab_size, model.vocab_size)
}

impl Head for Assistant {
    fn record(&self, net: &mut Net<'_>, model: &Trace) -> Recorded {
        let Decoder { vocab_size, hidden_size, eps, .. } = self.layers.decoder;
        if !self.layers.can_borrow(model.caches) {
            return Err(lacks("cache of the right shape"));
        }
        let of_model = last_states(net, model)?;
        let [states, own_states] = net.plan.end_following(of_model);

        let embeddings = model.embedding.as_ref().ok_or_else(|| lacks("embedding"))?.of_tokens(net);
        let both = net.plan.join(embeddings, own_states, 1);
        let x = net.linear("pre_projection", both, hidden_size, false)?;
        net.plan.rotate_ahead();
        net.trace.keeps_all_rows = true;
        let x = self.layers.run_layers(net, x, 0, model.caches)?;
        net.leave_layers();
        let x = net.rms_norm("model.norm", x, eps)?;
        let next = net.linear("post_projection", x, states.width, false)?;
        net.plan.pass_on(next, states);

        let x = net.plan.outputs(x);
        let head = match net.tied_head {
            true => LinearLayer::tied(net.embedding("model.embed_tokens", vocab_size, hidden_size)?),
            false => net.layer("lm_head", [hidden_size, vocab_size], false)?,
        };
        let [logits] = net.plan.project(x, [head]);
        Ok(logits)
    }
}
