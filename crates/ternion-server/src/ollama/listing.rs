//! `/api/tags`, `/api/ps`, `/api/show` and `/api/version`.

use std::time::{Duration, SystemTime};

use jiff::Timestamp;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use ternion_formats::pipeline::Task;

use crate::{Entry, Models};

/// Clients compare this with the release of Ollama that brought what they need. It is the one whose API is followed.
const API_VERSION: &str = "0.13.4";
/// Stands for no expiry, as a date that every client can parse.
const CENTURY: Duration = Duration::from_secs(100 * 365 * 86_400);

pub fn version() -> Value {
    json!({"version": API_VERSION, "ternion": env!("CARGO_PKG_VERSION")})
}

pub async fn tags(models: &Models) -> Value {
    json!({"models": Value::from_iter(models.entries().await.iter().map(describe))})
}

pub fn running(models: &Models) -> Value {
    let entries = models.catalog.entries();
    let running = models.loaded().into_iter().filter_map(|status| {
        let mut object = describe(entries.iter().find(|entry| entry.name == status.name)?);
        let on_gpus = status.bytes.iter().enumerate().filter(|&(device, _)| models.catalog.is_gpu(device));
        object["size"] = status.bytes.iter().sum::<u64>().into();
        object["size_vram"] = on_gpus.map(|(_, bytes)| bytes).sum::<u64>().into();
        object["context_length"] = status.context.into();
        object["expires_at"] = date(SystemTime::now() + status.time_left.unwrap_or(CENTURY));
        Some(object)
    });
    json!({"models": Value::from_iter(running)})
}

pub fn show(models: &Models, entry: &Entry) -> Value {
    let summary = entry.summary.clone().unwrap_or_default();
    let template = summary.template.unwrap_or_default();
    let mentions = |words: &[&str]| words.iter().any(|word| template.contains(word));
    let capabilities = match summary.task {
        None => {
            vec![
                ("completion", true),
                ("tools", mentions(&["tools"])),
                ("thinking", mentions(&["think", "reasoning"])),
                ("vision", summary.sees),
            ]
        }
        Some(Task::Embed) => vec![("embedding", true)],
        Some(Task::Rerank) => vec![("reranking", true)],
    };
    let family = summary.family;
    json!({
        "modelfile": "",
        "parameters": "",
        "template": template,
        "details": details(entry),
        "model_info": {
            "general.architecture": family,
            "general.basename": entry.name,
            format!("{family}.context_length"): models.context(entry),
            format!("{family}.embedding_length"): summary.width,
        },
        "capabilities": Value::from_iter(capabilities.into_iter().filter(|&(_, has)| has).map(|(name, _)| name)),
        "modified_at": date(entry.modified),
    })
}

fn describe(entry: &Entry) -> Value {
    let bytes = entry.summary.as_ref().map_or(0, |summary| summary.bytes);
    // Clients only tell models apart by it, which is not worth reading all of the weights for.
    let digest = Sha256::digest(format!("{} {bytes} {}", entry.name, date(entry.modified)));
    let digest = String::from_iter(digest.iter().map(|byte| format!("{byte:02x}")));
    let (name, details) = (&entry.name, details(entry));
    json!({"name": name, "model": name, "modified_at": date(entry.modified), "size": bytes, "digest": digest, "details": details})
}

fn details(entry: &Entry) -> Value {
    let family = entry.summary.as_ref().map_or("", |summary| summary.family);
    json!({"parent_model": "", "format": entry.format, "family": family, "families": [family], "parameter_size": "", "quantization_level": ""})
}

fn date(time: SystemTime) -> Value {
    Timestamp::try_from(time).unwrap_or_default().to_string().into()
}
