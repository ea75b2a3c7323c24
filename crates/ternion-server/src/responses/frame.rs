//! The fields of a response that do not change while it is made. Open Responses requires every one, even if it is null.

use serde_json::{Value, json};
use ternion_service::Request;
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::api::unix_seconds;
use crate::read::Fields;
use crate::{Api, ApiError, Result};

/// Of all that a response repeats but the instructions, which the context bounds.
const MAX_REPEATED_BYTES: usize = 2 << 20;
/// A frame of this size needs no room.
const SMALL_BYTES: usize = 64 << 10;

/// The bytes of the frames of unfinished responses, each of which holds a few copies. It is the whole process's.
static ROOM: Semaphore = Semaphore::const_new(64 << 20);

/// Takes room for a frame's JSON, until the permit is dropped.
pub fn reserve(json: &str) -> Result<SemaphorePermit<'static>> {
    let bytes = json.len().saturating_sub(SMALL_BYTES).try_into().unwrap_or(u32::MAX);
    ROOM.try_acquire_many(bytes).map_err(|_| ApiError::busy("too many responses with large settings are unfinished"))
}

/// The settings that a response repeats. The body is not yet checked, so any field may have any type.
pub fn of_body(body: &Fields) -> Result<Value> {
    let mut frame = json!({
        "object": "response",
        "created_at": unix_seconds(),
        "truncation": "disabled",
        "background": false,
        "service_tier": "default",
        "top_logprobs": 0,
    });
    let repeated = [
        ("previous_response_id", Value::Null),
        ("instructions", Value::Null),
        ("tool_choice", json!("auto")),
        ("parallel_tool_calls", json!(true)),
        ("text", json!({})),
        ("reasoning", Value::Null),
        ("max_tool_calls", Value::Null),
        ("metadata", json!({})),
        ("safety_identifier", Value::Null),
        ("prompt_cache_key", Value::Null),
    ];
    let mut bytes = 0;
    for name in repeated.iter().map(|(name, _)| *name).filter(|&name| name != "instructions").chain(["tools"]) {
        bytes += body.peek(name).to_string().len();
        if bytes > MAX_REPEATED_BYTES {
            let problem = format!("the settings that a response repeats may have {} MiB", MAX_REPEATED_BYTES >> 20);
            return Err(ApiError::field(name, problem));
        }
    }
    for (name, default) in repeated {
        frame[name] = Some(body.peek(name)).filter(|given| !given.is_null()).cloned().unwrap_or(default);
    }
    frame["tools"] = body.peek("tools").as_array().into_iter().flatten().filter_map(offered).collect();
    fill(&mut frame["reasoning"], json!({"effort": null, "summary": null}));
    fill(&mut frame["text"], json!({"format": {"type": "text"}}));
    if frame["text"]["format"]["type"] == "json_schema" {
        fill(&mut frame["text"]["format"], json!({"name": "response", "description": null, "strict": false}));
    }
    if frame["tool_choice"]["type"] == "allowed_tools" {
        fill(&mut frame["tool_choice"], json!({"mode": "auto"}));
    }
    Ok(frame)
}

/// Adds the settings that come from the server or the checkpoint if the request has none.
pub fn add_settings(frame: &mut Value, request: &Request, api: &Api) {
    let sampling = request.sampling.clone().or(&api.defaults.sampling);
    let row = sampling.row(api.service.prompter().defaults(), 0);
    for (name, number) in [
        ("temperature", row.temperature),
        ("top_p", row.top_p),
        ("presence_penalty", sampling.presence_penalty.unwrap_or(0.0)),
        ("frequency_penalty", sampling.frequency_penalty.unwrap_or(0.0)),
    ] {
        // Widened, 0.7 would be 0.699999988.
        frame[name] = format!("{number:?}").parse().unwrap_or_default();
    }
    frame["model"] = json!(api.name);
    frame["max_output_tokens"] = json!(api.defaults.max_tokens(request).filter(|&it| it != usize::MAX));
}

/// A response lists only the tools that the model was offered, so a client can see which were skipped.
fn offered(tool: &Value) -> Option<Value> {
    let mut tool = tool.get("function").unwrap_or(tool).clone();
    match tool["type"].as_str() {
        None | Some("function") => {
            fill(&mut tool, json!({"type": "function", "description": null, "parameters": null, "strict": false}));
        }
        Some("custom" | "namespace") => {}
        Some(_) => return None,
    }
    Some(tool)
}

/// Gives `value`, if it is an object, each of the `defaults` that it has not set.
fn fill(value: &mut Value, defaults: Value) {
    let (Value::Object(fields), Value::Object(defaults)) = (value, defaults) else { return };
    for (name, default) in defaults {
        let field = fields.entry(name).or_insert(Value::Null);
        if field.is_null() {
            *field = default;
        }
    }
}
