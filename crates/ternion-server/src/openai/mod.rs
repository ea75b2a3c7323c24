//! OpenAI's completions, of chats and of prompts.

mod answer;
mod choice;
mod logprobs;
mod prompts;
mod request;
mod response;
mod tokens;

use std::sync::Arc;

use serde_json::Value;

pub use self::answer::Answer;
pub use self::logprobs::Spellings;
use self::request::CompletionRequest;
use crate::error::Names;
use crate::read::Fields;
use crate::{Api, ApiError, Record, Result};

/// The routes of completions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// Answers messages.
    Chat,
    /// Continues prompts.
    Completion,
}

impl Route {
    /// Both.
    pub const ALL: [Self; 2] = [Self::Chat, Self::Completion];

    /// Its URL's path.
    pub fn path(self) -> &'static str {
        match self {
            Self::Chat => "/v1/chat/completions",
            Self::Completion => "/v1/completions",
        }
    }

    pub(crate) fn names(self) -> Names {
        Names {
            prompt: if self == Self::Chat { "messages" } else { "prompt" },
            schema: "response_format",
            stop: "stop",
        }
    }
}

impl Api {
    /// Checks a request and queues it. Tokenizing takes time, so an async caller does this on a blocking thread.
    pub fn submit(self: &Arc<Self>, route: Route, body: Value, record: &Record) -> Result<Answer> {
        let mut order = CompletionRequest::read(route, Fields::of_body(body)?, self)?;
        let admitted = self.admit(&mut order.requests, order.choices);
        let admitted = admitted.map_err(|error| ApiError::of_service(error, order.names))?;
        order.check_size(admitted.prompt_tokens(), self.service.shape().context)?;
        record.set_unenforced(admitted.unenforced());
        let replies = self.queue(admitted);
        record.queued(&replies, order.choices);
        Ok(Answer::new(self, route, order, replies, record))
    }
}
