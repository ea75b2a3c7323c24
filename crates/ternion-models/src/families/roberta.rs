//! RoBERTa, XLM-R and CamemBERT: BERT whose positions start after the id of the padding, with a classifier that needs no
//! pooler.

use super::bert;
use super::prelude::*;

pub const FAMILY: Family = Family {
    safetensors: folder::TensorMap {
        prefixes: &[
            ("model.layers.", "roberta.encoder.layer."),
            ("model.embed_tokens.", "roberta.embeddings.word_embeddings."),
            ("model.", "roberta."),
        ],
        root: "roberta.",
        ..bert::FAMILY.safetensors
    },
    ..Family::new(&["xlm-roberta", "roberta", "camembert"], defaults, from_config)
};

pub const CLASSIFIER: [&str; 2] = ["classifier.dense", "classifier.out_proj"];

fn defaults() -> Json {
    inherit(json!({"pad_token_id": 1}), bert::defaults())
}

fn from_config(json: &Object) -> Result<Box<dyn Network>> {
    let padding = json.require::<Size<{ VocabSize::MAX }, 0>>("pad_token_id")?.0;
    Ok(Box::new(bert::read(json, padding + 1, CLASSIFIER)?))
}
