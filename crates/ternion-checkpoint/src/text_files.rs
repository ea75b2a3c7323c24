//! The tokenizer, chat template and special tokens of a checkpoint.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::json::Object;
use crate::{Error, Result, file};

const STANDARD_TOKENS: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

/// What turning text into this model's tokens takes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TextFiles {
    /// The tokenizer, in the format of `tokenizer.json`.
    pub tokenizer: TokenizerSource,
    /// The source of the default chat template. Base models have none.
    pub chat_template: Option<String>,
    /// The spelling of `bos_token`, `eos_token` and the like, for the template.
    pub special_tokens: BTreeMap<String, String>,
}

/// Where a tokenizer's description is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TokenizerSource {
    /// In a folder's `tokenizer.json`.
    File(PathBuf),
    /// Here, written from a GGUF file's vocabulary.
    Json(String),
}

impl TextFiles {
    pub(crate) fn read(folder: &Path) -> Result<Self> {
        let tokenizer = folder.join(file::TOKENIZER);
        if !file::is_listed(&tokenizer) && folder.join("tokenizer.model").exists() {
            let problem = "the file is missing, and tokenizer.model cannot replace it; save the tokenizer again \
                           with transformers, which writes it";
            return Err(Error::file(&tokenizer, problem));
        }
        file::open(&tokenizer)?;

        let config = Object::read_optional(&folder.join(file::TOKENIZER_CONFIG))?;
        let token_map = Object::read_optional(&folder.join(file::SPECIAL_TOKENS_MAP))?;
        let mut special_tokens = BTreeMap::new();
        for json in token_map.iter().chain(&config) {
            add_special_tokens(json, &mut special_tokens)?;
        }

        let template_file = folder.join(file::CHAT_TEMPLATE);
        let chat_template = match &config {
            _ if file::is_listed(&template_file) => Some(file::read_text(&template_file)?),
            Some(config) => configured_template(config)?,
            None => None,
        };
        Ok(Self { tokenizer: TokenizerSource::File(tokenizer), chat_template, special_tokens })
    }
}

fn add_special_tokens(json: &Object, tokens: &mut BTreeMap<String, String>) -> Result<()> {
    fn spelling(value: &Value) -> Option<&str> {
        value.get("content").unwrap_or(value).as_str()
    }
    for key in json.keys().filter(|key| key.ends_with("_token")) {
        // Models add tokens of their own, but flags such as `add_bos_token` end in the same way.
        let token = if STANDARD_TOKENS.contains(&key) {
            json.typed(key, "a string, or an object with `content`", spelling)?
        } else {
            json.get(key).and_then(spelling)
        };
        tokens.extend(token.map(|token| (key.to_owned(), token.to_owned())));
    }
    Ok(())
}

fn configured_template(config: &Object) -> Result<Option<String>> {
    let expected = "a string, or a list of named templates with one called `default`";
    config.typed("chat_template", expected, |value| {
        let template = match value.as_array() {
            Some(named) => &named.iter().find(|entry| entry["name"] == "default")?["template"],
            None => value,
        };
        template.as_str().map(str::to_owned)
    })
}
