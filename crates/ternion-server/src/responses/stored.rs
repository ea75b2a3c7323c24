//! What requests take from the store and leave in it, and the routes that read it.

use std::sync::Arc;

use axum::http::StatusCode;
use serde_json::{Value, json};
use ternion_service::unique_id;
use ternion_text::json;

use super::Responses;
use super::store::{Item, Store, Turn};
use crate::blocks::ProtocolWriter;
use crate::read::{Allowance, Field, Fields, MAX_TEXT_BYTES, images};
use crate::{Api, ApiError, MAX_BODY_BYTES, Result};

const PREVIOUS: &str = "previous_response_id";
/// The keys under which a part has its data.
pub const ATTACHMENTS: [&str; 4] = ["image_url", "file_data", "input_audio", "video_url"];

/// A request's conversation, as far as it has been read.
pub struct Input {
    previous: Option<Arc<Turn>>,
    /// The items of the request itself, if its response is to be stored.
    items: Option<Vec<Arc<Item>>>,
    /// Of all that has been taken from the store.
    stored_bytes: usize,
    /// For parsing that.
    allowance: Allowance,
    /// What the request's own items take in the store, but for their images.
    own_bytes: usize,
}

impl Input {
    pub fn begin(body: &mut Fields, api: &Api) -> Result<Self> {
        let items = body.get("store", Field::boolean)?.unwrap_or(true).then(Vec::new);
        let find = |field: Field| {
            let (_, turn) = api.store.response(&field.string()?).ok_or_else(|| {
                missing("previous response").with_param(PREVIOUS).with_code("previous_response_not_found")
            })?;
            Ok(turn)
        };
        let previous = body.get(PREVIOUS, find)?;
        let stored_bytes = previous.as_ref().map_or(0, |turn| turn.history_bytes);
        check_size(stored_bytes, api)?;
        Ok(Self { previous, items, stored_bytes, allowance: Allowance::default(), own_bytes: 0 })
    }

    pub fn is_stored(&self) -> bool {
        self.items.is_some()
    }

    /// The items before the request's own, if it goes on from a response. Each is parsed only when it is needed.
    pub fn earlier(&mut self) -> Option<impl Iterator<Item = Result<Field>>> {
        let field = |item: &Arc<Item>| Ok(Field { path: PREVIOUS.into(), value: parse(item, &mut self.allowance)? });
        Some(self.previous.as_ref()?.history().into_iter().map(field))
    }

    /// Takes the request's next item, and gives it back, or the one that it refers to.
    pub fn add(&mut self, mut field: Field, api: &Api) -> Result<Field> {
        if let Some(id) = reference(&field.value) {
            let item = api.store.item(id).ok_or_else(|| missing("item").with_param(&field.path))?;
            self.stored_bytes += item.bytes();
            check_size(self.stored_bytes, api)?;
            field.value = parse(&item, &mut self.allowance)?;
            self.items.iter_mut().for_each(|items| items.push(item.clone()));
        } else if let Some(items) = self.items.as_mut().filter(|_| field.value.is_object()) {
            let item = to_store(&mut field.value, api);
            // Tiny items take many times their text, and would push everyone's responses out of the store.
            self.own_bytes += item.bytes().saturating_sub(images::data_bytes(&field.value));
            if self.own_bytes > 2 * MAX_TEXT_BYTES {
                return Err(too_long(self.own_bytes, api));
            }
            items.push(item);
        }
        Ok(field)
    }

    /// Refuses a request whose input the store cannot hold while it is answered.
    pub fn reserve(&self, store: &Store) -> Result<()> {
        if !self.is_stored() || store.make_room() {
            return Ok(());
        }
        let message = "too many large responses are waiting to be stored; try again shortly, or set `store` to false";
        Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", message))
    }

    /// Stores the `response` that it got, which has the items of `output`.
    pub fn keep(&mut self, store: &Store, id: &str, response: &str, output: &Value) {
        let Some(input) = self.items.take() else { return };
        let item =
            |item: &Value| store.new_item(item["id"].as_str().unwrap_or_default().into(), true, item.to_string());
        let output = output.as_array().into_iter().flatten().map(item).collect();
        store.keep(id, response, self.previous.take(), input, output);
    }
}

impl Store {
    /// How much a request for a response brings in from the store.
    pub(crate) fn stored_bytes(&self, body: &Value) -> usize {
        let previous = body[PREVIOUS].as_str().and_then(|id| self.response(id));
        let items = body["input"].as_array().into_iter().flatten().filter_map(|it| self.item(reference(it)?));
        previous.map_or(0, |(_, turn)| turn.history_bytes) + items.map(|item| item.bytes()).sum::<usize>()
    }

    /// Its JSON.
    pub(crate) fn stored_response(&self, id: &str) -> Result<String> {
        Ok(self.response(id).ok_or_else(|| missing("response"))?.0.to_string())
    }

    pub(crate) fn delete_response(&self, id: &str) -> Result<Value> {
        let deleted = self.delete(id).then(|| json!({"id": id, "object": "response.deleted", "deleted": true}));
        deleted.ok_or_else(|| missing("response"))
    }

    /// The JSON of one page of all that a response followed. `query` may have `order`, `after` and `limit`.
    pub(crate) fn input_items(&self, id: &str, query: &str) -> Result<String> {
        let (_, turn) = self.response(id).ok_or_else(|| missing("response"))?;
        let option = |name: &str| query.split('&').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
        let mut items = turn.input();
        match option("order") {
            None | Some("desc") => items.reverse(),
            Some("asc") => {}
            Some(_) => return Err(ApiError::field("order", "expected asc or desc")),
        }
        if let Some(after) = option("after") {
            let found = items.iter().rposition(|item| item.id == after);
            items.drain(..=found.ok_or_else(|| missing("item").with_param("after"))?);
        }
        let limit = option("limit").map_or(Some(20), |text| text.parse().ok().filter(|it| (1..=100).contains(it)));
        let limit = limit.ok_or_else(|| ApiError::field("limit", "expected an integer from 1 to 100"))?;
        let has_more = items.len() > limit;
        items.truncate(limit);
        let data = items.iter().map(|item| &*item.json).collect::<Vec<_>>().join(",");
        let [first, last] = [items.first(), items.last()].map(|item| json!(item.map(|item| &item.id)));
        Ok(format!(r#"{{"object":"list","data":[{data}],"first_id":{first},"last_id":{last},"has_more":{has_more}}}"#))
    }
}

/// The id that `item` refers to, if it is a reference. One that is only an id needs no type.
fn reference(item: &Value) -> Option<&str> {
    let is_reference = item["type"] == "item_reference" || item["type"].is_null() && item["role"].is_null();
    item["id"].as_str().filter(|_| is_reference)
}

/// Gives `item`, an object, the fields that it has in a list. The data of what the model cannot see goes.
fn to_store(item: &mut Value, api: &Api) -> Arc<Item> {
    let given_id = item["id"].as_str().map(String::from);
    let has_own_id = given_id.is_none();
    let id = given_id.unwrap_or_else(|| unique_id(if item["role"].is_null() { "item_" } else { "msg_" }));
    item["id"] = id.as_str().into();
    for (name, default) in [("type", "message"), ("status", "completed")] {
        if item[name].is_null() {
            item[name] = default.into();
        }
    }
    if item["type"] == "message" && item["content"].is_string() {
        let text = item["content"].take();
        item["content"] = match item["role"] == "assistant" {
            true => json!([{"type": "output_text", "text": text, "annotations": [], "logprobs": []}]),
            false => json!([{"type": "input_text", "text": text}]),
        };
    }
    for name in ["content", "output"] {
        let parts = item.get_mut(name).and_then(Value::as_array_mut).into_iter().flatten();
        for part in parts.filter_map(Value::as_object_mut) {
            part.retain(|key, _| !ATTACHMENTS.contains(&key.as_str()) || key == "image_url" && sees(api));
        }
    }
    api.store.new_item(id, has_own_id, json::to_string(item))
}

fn parse(item: &Item, allowance: &mut Allowance) -> Result<Value> {
    allowance.parse(item.json.as_bytes())?.map_err(ApiError::bug)
}

/// A request may bring in as much as it could have sent.
fn check_size(bytes: usize, api: &Api) -> Result<()> {
    if bytes <= if sees(api) { MAX_BODY_BYTES } else { MAX_TEXT_BYTES } { Ok(()) } else { Err(too_long(bytes, api)) }
}

fn sees(api: &Api) -> bool {
    api.service.prompter().vision().is_ok()
}

fn too_long(bytes: usize, api: &Api) -> ApiError {
    let error = ternion_service::Error::Oversized { bytes, context: api.service.shape().context };
    ApiError::of_service(error, Responses::NAMES)
}

/// It does not repeat the id, which would then be in the log.
fn missing(what: &str) -> ApiError {
    let message = format!(
        "{what} not found: it has expired or been deleted, or was never stored. Responses are kept in memory, until \
         newer ones need the room or the server stops; send the whole conversation as `input` to go on"
    );
    ApiError::new(StatusCode::NOT_FOUND, "not_found", message)
}
