//! A web service with a model inside: `cargo run --release --example axum_service -- models/story-bitnet 3000`
//!
//! Then `curl -N localhost:3000/story -d "a brave fox"`. Concurrent callers share one batch.

use axum::Router;
use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::post;
use ternion::{ErrorKind, Model, Request, SharedModel};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let name = arguments.next().unwrap_or("models/story-bitnet".into());
    let port = arguments.next().map_or(Ok(3000), |port| port.parse())?;

    let model = Model::builder(name).max_queue(100).load_shared()?;
    let listener = tokio::net::TcpListener::bind(("127.0.0.1", port)).await?;
    eprintln!("listening on http://{}", listener.local_addr()?);
    Ok(axum::serve(listener, Router::new().route("/story", post(story)).with_state(model)).await?)
}

/// If the caller hangs up, axum drops the body, and with it the reply and its work.
async fn story(State(model): State<SharedModel>, hero: String) -> Result<Body, (StatusCode, String)> {
    let request = Request::chat(format!("Tell me a story about {hero}.")).temperature(0.7).max_tokens(200);
    match model.generate(&request) {
        Ok(reply) => Ok(Body::from_stream(reply)),
        Err(error) if error.kind() == ErrorKind::InvalidInput => Err((StatusCode::BAD_REQUEST, error.to_string())),
        Err(error) => Err((StatusCode::SERVICE_UNAVAILABLE, error.to_string())),
    }
}
