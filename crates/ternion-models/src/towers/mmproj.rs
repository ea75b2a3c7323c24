//! A tower in the GGUF file that llama.cpp's converter writes beside a model's. Its keys become transformers' settings, and its
//! tensors get the names that a tower asks for, so each tower has one reader and one forward pass.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde_json::Value as Json;
use ternion_formats::Error;
use ternion_formats::gguf::{self, Gguf, Header, SideFile, Tensors};

use super::prelude::*;
use super::{KINDS, Stored, TowerSpec, VisionTower};
use crate::gguf::Metadata;

/// What a tower needs to know of the language model in `file`, under the keys of its `text_config`.
pub fn text_config_of(file: &Metadata<'_>, hidden_size: usize) -> Json {
    let get = |suffix: &str| file.entries.get(&file.key(suffix));
    let sections = get("rope.dimension_sections").or(get("mrope_sections")).and_then(|it| it.as_array()?.get(..3));
    // No key says so, but Gemma 4's models with an embedding for each layer are those whose images look only back.
    let is_small = get("embedding_length_per_layer_input").is_some_and(|width| width != 0);
    json!({"hidden_size": hidden_size, "rms_norm_eps": get("attention.layer_norm_rms_epsilon"),
        "rope_parameters": {"mrope_section": sections}, "use_bidirectional_attention": (!is_small).then_some("vision"),
        "pad_token_id": file.entries.get("tokenizer.ggml.padding_token_id")})
}

/// What such a file stands for.
#[derive(Default)]
pub struct Form {
    /// Those of `config.json`, but for its `text_config`.
    pub config: Json,
    /// Those of the image processor, but for the means and deviations.
    pub preprocessor: Json,
    /// The starts of the tensors' names, and what the tower has in their place.
    pub names: Vec<(String, String)>,
    /// See [`gguf::TensorMap::interleaved`].
    pub interleaved: Vec<(&'static str, usize)>,
}

/// The keys and the tensors of such a file.
pub struct Mmproj<'a> {
    entries: &'a Object,
    tensors: &'a Tensors,
}

impl Mmproj<'_> {
    /// `key` leaves out `clip.`.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.entries.field(&format!("clip.{key}"))
    }

    /// A size that must be there. `key` leaves out `clip.vision.`.
    pub fn size(&self, key: &str, most: usize) -> Result<usize> {
        self.entries.size(&format!("clip.vision.{key}"), most)
    }

    /// Likewise, for one that has a `usual` value.
    pub fn size_or(&self, key: &str, most: usize, usual: usize) -> Result<usize> {
        Ok(self.entries.integer(&format!("clip.vision.{key}"), 1..=most)?.unwrap_or(usual))
    }

    pub fn shape(&self, tensor: &str) -> Option<&[usize]> {
        Some(&self.tensors.get(tensor)?.shape)
    }

    pub fn layers(&self) -> Result<usize> {
        self.size("block_count", Layers::MAX)
    }

    pub fn eps(&self) -> Result<f32> {
        Ok(self.entries.require::<Epsilon>("clip.vision.attention.layer_norm_epsilon")?.0)
    }

    /// The sizes that most kinds of `vision_config` spell alike, with `own` keys.
    pub fn vision_config(&self, own: Json) -> Result<Json> {
        let sizes = json!({"hidden_size": self.size("embedding_length", HiddenSize::MAX)?,
            "intermediate_size": self.size("feed_forward_length", Width::MAX)?, "num_hidden_layers": self.layers()?,
            "num_attention_heads": self.size("attention.head_count", Heads::MAX)?,
            "patch_size": self.size("patch_size", Patch::MAX)?});
        Ok(crate::config::inherit(own, sizes))
    }

    /// The names of `outer` modules, and those of each layer, which the tower has after `layers` and its number.
    pub fn names(&self, outer: gguf::Names, layers: &str, inner: gguf::Names) -> Result<Vec<(String, String)>> {
        let mut names = Vec::from_iter(outer.iter().map(|&(asked, stored)| (stored.into(), asked.into())));
        for layer in 0..self.layers()? {
            let name =
                |(asked, stored): &(_, _)| (format!("v.blk.{layer}.{stored}"), format!("{layers}.{layer}.{asked}"));
            names.extend(inner.iter().map(name));
        }
        Ok(names)
    }
}

fn kind_of(entries: &Object) -> Result<&'static Kind> {
    // A file that also has an encoder of sound has a key for each.
    let key = ["clip.vision.projector_type", "clip.projector_type"].into_iter().find(|key| entries.mentions(key));
    let key = key.unwrap_or("clip.projector_type");
    let name = entries.string(key)?.ok_or_else(|| entries.missing(key))?;
    KINDS.into_iter().find(|kind| kind.projector_type == name).ok_or_else(|| {
        let known = KINDS.map(|kind| kind.projector_type).join(", ");
        entries.error(key, format_args!("is `{name:.100}`, and those that are supported are {known}"))
    })
}

/// Refuses an mmproj file whose header shows that it cannot run.
pub fn check_mmproj(header: &Header) -> Result<()> {
    kind_of(&header.metadata).map(drop)
}

impl VisionTower {
    /// That in the mmproj file at `path`, for a language model with this `text_config` and these special `tokens`.
    pub(crate) fn of_mmproj(path: &Path, text_config: &Json, tokens: &BTreeMap<String, String>) -> Result<Self> {
        let mut file = Gguf::open_any(path)?;
        if file.side() != Some(SideFile::Projector) {
            return Err(Error::file(path, "this GGUF file is no mmproj"));
        }
        let kind = kind_of(&file.metadata)?;
        let mmproj = Mmproj { entries: &file.metadata, tensors: &file.tensors };
        let (own_width, width) = (mmproj.size("projection_dim", HiddenSize::MAX)?, &text_config["hidden_size"]);
        if width != own_width {
            return Err(Error::file(path, format_args!("it is for a model {own_width} wide, and this one is {width}")));
        }
        let Form { mut config, mut preprocessor, names, interleaved } = (kind.from_mmproj)(&mmproj)?;
        config["text_config"] = text_config.clone();
        for key in ["image_mean", "image_std"] {
            preprocessor[key] = file.metadata.require::<Json>(&format!("clip.vision.{key}"))?;
        }
        let object = |json: &Json| Object::new(path, Default::default()).with_defaults(json);
        let (whole, vision, preprocessor) = (object(&config), object(&config["vision_config"]), object(&preprocessor));
        let configs = Configs { whole, vision, preprocessor, tokens, is_of_mmproj: true };
        let spec = TowerSpec::new(Arc::from((kind.from_config)(&configs)?));

        let names = BTreeMap::from_iter(names);
        let rename = |name: &str| {
            let mut ends = name.match_indices('.').map(|(end, _)| end).chain([name.len()]).rev();
            ends.find_map(|end| Some(format!("{}{}", names.get(&name[..end])?, &name[end..])))
        };
        file.tensors = file.tensors.into_iter().filter_map(|(name, tensor)| Some((rename(&name)?, tensor))).collect();
        let map = gguf::TensorMap { interleaved, ..gguf::TensorMap::new("clip", 0) };
        Ok(Self { spec, weights: Stored::Mmproj(file.into_weights(map)?) })
    }
}
