//! A GGUF file's keys, and readers for the groups of them that llama.cpp's converter writes for most families.

mod keys;
mod layers;
pub mod ollama;

use serde::de::DeserializeOwned;
use serde_json::Value;
use ternion_formats::Result;
use ternion_formats::gguf::Tensors;
use ternion_formats::json::Object;

use crate::config::values::{Size, Width};

pub const ARCHITECTURE: &str = "general.architecture";

/// What a file says of its model. Keys are given without the architecture that starts them.
pub struct Metadata<'a> {
    pub architecture: &'a str,
    /// Under their whole keys.
    pub entries: &'a Object,
    tensors: &'a Tensors,
}

impl<'a> Metadata<'a> {
    /// Refuses a file that is no model.
    pub fn new(entries: &'a Object, tensors: &'a Tensors) -> Result<Self> {
        if let Some(kind) = entries.string("general.type")?.filter(|&kind| kind != "model") {
            return Err(
                entries.error("general.type", format_args!("is `{kind}`, so this file is not a language model"))
            );
        }
        let architecture = entries.string(ARCHITECTURE)?.ok_or_else(|| entries.missing(ARCHITECTURE))?;
        Ok(Self { architecture, entries, tensors })
    }

    /// The whole name of a key, in Ollama's spelling if the file has only that.
    pub fn key(&self, suffix: &str) -> String {
        let whole = |suffix: &str| format!("{}.{suffix}", self.architecture);
        let other = ollama::KEYS.iter().find(|(usual, _)| *usual == suffix).map(|(_, other)| whole(other));
        other
            .filter(|other| self.entries.mentions(other) && !self.entries.mentions(&whole(suffix)))
            .unwrap_or(whole(suffix))
    }

    /// A key's value in one layer, where it may differ between them.
    pub fn of_layer<T: DeserializeOwned>(&self, suffix: &str, layer: usize) -> Result<Option<T>> {
        let key = self.key(suffix);
        let Some(list) = self.entries.get(&key).and_then(Value::as_array) else { return self.get(suffix) };
        let value =
            list.get(layer).ok_or_else(|| self.entries.error(&key, format_args!("has no entry for layer {layer}")))?;
        T::deserialize(value).map(Some).map_err(|error| self.entries.error(&key, error))
    }

    /// A zero means that the key does not apply. A list by layer counts if the layers that it applies to agree.
    pub fn get<T: DeserializeOwned>(&self, suffix: &str) -> Result<Option<T>> {
        let key = self.key(suffix);
        let by_layer = self.entries.get(&key).map(by_layer).unwrap_or_default();
        let mut values = by_layer.iter().filter(|value| value.as_f64() != Some(0.0));
        let first = values.next();
        if !values.all(|value| Some(value) == first) {
            return Err(self.entries.error(&key, "differs between layers, which is not supported"));
        }
        first.map(|value| T::deserialize(value).map_err(|error| self.entries.error(&key, error))).transpose()
    }

    /// Like [`Self::get`], for a key that must apply.
    pub fn require<T: DeserializeOwned>(&self, suffix: &str) -> Result<T> {
        self.get(suffix)?.ok_or_else(|| self.entries.missing(&self.key(suffix)))
    }

    /// Whether a layer has this tensor.
    pub fn has(&self, layer: usize, tensor: &str) -> bool {
        self.tensors.contains_key(&format!("blk.{layer}.{tensor}"))
    }

    /// The rows of a module outside the layers, if the file has it. A matrix of one row may be stored as a vector.
    pub fn rows(&self, module: &str) -> Option<usize> {
        let shape = &self.tensors.get(&format!("{module}.weight"))?.shape;
        Some(if shape.len() > 1 { shape[0] } else { 1 })
    }

    /// Whether a module outside the layers has a bias.
    pub fn has_bias(&self, module: &str) -> bool {
        self.tensors.contains_key(&format!("{module}.bias"))
    }

    /// Whether any layer has it.
    pub fn has_anywhere(&self, tensor: &str) -> bool {
        self.tensors.keys().any(|name| name.splitn(3, '.').nth(2) == Some(tensor))
    }

    /// The inner width of the first of `layers` to have this down projection. Older files state none for experts.
    pub fn inner_width(&self, layers: usize, down: &str) -> Result<Option<Width>> {
        (0..layers).find_map(|layer| self.columns(layer, down).transpose()).transpose()
    }

    /// The width of the input of a layer's projection, if it has that.
    pub fn columns(&self, layer: usize, module: &str) -> Result<Option<Width>> {
        self.columns_of(&format!("blk.{layer}.{module}"))
    }

    /// Likewise, for a module by its whole name.
    pub fn columns_of(&self, module: &str) -> Result<Option<Width>> {
        let Some(tensor) = self.tensors.get(&format!("{module}.weight")) else { return Ok(None) };
        match tensor.shape.last() {
            Some(&cols @ 1..=Width::MAX) => Ok(Some(Size(cols))),
            Some(_) | None => Err(tensor.error(format_args!("must have from 1 to {} columns", Width::MAX))),
        }
    }
}

/// A key's value for each layer, or the one for all.
fn by_layer(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}
