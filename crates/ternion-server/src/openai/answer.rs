//! The response to a request for text: whole, or in chunks.

use std::sync::Arc;

use futures_util::stream::{self, SelectAll};
use futures_util::{Stream, StreamExt, TryStreamExt};
use ternion_service::{Ending, Reply, unique_id};
use tokio::task::spawn_blocking;

use super::Route;
use super::choice::{Choice, Delta};
use super::logprobs::Table;
use super::request::CompletionRequest;
use super::response::{self, AssistantMessage, Content, Response, Usage};
use crate::api::unix_seconds;
use crate::{Api, ApiError, Record, Result};

/// A request that is being worked on. Dropping it cancels the work.
pub struct Answer {
    choices: SelectAll<Choice>,
    /// The choices whose role a stream has yet to give.
    unopened: usize,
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
    pub(super) fn new(
        api: &Arc<Api>,
        route: Route,
        order: CompletionRequest,
        replies: Vec<Reply>,
        record: &Record,
    ) -> Self {
        let choice = |(index, reply)| Choice::new(api, &order, index, reply, record);
        Self {
            unopened: if route == Route::Chat { replies.len() } else { 0 },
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
                Route::Chat => self.choice(choice, Content::Message(AssistantMessage::whole(choice))),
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
                Some(Ok(delta)) => (answer.chunks_of(delta), Some(answer)),
                Some(Err(error)) => (vec![error.body().to_string()], None),
                None => (Vec::from_iter(answer.include_usage.then(|| answer.chunk(&[], Some(answer.usage)))), None),
            })
        };
        stream::unfold(Some(Box::new(self)), next).flat_map(stream::iter)
    }

    /// Clients keep a chat's choices by position, so all roles come first. They close a call only at a later chunk, so
    /// an ending does not share one with calls.
    fn chunks_of(&mut self, mut delta: Delta) -> Vec<String> {
        self.usage += delta.usage;
        let bare = |index, ending| Delta { index, ending, ..Delta::default() };
        let unopened = 0..std::mem::take(&mut self.unopened);
        let role =
            |index| self.chunk(&[self.choice(&bare(index, None), Content::Delta(AssistantMessage::opening()))], None);
        let ending = delta.ending.take_if(|_| !delta.calls.is_empty()).map(|it| bare(delta.index, Some(it)));
        let news = [&delta].into_iter().chain(&ending).filter(|delta| delta.has_news()).map(|delta| {
            let content = match self.route {
                Route::Chat => Content::Delta(AssistantMessage::news(delta)),
                Route::Completion => Content::Text(&delta.text),
            };
            self.chunk(&[self.choice(delta, content)], None)
        });
        unopened.map(role).chain(news).collect()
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
