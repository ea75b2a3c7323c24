//! From a request's body to its model, which may have to be loaded first.

use std::sync::Arc;

use axum::body::{Body, Bytes, to_bytes};
use axum::extract::{FromRequest, Request};
use axum::response::Response;
use serde_json::Value;
use ternion_formats::pipeline::Task;
use tokio::task::spawn_blocking;

use super::generation::json;
use super::lanes::{glance, with_json};
use crate::encoding::Queued;
use crate::models::{Encoder, Wish};
use crate::read::{Field, Fields};
use crate::{Api, ApiError, KeepAlive, Models, Record, Result, ollama};

/// A request whose body has arrived. While it waits for its model, it holds no more than its bytes.
pub struct Call {
    pub models: Arc<Models>,
    pub record: Record,
    bytes: Bytes,
    is_for_ollama: bool,
}

impl FromRequest<Arc<Models>> for Call {
    type Rejection = ApiError;

    async fn from_request(request: Request, models: &Arc<Models>) -> Result<Self> {
        let record = request.extensions().get::<Record>().cloned().unwrap_or_default();
        let is_for_ollama = request.uri().path().starts_with(ollama::PATH);
        let bytes = to_bytes(request.into_body(), usize::MAX).await.map_err(ApiError::bug)?;
        Ok(Self { models: models.clone(), record, bytes, is_for_ollama })
    }
}

impl Call {
    pub fn into_body(self) -> Body {
        self.bytes.into()
    }

    /// What it says of its model, and what `look` finds in it.
    pub async fn wish_and<T: Send + 'static>(&self, look: fn(&Value) -> T) -> Result<(Wish, T)> {
        let (is_alone, is_for_ollama) = (self.models.only_name().is_some(), self.is_for_ollama);
        let read = move |body: Value| {
            let found = look(&body);
            let mut body = Fields::of_body(body)?;
            // The second is Ollama's older field. With one model, a name may be anything at all.
            let name = body.take("model").or_else(|| body.take("name")).filter(|it| !is_alone || it.value.is_string());
            let time = body.take("keep_alive").filter(|time| is_for_ollama && time.value != "");
            Ok((
                Wish { name: name.map(Field::string).transpose()?, keep_alive: time.map(keep_alive).transpose()? },
                found,
            ))
        };
        glance(self.bytes.clone(), read).await
    }

    pub async fn wish(&self) -> Result<Wish> {
        Ok(self.wish_and(|_| ()).await?.0)
    }

    pub async fn generator(&self) -> Result<Arc<Api>> {
        self.models.generator(&self.wish().await?, &self.record).await
    }

    /// Answers from a model for `task`, on which `queue` puts the work.
    pub async fn encode(self, task: Task, queue: fn(Encoder, Value, Record) -> Result<Queued>) -> Result<Response> {
        let encoder = self.models.encoder(&self.wish().await?, task, &self.record).await?;
        let record = self.record.clone();
        let write = with_json(self.into_body(), move |body| queue(encoder, body, record)).await?.await?;
        Ok(json(spawn_blocking(write).await.map_err(ApiError::bug)?))
    }
}

fn keep_alive(field: Field) -> Result<KeepAlive> {
    match (field.value.as_f64(), field.value.as_str()) {
        (Some(seconds), _) => Ok(KeepAlive::of_seconds(seconds)),
        (_, Some(text)) => text.parse().map_err(|problem| field.refuse(problem)),
        (None, None) => Err(field.expected("seconds, or a time such as 10m")),
    }
}
