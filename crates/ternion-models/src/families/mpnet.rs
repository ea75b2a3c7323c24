//! MPNet: RoBERTa without token types, and with one bias on the scores of all layers, by the distance between two tokens.

use super::bert::{self, Bert};
use super::prelude::*;
use super::roberta;

pub const FAMILY: Family = Family {
    safetensors: folder::TensorMap {
        prefixes: &[
            ("model.layers.", "mpnet.encoder.layer."),
            ("model.embed_tokens.", "mpnet.embeddings.word_embeddings."),
            ("model.", "mpnet."),
        ],
        root: "mpnet.",
        ..folder::TensorMap::USUAL
    },
    ..Family::new(&["mpnet"], defaults, from_config)
};

/// Half are for earlier tokens and the token itself, and half for later ones.
const BUCKETS: usize = 32;
/// All distances from this on share a bucket.
const REACH: isize = 128;

fn defaults() -> Json {
    inherit(json!({"vocab_size": 30_527}), bert::defaults())
}

#[derive(Debug)]
struct Mpnet(Bert);

fn from_config(json: &Object) -> Result<Box<dyn Network>> {
    config::expect(json, "relative_attention_num_buckets", &BUCKETS.into())?;
    let json = json.clone().with("type_vocab_size", 0.into());
    Ok(Box::new(Mpnet(bert::read(&json, 2, roberta::CLASSIFIER)?)))
}

impl Network for Mpnet {
    fn decoder(&self) -> &Decoder {
        &self.0.decoder
    }

    fn is_two_way(&self) -> bool {
        true
    }

    fn forward(&self, net: &mut Net<'_>) -> Recorded {
        let heads = self.0.attention.heads;
        let table = net.table_numbers("model.encoder.relative_attention_bias", BUCKETS, heads)?;
        let table = &table;
        let of_head = |head| (-REACH..=REACH).map(move |offset| table[bucket(offset) * heads + head]);
        let bias = net.plan.vector((0..heads).flat_map(of_head).collect());
        let names =
            ["attention.attn.q", "attention.attn.k", "attention.attn.v", "attention.attn.o", "attention.LayerNorm"];
        self.0.forward_with(net, names, Some(bias))
    }

    fn classify(&self, net: &mut Net<'_>, x: Value, labels: usize) -> Recorded {
        self.0.classify(net, x, labels)
    }
}

/// Of a key this far after its query. The first 8 distances have a bucket each, and then each doubling has two.
fn bucket(offset: isize) -> usize {
    let distance = offset.unsigned_abs();
    let of_distance = if distance < 8 { distance } else { (2 + distance.pow(2).ilog2() as usize).min(BUCKETS / 2 - 1) };
    if offset > 0 { BUCKETS / 2 + of_distance } else { of_distance }
}
