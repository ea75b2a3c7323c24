//! A shared model's answer, as it arrives.

use std::pin::Pin;
use std::task::{Context, Poll};

use futures_util::{Stream, StreamExt};

use crate::{Error, FinishReason, Result};

/// The text of a request to a [`crate::SharedModel`], in the same pieces as a [`crate::Generation`]'s. It is a
/// `futures` [`Stream`] that works on any async runtime, and [`Self::blocking`] needs none.
///
/// The model does not wait for it to be read. Dropping it cancels the request.
#[must_use = "dropping a reply cancels its request"]
pub struct Reply(pub(crate) ternion_service::Reply);

impl Reply {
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
        &self.0.prompt
    }

    /// How many of those did not have to be computed again. It is zero until the first piece has been read.
    pub fn cached_tokens(&self) -> usize {
        self.0.cached
    }

    /// The ids of the pieces read so far, without the stop token.
    pub fn tokens(&self) -> &[u32] {
        &self.0.tokens
    }

    /// Why it ended, once the last piece has been read.
    pub fn finish_reason(&self) -> Option<FinishReason> {
        self.0.ending.map(FinishReason::of)
    }
}

impl Stream for Reply {
    type Item = Result<String>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_next_unpin(context).map_ok(|piece| piece.text).map_err(Error::service)
    }
}
