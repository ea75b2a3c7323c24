//! A shared model's answer, as it arrives.

use std::pin::Pin;
use std::task::{Context, Poll};

use futures_util::{Stream, StreamExt};

use crate::tool::ReasoningAndCalls;
use crate::{Error, FinishReason, Result, ToolCall};

/// The text of a request to a [`crate::SharedModel`], in the same pieces as a [`crate::Generation`]'s. It is a
/// `futures` [`Stream`] that works on any async runtime, and [`Self::blocking`] needs none.
///
/// The model does not wait for it to be read. Dropping it cancels the request.
///
/// ```
/// use ternion::{Model, Request, SharedModel};
///
/// async fn begin_story(model: &SharedModel) -> ternion::Result<String> {
///     let mut reply = model.generate(&Request::chat("Tell me a story about a brave fox.").max_tokens(4))?;
///     let mut text = String::new();
///     while let Some(piece) = reply.next().await {
///         text += &piece?;
///     }
///     Ok(text)
/// }
///
/// # std::env::set_current_dir("../..")?;
/// let model = Model::builder("models/story-bitnet").context_size(256).load_shared()?;
/// assert_eq!(pollster::block_on(begin_story(&model))?, "Once upon a time");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use = "dropping a reply cancels its request"]
pub struct Reply {
    inner: ternion_service::Reply,
    asides: ReasoningAndCalls,
}

impl Reply {
    pub(crate) fn new(inner: ternion_service::Reply) -> Self {
        Self { inner, asides: ReasoningAndCalls::default() }
    }

    /// Waits for the next piece, or gives `None` after the last.
    pub async fn next(&mut self) -> Option<Result<String>> {
        StreamExt::next(self).await
    }

    /// The pieces that are left. The thread sleeps while it waits for each.
    pub fn blocking(&mut self) -> impl Iterator<Item = Result<String>> {
        std::iter::from_fn(|| pollster::block_on(self.next()))
    }

    /// The prompt's token ids.
    pub fn prompt_tokens(&self) -> &[u32] {
        &self.inner.prompt
    }

    /// How many of those did not have to be computed again. It is zero until the first piece has been read.
    pub fn cached_tokens(&self) -> usize {
        self.inner.cached
    }

    /// The ids of the pieces read so far, without the stop token.
    pub fn tokens(&self) -> &[u32] {
        &self.inner.tokens
    }

    /// The thinking in the pieces read so far, if it is [kept out of the text](crate::Request::separate_reasoning).
    pub fn reasoning(&self) -> &str {
        &self.asides.reasoning
    }

    /// The calls in the pieces read so far.
    pub fn tool_calls(&self) -> &[ToolCall] {
        &self.asides.calls
    }

    /// Why it ended, once the last piece has been read.
    pub fn finish_reason(&self) -> Option<FinishReason> {
        self.inner.ending.map(FinishReason::of)
    }
}

impl Stream for Reply {
    type Item = Result<String>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.inner.poll_next_unpin(context).map_ok(|piece| self.asides.take_from(piece)).map_err(Error::service)
    }
}
