//! `/api/embed`, and the older `/api/embeddings`. In both, a text that is too long is cut unless the request says no.

use serde::Serialize;
use serde_json::Value;
use ternion_service::{Embeddings, Input};

use crate::encoding::{Queued, inputs};
use crate::models::Encoder;
use crate::read::{Field, Fields};
use crate::{Record, Result};

/// Its vectors have a length of one, whatever the model's modules say.
pub fn embed(encoder: Encoder, body: Value, record: Record) -> Result<Queued> {
    #[derive(Serialize)]
    struct Response<'a> {
        model: &'a str,
        embeddings: Vec<Vec<f32>>,
        total_duration: u64,
        load_duration: u64,
        prompt_eval_count: usize,
    }
    let mut body = Fields::of_body(body)?;
    let asked_for = body.get("model", Field::string)?;
    // With no input, a request only loads its model.
    let inputs = body.take("input").filter(|input| input.value != "").map(inputs).transpose()?.unwrap_or_default();
    encoder.embed_with(&inputs, body, true, record.clone(), move |model, Embeddings { mut results, tokens, .. }| {
        results.iter_mut().for_each(|vector| Embeddings::normalize(vector));
        let [total_duration, load_duration, ..] = record.durations().map(|time| time.as_nanos() as u64);
        let model = asked_for.as_deref().unwrap_or(model);
        let response =
            Response { model, embeddings: results, total_duration, load_duration, prompt_eval_count: tokens };
        serde_json::to_string(&response).expect("its keys are strings")
    })
}

/// One vector, for `prompt`.
pub fn embed_one(encoder: Encoder, body: Value, record: Record) -> Result<Queued> {
    #[derive(Serialize)]
    struct Response {
        embedding: Vec<f32>,
    }
    let mut body = Fields::of_body(body)?;
    let inputs = Vec::from_iter(body.get("prompt", Field::string)?.filter(|text| !text.is_empty()).map(Input::Text));
    encoder.embed_with(&inputs, body, true, record, |_, mut embeddings| {
        serde_json::to_string(&Response { embedding: embeddings.results.pop().unwrap_or_default() })
            .expect("its keys are strings")
    })
}
