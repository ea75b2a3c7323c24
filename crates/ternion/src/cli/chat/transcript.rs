//! A conversation in a file: a JSON object whose `messages` are those of a chat request. The chat page exports the same.

use std::fmt::Display;
use std::io::Write;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use super::Turn;
use crate::cli::{Failure, Outcome, terminal};
use crate::{Image, Message};

/// Room for many images.
const MAX_BYTES: u64 = 1 << 30;

/// The system message, if any, and the turns.
pub fn read(path: &Path) -> Outcome<(Option<String>, Vec<Turn>)> {
    parse(&read_json(path)?).map_err(|why| Failure::Failed(format!("cannot load {}: {why}", path.display())))
}

fn read_json(path: &Path) -> Outcome<Value> {
    let text = terminal::read_text_up_to(path, MAX_BYTES)?;
    text.parse().map_err(|why| Failure::Failed(format!("{} is not JSON: {why}", path.display())))
}

fn parse(file: &Value) -> Result<(Option<String>, Vec<Turn>), String> {
    let messages = file.get("messages").unwrap_or(file).as_array().ok_or("it has no list of `messages`")?;
    let has_system = messages.first().is_some_and(|first| first["role"] == "system");
    let roles = has_system.then_some("system").into_iter().chain(["user", "assistant"].into_iter().cycle());
    let parsed = messages.iter().zip(roles).enumerate().map(|(index, (message, role))| {
        parse_message(message, role).map_err(|why| format!("message {}: {why}", index + 1))
    });
    let mut messages = parsed.collect::<Result<Vec<_>, _>>()?;
    let system = has_system.then(|| messages.remove(0).0.content);
    match messages.as_chunks() {
        (turns, []) => Ok((system, turns.to_vec())),
        _ => Err("its last message has no answer".into()),
    }
}

fn parse_message(json: &Value, role: &str) -> Result<Message, String> {
    if json["role"] != role {
        return Err(format!("its `role` must be `{role}`, since questions and answers take turns"));
    }
    if json["tool_calls"].as_array().is_some_and(|calls| !calls.is_empty()) {
        return Err("it calls tools, which this chat has none of".into());
    }
    let reasoning = json["reasoning_content"].as_str().unwrap_or_default();
    let message = Message(ternion_text::Message::new(role, "")).with_reasoning(reasoning);
    if let Some(text) = json["content"].as_str() {
        return Ok(message.with_text(text));
    }
    let parts = json["content"].as_array().ok_or("its `content` must be a text or a list of parts")?;
    parts.iter().try_fold(message, |message, part| match (part["text"].as_str(), part["image_url"]["url"].as_str()) {
        (Some(text), _) => Ok(message.with_text(text)),
        (None, Some(url)) if role == "user" => Ok(message.with_image(parse_image(url)?)),
        (None, _) => Err("a part must be a text, or a user's image".into()),
    })
}

fn parse_image(url: &str) -> Result<Image, String> {
    let (_, data) = url.split_once(";base64,").ok_or("an image must be a data URL")?;
    let bytes = BASE64_STANDARD.decode(data).map_err(|why| format!("an image is not base64: {why}"))?;
    Image::from_bytes(bytes).map_err(|why| why.to_string())
}

/// An existing file is replaced only if it holds just an earlier state of this conversation, and only by a whole one.
pub fn write(path: &Path, system: Option<&str>, turns: &[Turn]) -> Outcome {
    let refusal = |why: &dyn Display| Failure::Failed(format!("cannot save {}: {why}", path.display()));
    let is_earlier_state = |file: Value| {
        let has_only_messages = file.as_object().is_some_and(|fields| fields.len() == 1);
        // With no turn, only the system message tells whose it is.
        has_only_messages
            && parse(&file).is_ok_and(|(earlier_system, earlier)| match earlier.is_empty() {
                true => earlier_system.is_none_or(|earlier| Some(earlier.as_str()) == system),
                false => turns.starts_with(&earlier),
            })
    };
    if path.exists() && !(path.is_file() && read_json(path).is_ok_and(is_earlier_state)) {
        return Err(refusal(&"it exists, and holds something else; give another name"));
    }
    let system = system.map(Message::system);
    let messages = Value::from_iter(system.iter().chain(turns.as_flattened()).map(message_json));
    let path = path.canonicalize().or_else(|_| std::path::absolute(path)).map_err(|why| refusal(&why))?;
    let mut file = NamedTempFile::new_in(path.parent().unwrap_or(&path)).map_err(|why| refusal(&why))?;
    let text = format!("{:#}\n", json!({"messages": messages}));
    file.write_all(text.as_bytes()).and_then(|()| file.as_file().sync_all()).map_err(|why| refusal(&why))?;
    file.persist(path).map(drop).map_err(|why| refusal(&why.error))
}

fn message_json(Message(message): &Message) -> Value {
    let text_part = |text: &str| (!text.is_empty()).then(|| json!({"type": "text", "text": text}));
    let later_parts = message.images.iter().flat_map(|(image, text)| {
        let url = format!("data:application/octet-stream;base64,{}", BASE64_STANDARD.encode(image.bytes()));
        [json!({"type": "image_url", "image_url": {"url": url}})].into_iter().chain(text_part(text))
    });
    let mut json = json!({"role": message.role, "content": message.content});
    if !message.images.is_empty() {
        json["content"] = text_part(&message.content).into_iter().chain(later_parts).collect();
    }
    if !message.reasoning.is_empty() {
        json["reasoning_content"] = message.reasoning.as_str().into();
    }
    json
}
