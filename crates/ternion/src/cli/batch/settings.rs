//! What decides the answers besides the requests. Each result records it, so that a file never mixes two kinds.

use std::path::{Component, Path};

use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};
use ternion_formats::adapter;
use ternion_formats::gguf::Gguf;
use ternion_models::Checkpoint;
use ternion_server::Defaults;
use ternion_service::Sampling;

use super::input::short_hex;
use crate::ModelBuilder;
use crate::cli::Outcome;
use crate::cli::options::{CacheOption, ModelOptions};

const MODEL: &str = "model";

/// By the names of their options, and only those that were given.
#[derive(Clone, Debug, PartialEq)]
pub struct Settings(pub Map<String, Value>);

impl Settings {
    /// The device, the context and speculation are left out: they round otherwise or set a limit, and no more.
    pub fn new(
        checkpoint: &Checkpoint,
        options: &ModelOptions,
        builder: &ModelBuilder,
        defaults: &Defaults,
    ) -> Outcome<Self> {
        let Defaults { sampling, max_tokens } = defaults;
        let Sampling {
            temperature,
            top_k,
            top_p,
            min_p,
            seed,
            repetition_penalty,
            frequency_penalty,
            presence_penalty,
            logit_bias,
        } = sampling;
        let hash = |text: &str| short_hex(&Sha256::digest(text));
        let mut biases = logit_bias.clone().unwrap_or_default();
        biases.sort_by_key(|&(token, _)| token);
        let biases: String = biases.iter().map(|(token, bias)| format!("{token}={bias},")).collect();
        let adapters = builder.adapters.iter().map(|it| adapter::sources(Path::new(&it.place))?.digest());
        let adapters = adapters.collect::<Result<Vec<_>, _>>()?;
        let digest_of_file = |path| Gguf::open_any(path)?.sources().digest();
        // As text, so that 0.7 is not widened to 0.699999988 and a seed keeps all of its digits in any reader.
        let settings = [
            (MODEL, Some(short_hex(&checkpoint.digest()?))),
            ("quantize", options.quantize.map(|width| width.name().into())),
            ("kv-cache", (options.kv_cache == CacheOption::EightBit).then(|| "8bit".into())),
            ("adapter", (!adapters.is_empty()).then(|| short_hex(&Sha256::digest(adapters.concat())))),
            ("chat-template", builder.chat_template.as_deref().map(hash)),
            ("mmproj", builder.mmproj.as_deref().map(digest_of_file).transpose()?.map(|it| short_hex(&it))),
            ("max-image-tokens", builder.max_image_tokens.map(|it| it.to_string())),
            ("max-tokens", max_tokens.map(|it| it.to_string())),
            ("temp", temperature.map(|it| it.to_string())),
            ("top-k", top_k.map(|it| it.to_string())),
            ("top-p", top_p.map(|it| it.to_string())),
            ("min-p", min_p.map(|it| it.to_string())),
            ("seed", seed.map(|it| it.to_string())),
            ("repetition-penalty", repetition_penalty.map(|it| it.to_string())),
            ("frequency-penalty", frequency_penalty.map(|it| it.to_string())),
            ("presence-penalty", presence_penalty.map(|it| it.to_string())),
            ("logit-bias", (!biases.is_empty()).then(|| hash(&biases))),
        ];
        Ok(Self(settings.into_iter().filter_map(|(name, value)| Some((name.into(), json!(value?)))).collect()))
    }

    /// How results with these settings differ from what `now` gives. `model` is the name that they were made under.
    pub fn difference(&self, now: &Self, model: &str) -> Option<String> {
        let name = now.0.keys().chain(self.0.keys()).find(|&name| self.0.get(name) != now.0.get(name))?;
        Some(match (name.as_str(), self.0.get(name).and_then(Value::as_str)) {
            (MODEL, _) => format!("of {model}, whose files differed from this model's"),
            (_, None) => format!("that were made without --{name}"),
            ("adapter" | "chat-template" | "mmproj" | "logit-bias", Some(_)) => {
                format!("that were made with another --{name}")
            }
            (_, Some(value)) => format!("that were made with --{name} {value}"),
        })
    }

    /// Results of version 0.1.0 have only the name that their model was given, from a folder that is not known.
    pub fn may_be_named(&self, given: &str, recorded: &str) -> bool {
        let parts = |name| Vec::from_iter(Path::new(name).components().filter(|&part| part != Component::CurDir));
        // As `.`, a name says nothing of its model.
        if parts(recorded).is_empty() {
            return parts(given).is_empty();
        }
        if parts(given) == parts(recorded) {
            return true;
        }
        match Checkpoint::open(Path::new(recorded)) {
            Ok(other) => other.digest().is_ok_and(|digest| self.0[MODEL] == short_hex(&digest)),
            Err(_) => {
                let place = Path::new(given).canonicalize();
                place.is_ok_and(|place| Vec::from_iter(place.components()).ends_with(&parts(recorded)))
            }
        }
    }
}
