//! Holds a request's body while it arrives, and a response's while it leaves, within limits.

use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::body::{Body, BodyDataStream, Bytes, HttpBody, to_bytes};
use axum::extract::{Request, State};
use axum::http::{Method, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use futures_util::{StreamExt, TryStreamExt};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::budget::{Budget, Share};
use super::connections::Connection;
use crate::{ApiError, Result};

/// The largest request. It has room for the largest image in base64, or for a hundred screenshots.
pub const MAX_BODY_BYTES: usize = 64 << 20;
/// For each kind of body but the largest.
const BUDGET_BYTES: usize = 128 << 20;
const PATIENCE: Duration = Duration::from_secs(60);
/// A client has this long to read a response before others can take its room.
const READING_TIME: Duration = Duration::from_secs(10);

/// Bodies compete only with those of their own size, so large ones never hold up small ones.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Size {
    Small,
    Medium,
    Large,
}

impl Size {
    pub fn of(bytes: usize) -> Self {
        match bytes {
            ..=0x1_0000 => Self::Small,
            0x1_0001..=0x10_0000 => Self::Medium,
            _ => Self::Large,
        }
    }
}

pub struct Buffers {
    /// One for each [`Size`].
    requests: [Arc<Budget>; 3],
    responses: Arc<Budget>,
}

impl Default for Buffers {
    fn default() -> Self {
        let requests = [BUDGET_BYTES, BUDGET_BYTES, 4 * MAX_BODY_BYTES].map(Budget::new);
        Self { requests, responses: Budget::new(BUDGET_BYTES) }
    }
}

/// Bytes that count against a budget for as long as they are kept.
struct Held {
    bytes: Bytes,
    _share: Share,
}

impl AsRef<[u8]> for Held {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// Reads the whole body of a POST before its route runs, and keeps the connection open while that works.
pub async fn buffer(
    buffers: State<Arc<Buffers>>,
    connection: Extension<Arc<Connection>>,
    request: Request,
    next: Next,
) -> Result<Response> {
    connection.begin_waiting();
    if request.method() != Method::POST {
        return hold(next.run(request).await, &buffers, &connection).await;
    }
    let (head, body) = request.into_parts();
    let announced = body.size_hint().lower().try_into().unwrap_or(usize::MAX);
    let mut chunks = body.into_data_stream();
    let bytes = match read(&buffers, announced, &mut chunks).await {
        Ok(bytes) => bytes,
        Err(refusal) => return Err(refuse(Body::from_stream(chunks), refusal)),
    };
    let working = connection.begin_work().ok_or_else(|| ApiError::busy("too many connections have requests"))?;
    let response = next.run(Request::from_parts(head, bytes.into())).await;
    if response.body().size_hint().exact().is_some() {
        return hold(response, &buffers, &connection).await;
    }
    let keep_working = move |_: &_| {
        let _until_the_stream_ends = &working;
    };
    Ok(response.map(|body| Body::from_stream(body.into_data_stream().inspect(keep_working))))
}

/// Counts a whole response against the budget until its client has read it.
async fn hold(response: Response, buffers: &Buffers, connection: &Connection) -> Result<Response> {
    let (head, body) = response.into_parts();
    let bytes = to_bytes(body, usize::MAX).await.map_err(ApiError::bug)?;
    let share = buffers.responses.share(connection.close.clone());
    // The response is sent even if the budget is exceeded for a while, since it has been made.
    share.grow_to(bytes.len(), READING_TIME);
    Ok(Response::from_parts(head, Bytes::from_owner(Held { bytes, _share: share }).into()))
}

async fn read(buffers: &Buffers, announced: usize, chunks: &mut BodyDataStream) -> Result<Bytes> {
    let evicted = Arc::<Notify>::default();
    let receive = async {
        let mut bytes = Vec::new();
        let mut size = Size::of(announced);
        let mut share = buffers.requests[size as usize].share(evicted.clone());
        loop {
            let length = announced.max(bytes.len());
            if length > MAX_BODY_BYTES {
                let message = format!("the body is over the limit of {} MiB", MAX_BODY_BYTES >> 20);
                return Err(ApiError::too_large(message));
            }
            if Size::of(length) != size {
                size = Size::of(length);
                share = buffers.requests[size as usize].share(evicted.clone());
            }
            if !share.grow_to(bytes.len(), Duration::ZERO) {
                return Err(ApiError::busy("too many requests of this size are waiting"));
            }
            let chunk = chunks.try_next().await;
            match chunk.map_err(|cause| ApiError::malformed(format!("cannot read the body: {cause}")))? {
                Some(chunk) => bytes.extend_from_slice(&chunk),
                None => break,
            }
        }
        share.settle();
        Ok(Bytes::from_owner(Held { bytes: bytes.into(), _share: share }))
    };
    let late = |message: &str| Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, "timeout", message));
    tokio::select! {
        received = receive => received,
        () = evicted.notified() => late("the body was slow to arrive, and later requests needed its room"),
        () = sleep(PATIENCE) => late(&format!("the body took over {PATIENCE:?} to arrive")),
    }
}

/// Throws the `unread` part of a body away meanwhile. Most clients send all of a request before they read, and would
/// otherwise see a broken connection in place of the refusal.
pub fn refuse(unread: Body, refusal: ApiError) -> ApiError {
    tokio::spawn(timeout(PATIENCE, unread.into_data_stream().all(|chunk| std::future::ready(chunk.is_ok()))));
    refusal
}
