//! Chat templates, run in the Jinja dialect that transformers gives them.

use std::collections::BTreeMap;
use std::error::Error as _;

use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, ErrorKind, Value, context};
use regex::Regex;

use crate::disguise::{Disguised, disguise};
use crate::tojson::tojson;
use crate::{Error, Result, Tokenizer};

const NAME: &str = "chat_template";
/// Instructions for one rendering. Published templates take about a hundred a message.
const FUEL: u64 = 10_000_000;

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    /// Usually `system`, `user` or `assistant`.
    pub role: String,
    /// What was said. It is always taken as plain text.
    pub content: String,
}

/// Lays a conversation out as the model saw it in training.
#[derive(Debug)]
pub struct ChatTemplate {
    environment: Environment<'static>,
    special_tokens: Vec<String>,
}

/// What a template passes to `raise_exception`.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Raised(String);

impl ChatTemplate {
    /// Compiles `source`. Each of `special_tokens`, such as `bos_token`, becomes one of its variables.
    pub fn new(source: &str, special_tokens: &BTreeMap<String, String>) -> Result<Self> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().map_err(failure)?);
        environment.set_fuel(Some(FUEL));
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", tojson);
        // Templates ask this of `tools`, and MiniJinja, unlike Python, can iterate over none.
        environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
        environment.add_function("raise_exception", raise_exception);
        environment.add_function("strftime_now", strftime_now);
        for (name, token) in special_tokens {
            environment.add_global(name.clone(), token);
        }
        environment.add_template_owned(NAME, prepare(source)).map_err(failure)?;
        Ok(Self { environment, special_tokens: special_tokens.values().cloned().collect() })
    }

    /// The prompt for the reply that follows `messages`.
    ///
    /// The ids are those of transformers' `apply_chat_template`, except that a special token spelled inside a message
    /// is encoded as ordinary text.
    pub fn encode(&self, tokenizer: &Tokenizer, messages: &[Message]) -> Result<Vec<u32>> {
        let is_named = |token: &str| self.special_tokens.iter().any(|named| named == token);
        let controls = tokenizer.added_tokens().filter(|&(token, special)| special || is_named(token));
        let controls: Vec<&str> = controls.map(|(token, _)| token).collect();

        let Disguised { messages, originals } = disguise(messages, &controls)?;
        let reveal = |character| originals.get(&character).copied().unwrap_or(character);
        let text = self.render(&messages, true)?;
        if originals.is_empty() { tokenizer.encode_rendered(&text) } else { tokenizer.encode_disguised(&text, reveal) }
    }

    /// How many tokens at the end of a prompt open the reply. Once the reply is history, they may be written otherwise.
    pub fn header_tokens(&self, tokenizer: &Tokenizer) -> Result<usize> {
        let messages = [Message { role: "user".into(), content: "Hello".into() }];
        let [prompt, history] = [true, false].map(|opens| tokenizer.encode_rendered(&self.render(&messages, opens)?));
        let (prompt, history) = (prompt?, history?);
        Ok(prompt.len() - prompt.iter().zip(history).take_while(|(token, other)| *token == other).count())
    }

    fn render(&self, messages: &[Message], add_generation_prompt: bool) -> Result<String> {
        let messages: Vec<Value> =
            messages.iter().map(|message| context! { role => &message.role, content => &message.content }).collect();
        let variables = context! { messages, add_generation_prompt, tools => (), documents => () };
        self.environment.get_template(NAME).and_then(|template| template.render(variables)).map_err(failure)
    }
}

/// Jinja reads every line ending as `\n`. A `generation` block only marks text for training, so `with` stands in.
fn prepare(source: &str) -> String {
    let generation_tag = Regex::new(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})").expect("the pattern is valid");
    generation_tag.replace_all(source, "${1}with${2}").replace("\r\n", "\n").replace('\r', "\n")
}

fn raise_exception(message: String) -> Result<Value, minijinja::Error> {
    Err(minijinja::Error::from(ErrorKind::InvalidOperation).with_source(Raised(message)))
}

fn strftime_now(format: &str) -> Result<String, minijinja::Error> {
    jiff::fmt::strtime::format(format, &jiff::Zoned::now())
        .map_err(|error| minijinja::Error::new(ErrorKind::InvalidOperation, error.to_string()))
}

fn failure(error: minijinja::Error) -> Error {
    let mut causes = std::iter::successors(error.source(), |&cause| cause.source());
    match causes.find_map(|cause| cause.downcast_ref()) {
        Some(Raised(message)) => Error::Conversation(message.clone()),
        None if error.kind() == ErrorKind::OutOfFuel => Error::Template(format!("it ran for more than {FUEL} steps")),
        None => Error::Template(error.to_string()),
    }
}
