//! Chat templates: from a conversation to a prompt's tokens.

mod budget;
mod dialect;
mod filters;
mod methods;
mod nesting;
mod program;
mod sandbox;
mod source;
mod tojson;

use std::collections::BTreeMap;
use std::sync::Arc;

use minijinja::{Value, context};

use self::budget::Budget;
use crate::disguise::{Disguised, disguise};
use crate::{Result, Tokenizer};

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
    source: Arc<str>,
    special_tokens: BTreeMap<String, String>,
}

impl ChatTemplate {
    /// Checks that `source` compiles. Each of `special_tokens`, such as `bos_token`, becomes one of its variables.
    pub fn new(source: &str, special_tokens: &BTreeMap<String, String>) -> Result<Self> {
        let source: Arc<str> = source::prepare(source)?.into();
        let shared = source.clone();
        sandbox::run(move || program::compile(&shared).map(drop))?;
        Ok(Self { source, special_tokens: special_tokens.clone() })
    }

    /// The prompt for the reply that follows `messages`.
    ///
    /// The ids are those of transformers' `apply_chat_template`, except that a special token spelled inside a message
    /// is encoded as ordinary text, and that the tokenizer's BOS is added where the template leaves it out.
    pub fn encode(&self, tokenizer: &Tokenizer, messages: &[Message]) -> Result<Vec<u32>> {
        let is_named = |token: &str| self.special_tokens.values().any(|named| named == token);
        let controls = tokenizer.added_tokens().filter(|&(token, special)| special || is_named(token));
        let controls: Vec<&str> = controls.map(|(token, _)| token).collect();

        let Disguised { messages, originals } = disguise(messages, &controls)?;
        let reveal = |character| originals.get(&character).copied().unwrap_or(character);
        let text = self.render(&messages, true)?;
        let ids = match originals.is_empty() {
            true => tokenizer.encode_rendered(&text)?,
            false => tokenizer.encode_disguised(&text, reveal)?,
        };
        Ok(tokenizer.missing_bos(&text).into_iter().chain(ids).collect())
    }

    /// How many tokens at the end of a prompt open the reply. Once the reply is history, they may be written otherwise.
    pub fn header_tokens(&self, tokenizer: &Tokenizer) -> Result<usize> {
        let messages = [Message { role: "user".into(), content: "Hello".into() }];
        let encode = |opens| tokenizer.encode_rendered(&self.render(&messages, opens)?);
        let (prompt, history) = (encode(true)?, encode(false)?);
        Ok(prompt.len() - prompt.iter().zip(history).take_while(|(token, other)| *token == other).count())
    }

    /// The text that transformers gives. What the messages spell is no longer told apart from the template's own.
    pub fn render(&self, messages: &[Message], add_generation_prompt: bool) -> Result<String> {
        let (source, budget) = (self.source.clone(), Budget::for_conversation(messages));
        let messages: Vec<Value> =
            messages.iter().map(|message| context! { role => &message.role, content => &message.content }).collect();
        let variables = context! { messages, add_generation_prompt, tools => (), documents => () };
        let environment = dialect::environment(&self.special_tokens);
        sandbox::run(move || program::render(&source, environment, variables, budget))
    }
}
