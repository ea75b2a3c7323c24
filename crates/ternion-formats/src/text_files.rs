//! The tokenizer, chat template and special tokens of a checkpoint.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::json::Object;
use crate::{Error, Result, file, tiktoken};

const TEMPLATE_KEY: &str = "chat_template";
const STANDARD_TOKENS: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

/// What turning text into this model's tokens takes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TextFiles {
    /// The tokenizer, in the format of `tokenizer.json`.
    pub tokenizer: TokenizerSource,
    /// The source of the default chat template. Base models have none.
    ///
    /// If it cannot be read, this says why. The model still loads, since a raw prompt or another template needs none.
    pub chat_template: Option<Result<String, String>>,
    /// The one called `tool_use`, which some checkpoints have for conversations with tools.
    pub tool_template: Option<String>,
    /// The spelling of `bos_token`, `eos_token` and the like, for the template.
    pub special_tokens: BTreeMap<String, String>,
}

/// Where a tokenizer's description is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TokenizerSource {
    /// In a folder's `tokenizer.json`.
    File(PathBuf),
    /// Here, written from a GGUF file's vocabulary or a `tiktoken.model`.
    Json(String),
}

impl TextFiles {
    /// Reads those of a folder of safetensors.
    pub fn read(folder: &Path) -> Result<Self> {
        let tokenizer = find_tokenizer(folder)?;
        let config = Object::read_optional(&folder.join(file::TOKENIZER_CONFIG))?;
        let mut special_tokens = BTreeMap::new();
        // As in transformers, the older file counts only beside a config that lists no added tokens, and then wins.
        let token_map = match config.as_ref().is_some_and(|config| config.mentions("added_tokens_decoder")) {
            true => None,
            false => Object::read_optional(&folder.join(file::SPECIAL_TOKENS_MAP))?,
        };
        for json in config.iter().chain(&token_map) {
            add_special_tokens(json, &mut special_tokens)?;
        }
        let chat_template = deferred_template(find_template(folder, config.as_ref()));
        let named = config.as_ref().filter(|_| !file::is_listed(&folder.join(file::CHAT_TEMPLATE)));
        let tool_template =
            named.and_then(|config| named_template(config.get(TEMPLATE_KEY)?, "tool_use")).map(Into::into);
        Ok(Self { tokenizer, chat_template, tool_template, special_tokens })
    }

    /// Uses `source` for every conversation.
    pub fn replace_templates(&mut self, source: &str) {
        (self.chat_template, self.tool_template) = (Some(Ok(source.into())), None);
    }
}

fn find_tokenizer(folder: &Path) -> Result<TokenizerSource> {
    let name = file::tokenizer_in(folder);
    let path = folder.join(name);
    if name == file::TIKTOKEN {
        let config = Object::read(&folder.join(file::TOKENIZER_CONFIG))?;
        return tiktoken::describe(&path, &config).map(TokenizerSource::Json);
    }
    if !file::is_listed(&path) && folder.join("tokenizer.model").exists() {
        let problem = "the file is missing, and tokenizer.model cannot replace it; save the tokenizer again \
                       with transformers, which writes it";
        return Err(Error::file(&path, problem));
    }
    file::open(&path)?;
    Ok(TokenizerSource::File(path))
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
    let named = json.get("extra_special_tokens").and_then(Value::as_object).into_iter().flatten();
    tokens.extend(named.filter_map(|(name, token)| Some((name.clone(), spelling(token)?.to_owned()))));
    Ok(())
}

/// A blank template counts as none.
pub(crate) fn deferred_template(found: Result<Option<String>>) -> Option<Result<String, String>> {
    let found = found.map(|source| source.filter(|source| !source.trim().is_empty()));
    found.map_err(|error| error.to_string()).transpose()
}

fn find_template(folder: &Path, config: Option<&Object>) -> Result<Option<String>> {
    let own_file = folder.join(file::CHAT_TEMPLATE);
    if file::is_listed(&own_file) {
        return file::read_text(&own_file).map(Some);
    }
    if let Some(config) = config.filter(|config| config.get(TEMPLATE_KEY).is_some()) {
        return configured_template(config).map(Some);
    }
    // This file is meant for conversations with images, so it comes last.
    Object::read_optional(&folder.join(file::CHAT_TEMPLATE_JSON))?.as_ref().map(configured_template).transpose()
}

fn configured_template(json: &Object) -> Result<String> {
    let expected = "a string, or named templates with one called `default`";
    let template = json.typed(TEMPLATE_KEY, expected, |value| value.as_str().or(named_template(value, "default")))?;
    template.map(str::to_owned).ok_or_else(|| json.missing(TEMPLATE_KEY))
}

fn named_template<'a>(templates: &'a Value, name: &str) -> Option<&'a str> {
    match templates.as_array() {
        Some(named) => named.iter().find(|entry| entry["name"] == name)?["template"].as_str(),
        None => templates[name].as_str(),
    }
}
