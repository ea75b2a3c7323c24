//! Embeddings in OpenAI's shape, and reranking in Cohere's and Jina's. The options are those of vLLM and of the others.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Serialize;
use serde_json::{Value, json};
use ternion_service::{Embeddings, Input, Scores, Wording, unique_id};

use crate::error::Names;
use crate::models::Encoder;
use crate::read::{Field, Fields, unsupported};
use crate::{ApiError, Record, Result};

/// Of one request.
const MAX_INPUTS: usize = 16_384;
/// Of one request. A body of text alone has fewer.
const MAX_TOKENS: usize = 1 << 22;
/// Of one response, in which each takes about 12 bytes.
const MAX_NUMBERS: usize = 1 << 23;

/// A request that has been queued. Its work gives what writes the response, which takes a while if it is large.
pub type Queued = std::pin::Pin<Box<dyn Future<Output = Result<Box<dyn FnOnce() -> String + Send>>> + Send>>;

fn blame(field: &'static str) -> impl Fn(ternion_service::Error) -> ApiError + Copy {
    move |error| ApiError::of_service(error, Names { prompt: field, schema: field, stop: field })
}

fn wording(body: &mut Fields, truncates_by_default: bool) -> Result<Wording> {
    unsupported::refuse_any(body, unsupported::IN_ENCODING)?;
    // Cohere's clients name the end that is cut.
    let truncation = |field: Field| {
        if field.value.is_string() { Ok(field.one_of(&["END", "NONE"])? == "END") } else { field.boolean() }
    };
    let limit = |field: Field| if field.value == -1 { Ok(usize::MAX) } else { field.count(1..=u32::MAX) };
    let max_tokens = body.get("truncate_prompt_tokens", limit)?;
    let max_document_tokens = body.get("max_tokens_per_doc", limit)?;
    Ok(Wording {
        prompt: body.get("instruction", Field::string)?,
        prompt_name: body.get_any(&["prompt_name", "input_type"], Field::string)?,
        truncates: body
            .get("truncate", truncation)?
            .unwrap_or(truncates_by_default || max_tokens.or(max_document_tokens).is_some()),
        max_tokens,
        max_document_tokens,
        max_total_tokens: Some(MAX_TOKENS),
    })
}

fn check_count(list: &Field) -> Result<()> {
    if list.value.get(MAX_INPUTS).is_none() {
        Ok(())
    } else {
        Err(list.refuse(format!("the limit is {MAX_INPUTS} texts")))
    }
}

/// A text, a list of token ids, or a list of either.
pub fn inputs(field: Field) -> Result<Vec<Input>> {
    let one = |field: Field| match field.value {
        Value::String(text) => Ok(Input::Text(text)),
        Value::Array(_) => field.list(|token| Ok(token.count(0..=u32::MAX)? as u32)).map(Input::Tokens),
        Value::Null | Value::Bool(_) | Value::Number(_) | Value::Object(_) => {
            Err(field.expected("a string or a list of token ids"))
        }
    };
    if !field.value.is_array() || field.value[0].is_number() {
        return Ok(vec![one(field)?]);
    }
    check_count(&field).and_then(|()| field.list(one))
}

impl Encoder {
    /// Queues `inputs` with the options in `body`. `write` is given the model's name and the vectors.
    pub fn embed_with(
        self,
        inputs: &[Input],
        mut body: Fields,
        truncates_by_default: bool,
        record: Record,
        write: impl FnOnce(&str, Embeddings) -> String + Send + 'static,
    ) -> Result<Queued> {
        let dimensions = body.get("dimensions", |field| field.count(1..=u32::MAX))?;
        let numbers = inputs.len() * dimensions.unwrap_or(usize::MAX).min(self.service.dimensions());
        if numbers > MAX_NUMBERS {
            let problem =
                format!("the response would have {numbers} numbers, and the limit is {MAX_NUMBERS}; send fewer texts");
            return Err(ApiError::field("input", problem));
        }
        let sequences = self.service.frame(inputs, &wording(&mut body, truncates_by_default)?);
        let pending = sequences.and_then(|it| self.service.embed(it, dimensions)).map_err(blame("input"))?;
        Ok(Box::pin(async move {
            let encoder = self;
            let embeddings = pending.await.map_err(blame("input"))?;
            record.encoded(embeddings.tokens, embeddings.truncated);
            let name = encoder.name.clone();
            Ok(Box::new(move || write(&name, embeddings)) as _)
        }))
    }

    /// `/v1/embeddings`
    pub fn embeddings(self, body: Value, record: Record) -> Result<Queued> {
        let mut body = Fields::of_body(body)?;
        let inputs = inputs(body.require("input")?)?;
        if inputs.is_empty() {
            return Err(ApiError::field("input", "there must be at least one text"));
        }
        let is_base64 = body.get("encoding_format", |format| format.one_of(&["float", "base64"]))? == Some("base64");
        self.embed_with(&inputs, body, false, record, move |model, embeddings| {
            write_embeddings(model, embeddings, is_base64)
        })
    }

    /// `/v1/rerank`
    pub fn rerank(self, body: Value, record: Record) -> Result<Queued> {
        let mut body = Fields::of_body(body)?;
        let query = body.require("query")?.string()?;
        let text = |it: Field| if it.value.is_object() { it.object()?.require("text")?.string() } else { it.string() };
        let documents = body.require("documents").and_then(|list| check_count(&list).and_then(|()| list.list(text)))?;
        // vLLM's clients send a zero for all.
        let top = body.get_any(&["top_n", "top_k"], |field| field.count(0..=u32::MAX))?.filter(|&count| count > 0);
        let returns_documents = body.get("return_documents", Field::boolean)?.unwrap_or(true);
        let pending =
            self.service.rerank(&query, &documents, &wording(&mut body, false)?).map_err(blame("documents"))?;
        Ok(Box::pin(async move {
            let encoder = self;
            let scores = pending.await.map_err(blame("documents"))?;
            record.encoded(scores.tokens, scores.truncated);
            let name = encoder.name.clone();
            Ok(Box::new(move || write_ranking(&name, &scores, top, returns_documents.then_some(&documents))) as _)
        }))
    }
}

fn usage(tokens: usize) -> Value {
    json!({"prompt_tokens": tokens, "total_tokens": tokens})
}

/// As a tree of values, each number would take 72 bytes, and be written with the digits of an `f64`.
fn write_embeddings(model: &str, Embeddings { results, tokens, .. }: Embeddings, is_base64: bool) -> String {
    #[derive(Serialize)]
    struct List<'a> {
        object: &'static str,
        model: &'a str,
        data: Vec<Item>,
        usage: Value,
    }
    #[derive(Serialize)]
    struct Item {
        object: &'static str,
        index: usize,
        embedding: Vector,
    }
    #[derive(Serialize)]
    #[serde(untagged)]
    enum Vector {
        Floats(Vec<f32>),
        Base64(String),
    }
    let item = |(index, numbers): (usize, Vec<f32>)| {
        let embedding = match is_base64 {
            true => {
                Vector::Base64(BASE64_STANDARD.encode(Vec::from_iter(numbers.iter().flat_map(|it| it.to_le_bytes()))))
            }
            false => Vector::Floats(numbers),
        };
        Item { object: "embedding", index, embedding }
    };
    let list =
        List { object: "list", model, data: results.into_iter().enumerate().map(item).collect(), usage: usage(tokens) };
    serde_json::to_string(&list).expect("its keys are strings")
}

/// From the best. Of equal scores, the earlier document comes first.
fn write_ranking(model: &str, scores: &Scores, top: Option<usize>, documents: Option<&[String]>) -> String {
    let mut ranked = Vec::from_iter(scores.results.iter().enumerate());
    ranked.sort_by(|(_, a), (_, b)| b.total_cmp(a));
    let result = |(index, score): (usize, &f32)| {
        let mut result = json!({"index": index, "relevance_score": score});
        if let Some(documents) = documents {
            result["document"] = json!({"text": documents[index]});
        }
        result
    };
    let results = Value::from_iter(ranked.into_iter().take(top.unwrap_or(usize::MAX)).map(result));
    json!({"id": unique_id("rerank-"), "object": "list", "model": model, "results": results, "usage": usage(scores.tokens)}).to_string()
}
