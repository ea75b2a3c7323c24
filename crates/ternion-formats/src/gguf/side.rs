//! GGUF files that go with a model, and are none themselves.

use std::path::Path;

use super::header::Header;
use crate::json::Object;
use crate::{Error, Result, file};

/// What such a file holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SideFile {
    /// A LoRA adapter.
    Adapter,
    /// An encoder of images or sound.
    Projector,
    /// The statistics that guide a quantizer.
    ImportanceMatrix,
    /// Layers that guess tokens from another model's hidden states: MTP, Gemma's assistant, EAGLE-3, DFlash or DSpark.
    DraftHead,
}

impl SideFile {
    /// `tensors` names all of the model's tensors, or the first of them.
    pub fn of<'a>(metadata: &Object, mut tensors: impl Iterator<Item = &'a str>) -> Option<Self> {
        let text = |key| metadata.get(key).and_then(|value| value.as_str());
        match (text("general.type"), text("general.architecture")) {
            (Some("adapter"), _) => Some(Self::Adapter),
            (Some("imatrix"), _) => Some(Self::ImportanceMatrix),
            (Some("mmproj"), _) | (_, Some("clip")) => Some(Self::Projector),
            (_, Some("eagle3" | "dflash" | "gemma4-assistant")) => Some(Self::DraftHead),
            // A file of only MTP layers has the whole model's metadata.
            (_, architecture) => {
                let predicting = metadata.get(&format!("{}.nextn_predict_layers", architecture?))?.as_u64()?;
                (predicting > 0 && !tensors.any(|name| name.starts_with("blk.0."))).then_some(Self::DraftHead)
            }
        }
    }

    /// What a folder with this `config.json` holds, if that is of the same kind.
    pub fn of_config(config: &Object) -> Option<Self> {
        let is_assistant =
            config.get("model_type").and_then(|it| it.as_str()).is_some_and(|it| it.ends_with("_assistant"));
        let classes = config.strings("architectures").ok().flatten().unwrap_or_default();
        let is_named =
            classes.iter().any(|class| ["Eagle", "DFlash", "DSpark"].iter().any(|word| class.contains(word)));
        (is_assistant || is_named || config.get("draft_vocab_size").is_some()).then_some(Self::DraftHead)
    }

    /// As far as the header of one part shows.
    pub fn of_part(header: &Header) -> Option<Self> {
        let is_split = header.metadata.get("split.count").is_some_and(|count| count.as_u64() > Some(1));
        let kind = Self::of(&header.metadata, header.tensors.iter().map(|tensor| tensor.name.as_str()));
        // The first layer may be in another part.
        kind.filter(|&kind| !is_split || kind != Self::DraftHead)
    }

    /// A file that cannot be read may well be a model.
    pub fn at(path: &Path) -> Option<Self> {
        let (file, len) = file::open(path).ok()?;
        Self::of_part(&Header::read(path, file, len).ok()?)
    }

    /// Refuses to run it.
    pub fn refuse<T>(self, path: &Path) -> Result<T> {
        let (what, remedy) = match self {
            Self::Adapter => {
                ("a LoRA adapter (`general.type` is `adapter`)", "give its base as the model, and this with --adapter")
            }
            Self::Projector => {
                ("a projector for images or sound", "give the model that it goes with, and this with --mmproj")
            }
            Self::ImportanceMatrix => ("an importance matrix", "give a model that was quantized with it"),
            Self::DraftHead => {
                ("a head that drafts tokens for another model", "give that model, and this with --draft-model")
            }
        };
        Err(Error::file(path, format_args!("this is {what}, and not a language model; {remedy}")))
    }
}
