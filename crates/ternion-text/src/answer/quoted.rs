//! Arguments that a model writes as a string, as OpenAI's protocol does.

use serde_json::Value;

use super::escape::{Unescaper, escape};
use super::transcode::Transcoder;
use super::{Malformed, custom};
use crate::Tool;

/// Reads what follows the opening quote.
#[derive(Clone, Debug, Default)]
pub struct QuotedArguments {
    unescaper: Unescaper,
    content: Content,
}

#[derive(Clone, Debug, Default)]
enum Content {
    #[default]
    Blank,
    Json(Transcoder),
    /// A custom tool's input.
    Text,
}

impl QuotedArguments {
    /// Adds to `json` what `character` settles, and says whether it was the closing quote.
    pub fn push(&mut self, character: char, tool: Option<&Tool>, json: &mut String) -> Result<bool, Malformed> {
        let is_closing = character == '"' && !self.unescaper.follows_backslash();
        let mut text = String::new();
        if is_closing {
            self.unescaper.flush(&mut text);
        } else {
            self.unescaper.push(character, &mut text);
        }
        if matches!(self.content, Content::Blank) && !text.trim().is_empty() {
            if text.starts_with('{') {
                self.content = Content::Json(Transcoder::default());
            } else if tool.is_some_and(|tool| tool.custom.is_some()) {
                *json += custom::OPENING;
                self.content = Content::Text;
            } else {
                return Err(Malformed);
            }
        }
        match &mut self.content {
            Content::Blank if is_closing => *json += "{}",
            Content::Blank => {}
            Content::Json(transcoder) => {
                let schema = tool.map_or(&Value::Null, |tool| &tool.parameters);
                let was_done = transcoder.is_done();
                text.chars().try_for_each(|character| transcoder.push(character, schema, json))?;
                if is_closing && !transcoder.is_done() {
                    transcoder.finish(schema, json)?;
                }
                // The last brace waits for the quote, so that only a whole call has valid JSON.
                if transcoder.is_done() && !was_done {
                    json.pop();
                }
                json.extend(is_closing.then_some('}'));
            }
            Content::Text => {
                escape(&text, json);
                json.extend(is_closing.then_some("\"}"));
            }
        }
        Ok(is_closing)
    }
}
