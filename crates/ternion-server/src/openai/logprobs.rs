//! Log-probabilities, in the form of each route. They can be many, so tokens are only spelled as they are written.

use std::sync::OnceLock;

use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};
use ternion_engine::Logprobs;

use super::Route;
use crate::{Api, Result};

/// Stands for a probability of zero, whose log JSON cannot hold.
const IMPOSSIBLE: f32 = -9999.0;

/// A token's bytes, and its name: their text, or `bytes:\xe2\x82` if they are not whole characters.
#[derive(Serialize)]
pub struct Spelling {
    token: Box<str>,
    bytes: Box<[u8]>,
}

/// Each token's, from when it is first needed.
pub type Spellings = Box<[OnceLock<Spelling>]>;

impl Api {
    fn spelling(&self, token: u32) -> &Spelling {
        self.spellings[token as usize].get_or_init(|| {
            // A token that cannot be decoded has no bytes.
            let bytes = self.service.prompter().tokenizer().token_bytes(token).unwrap_or_default();
            let escaped = |_| bytes.iter().fold("bytes:".to_owned(), |text, byte| format!("{text}\\x{byte:02x}"));
            Spelling { token: String::from_utf8(bytes.clone()).unwrap_or_else(escaped).into(), bytes: bytes.into() }
        })
    }
}

/// One token of a choice.
pub struct Entry {
    pub token: u32,
    /// A prompt's first token has none.
    pub logprobs: Option<Logprobs>,
    /// The characters of the choice's text before it.
    pub offset: usize,
}

impl Entry {
    /// The tokens of a prompt, with their places in `text`. It may lack special tokens and the first one's space.
    pub fn of_prompt(api: &Api, text: &str, tokens: &[u32], logprobs: Vec<Logprobs>) -> Result<Vec<Self>> {
        let tokenizer = api.service.prompter().tokenizer();
        let (mut rest, mut offset, mut entries) = (text.as_bytes(), 0, Vec::new());
        for (&token, logprobs) in tokens.iter().zip([None].into_iter().chain(logprobs.into_iter().map(Some))) {
            entries.push(Self { token, logprobs, offset });
            let bytes = &api.spelling(token).bytes[..];
            let width = match [bytes, bytes.trim_ascii_start()].into_iter().find(|bytes| rest.starts_with(bytes)) {
                Some(found) => found.len(),
                None => tokenizer.decode(&[token])?.len().min(rest.len()),
            };
            offset += characters(&rest[..width]);
            rest = &rest[width..];
        }
        Ok(entries)
    }

    pub fn characters(&self, api: &Api) -> usize {
        characters(&api.spelling(self.token).bytes)
    }

    fn logprob(&self) -> Option<f32> {
        self.logprobs.as_ref().map(|it| it.logprob.max(IMPOSSIBLE))
    }

    fn top<'a>(&'a self, api: &'a Api) -> impl Iterator<Item = Candidate<'a>> {
        let candidate = |&(token, logprob): &(u32, f32)| Candidate {
            spelling: api.spelling(token),
            logprob: logprob.max(IMPOSSIBLE),
        };
        self.logprobs.iter().flat_map(|it| &it.top).map(candidate)
    }

    fn in_chat<'a>(&'a self, api: &'a Api) -> InChat<'a> {
        let chosen = Candidate { spelling: api.spelling(self.token), logprob: self.logprob().unwrap_or_default() };
        InChat { chosen, top_logprobs: self.top(api).collect() }
    }

    /// The most probable tokens, and this one if it is not among them.
    fn by_name<'a>(&'a self, api: &'a Api) -> Option<ByName<'a>> {
        let (chosen, mut named) =
            (Candidate { spelling: api.spelling(self.token), logprob: self.logprob()? }, Vec::new());
        for Candidate { spelling, logprob } in self.top(api).chain([chosen]) {
            if !named.iter().any(|&(name, _)| name == &*spelling.token) {
                named.push((&*spelling.token, logprob));
            }
        }
        Some(ByName(named))
    }
}

/// Those that start in these bytes of UTF-8.
fn characters(bytes: &[u8]) -> usize {
    bytes.iter().filter(|&&byte| byte & 0xc0 != 0x80).count()
}

#[derive(Serialize)]
struct Candidate<'a> {
    #[serde(flatten)]
    spelling: &'a Spelling,
    logprob: f32,
}

#[derive(Serialize)]
struct InChat<'a> {
    #[serde(flatten)]
    chosen: Candidate<'a>,
    top_logprobs: Vec<Candidate<'a>>,
}

struct ByName<'a>(Vec<(&'a str, f32)>);

impl Serialize for ByName<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().copied())
    }
}

/// A list whose items are made as it is written.
struct List<I>(I);

impl<I: Iterator<Item: Serialize> + Clone> Serialize for List<I> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.clone())
    }
}

/// A choice's `logprobs`.
pub struct Table<'a> {
    pub api: &'a Api,
    pub route: Route,
    pub entries: &'a [Entry],
}

impl Serialize for Table<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (api, entries, mut map) = (self.api, || self.entries.iter(), serializer.serialize_map(None)?);
        match self.route {
            Route::Chat => {
                map.serialize_entry("content", &List(entries().map(|entry| entry.in_chat(api))))?;
                map.serialize_entry("refusal", &())?;
            }
            Route::Completion => {
                map.serialize_entry("tokens", &List(entries().map(|entry| &api.spelling(entry.token).token)))?;
                map.serialize_entry("token_logprobs", &List(entries().map(Entry::logprob)))?;
                map.serialize_entry("top_logprobs", &List(entries().map(|entry| entry.by_name(api))))?;
                map.serialize_entry("text_offset", &List(entries().map(|entry| entry.offset)))?;
            }
        }
        map.end()
    }
}
