//! The JSON of a response, or of a chunk of one. It is written for every token, so no tree of values is built.

use std::ops::AddAssign;

use serde::{Serialize, Serializer};
use serde_json::json;

use super::logprobs::Table;

#[derive(Serialize)]
pub struct Response<'a> {
    pub id: &'a str,
    pub object: &'static str,
    pub created: u64,
    pub model: &'a str,
    pub choices: &'a [Choice<'a>],
    /// A stream that ends with the usage has a null in each chunk before.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<Option<Usage>>,
}

#[derive(Serialize)]
pub struct Choice<'a> {
    pub index: usize,
    #[serde(flatten)]
    pub content: Content<'a>,
    pub finish_reason: Option<&'static str>,
    pub logprobs: Option<Table<'a>>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Content<'a> {
    Text(&'a str),
    Message {
        role: &'static str,
        content: &'a str,
    },
    Delta {
        #[serde(skip_serializing_if = "Option::is_none")]
        role: Option<&'static str>,
        #[serde(skip_serializing_if = "Option::is_none")]
        content: Option<&'a str>,
    },
}

/// Counts of tokens.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub prompt: usize,
    pub cached: usize,
    pub completion: usize,
}

impl AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.prompt += other.prompt;
        self.cached += other.cached;
        self.completion += other.completion;
    }
}

impl Serialize for Usage {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let usage = json!({
            "prompt_tokens": self.prompt,
            "completion_tokens": self.completion,
            "total_tokens": self.prompt + self.completion,
            "prompt_tokens_details": {"cached_tokens": self.cached},
        });
        usage.serialize(serializer)
    }
}
