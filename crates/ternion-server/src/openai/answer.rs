//! The response to a request for text: whole, or in chunks.

use std::sync::Arc;
use std::time::Instant;

use futures_util::stream::{self, SelectAll};
use futures_util::{Stream, StreamExt, TryStreamExt};
use ternion_service::{Ending, Reply, unique_id};
use tokio::task::spawn_blocking;

use super::Route;
use super::choice::{Choice, Delta};
use super::logprobs::Table;
use super::request::Order;
use super::response::{self, Content, Response, Said, Usage};
use crate::api::unix_seconds;
use crate::{Api, ApiError, Result};

/// A request that is being worked on. Dropping it cancels the work.
pub struct Answer {
    choices: SelectAll<Choice>,
    api: Arc<Api>,
    route: Route,
    id: String,
    created: u64,
    pub(crate) stream: bool,
    include_usage: bool,
    has_logprobs: bool,
    usage: Usage,
}

impl Answer {
    pub(super) fn new(api: &Arc<Api>, route: Route, order: Order, replies: Vec<Reply>, arrived: Instant) -> Self {
        let choice = |(index, reply)| Choice::new(api, &order, index, reply, arrived);
        Self {
            choices: replies.into_iter().enumerate().map(choice).collect(),
            api: api.clone(),
            route,
            id: unique_id(if route == Route::Chat { "chatcmpl-" } else { "cmpl-" }),
            created: unix_seconds(),
            stream: order.stream,
            include_usage: order.include_usage,
            has_logprobs: order.requests.iter().any(|request| request.logprobs.is_some()),
            usage: Usage::default(),
        }
    }

    /// Waits for all of it, and gives its JSON.
    pub async fn whole(mut self) -> Result<String> {
        let mut choices: Vec<_> = (0..self.choices.len()).map(|index| Delta { index, ..Delta::default() }).collect();
        while let Some(delta) = self.choices.try_next().await? {
            self.usage += delta.usage;
            choices[delta.index].append(delta);
        }
        // Log-probabilities can take long to write.
        let write = move || {
            let choices = choices.iter().map(|choice| match self.route {
                Route::Chat => self.choice(choice, Content::Message(Said::whole(choice))),
                Route::Completion => self.choice(choice, Content::Text(&choice.text)),
            });
            self.json("chat.completion", &choices.collect::<Vec<_>>(), Some(Some(self.usage)))
        };
        spawn_blocking(write).await.map_err(ApiError::bug)
    }

    /// The JSON of its chunks, as they are made. An error is the last of them.
    pub(crate) fn chunks(self) -> impl Stream<Item = String> + Send {
        let next = async |answer: Option<Box<Self>>| {
            let mut answer = answer?;
            Some(match answer.choices.next().await {
                Some(Ok(delta)) => (answer.chunks_of(&delta), Some(answer)),
                Some(Err(error)) => ([Some(error.body().to_string()), None], None),
                None => ([answer.include_usage.then(|| answer.chunk(&[], Some(answer.usage))), None], None),
            })
        };
        stream::unfold(Some(Box::new(self)), next).flat_map(|chunks| stream::iter(chunks.into_iter().flatten()))
    }

    /// One that gives a chat's role, and one with the news, if there are such.
    fn chunks_of(&mut self, delta: &Delta) -> [Option<String>; 2] {
        self.usage += delta.usage;
        let opening = Delta { index: delta.index, ..Delta::default() };
        let role = Content::Delta(Said::opening());
        let news = match self.route {
            Route::Chat => Content::Delta(Said::news(delta)),
            Route::Completion => Content::Text(&delta.text),
        };
        let says_more = !(delta.text.is_empty() && delta.reasoning.is_empty() && delta.calls.is_empty());
        let has_news = says_more || !delta.logprobs.is_empty() || delta.ending.is_some();
        [(delta.is_first && self.route == Route::Chat, &opening, role), (has_news, delta, news)]
            .map(|(is_sent, delta, content)| is_sent.then(|| self.chunk(&[self.choice(delta, content)], None)))
    }

    fn chunk(&self, choices: &[response::Choice<'_>], usage: Option<Usage>) -> String {
        self.json("chat.completion.chunk", choices, self.include_usage.then_some(usage))
    }

    fn json(
        &self,
        chat_object: &'static str,
        choices: &[response::Choice<'_>],
        usage: Option<Option<Usage>>,
    ) -> String {
        let object = if self.route == Route::Chat { chat_object } else { "text_completion" };
        let response = Response { id: &self.id, object, created: self.created, model: &self.api.name, choices, usage };
        serde_json::to_string(&response).expect("every key is a string")
    }

    fn choice<'a>(&'a self, delta: &'a Delta, content: Content<'a>) -> response::Choice<'a> {
        response::Choice {
            index: delta.index,
            content,
            finish_reason: delta.ending.map(|ending| match ending {
                Ending::Stop => "stop",
                Ending::Length => "length",
                Ending::Calls => "tool_calls",
            }),
            logprobs: self.has_logprobs.then_some(Table {
                api: &self.api,
                route: self.route,
                entries: &delta.logprobs,
            }),
        }
    }
}
