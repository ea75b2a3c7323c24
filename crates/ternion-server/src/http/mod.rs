//! The socket: accepting connections, and draining them.

mod access;
mod body;
mod budget;
mod choosing;
mod connections;
mod generation;
mod lanes;
mod ollama;
mod page;
mod routes;

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::Request;
use axum::serve::Listener;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::time::sleep;
use tokio_io_timeout::TimeoutWriter;

pub use self::access::{Access, Hosts};
pub use self::body::MAX_BODY_BYTES;
use self::connections::Connections;
pub use self::lanes::BLOCKING_THREADS;
use self::routes::{Loaded, Model};
use crate::Models;

/// A connection that sends no request or reads nothing for this long is closed. Proxies give up on theirs sooner.
const IDLE_CONNECTION: Duration = Duration::from_secs(120);
/// While draining, clients have this long to read their answers after the last one is made.
const LINGER: Duration = Duration::from_secs(5);
/// Of a request's line and headers together.
const MAX_HEADER_BYTES: usize = 32 << 10;
/// What a connection buffers in each direction.
const MAX_BUFFER_BYTES: usize = 64 << 10;

/// Where a server listens, and for whom.
pub struct Endpoint {
    /// The socket.
    pub listener: TcpListener,
    /// The most connections that are open at once. Each takes one of the process's files.
    pub max_connections: usize,
    /// Who may call.
    pub access: Access,
}

/// Serves `models` until `stop` completes. Then it takes no more connections, and returns once its requests are
/// answered. Until `models` is ready, `/health` says so, and other requests wait.
pub async fn serve(endpoint: Endpoint, models: impl Future<Output = Arc<Models>>, stop: impl Future<Output = ()>) {
    let model = Model::default();
    let load = async {
        // Nothing else sets it.
        let _ = model.set(Loaded::new(models.await));
        pending().await
    };
    let graceful = GracefulShutdown::new();
    tokio::select! {
        () = load => {}
        () = accept(endpoint, &model, &graceful) => {}
        () = stop => {}
    }
    tokio::select! {
        () = graceful.shutdown() => {}
        () = stays_idle(&model) => {}
    }
}

async fn accept(
    Endpoint { mut listener, max_connections, access }: Endpoint,
    model: &Model,
    graceful: &GracefulShutdown,
) {
    let routes = TowerToHyperService::new(routes::router(model.clone(), access));
    let connections = Connections::new(max_connections);
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(IDLE_CONNECTION);
    http.max_header_size(MAX_HEADER_BYTES).max_buf_size(MAX_BUFFER_BYTES);
    loop {
        // axum's `accept` waits out errors such as having too many files open.
        let (socket, _) = Listener::accept(&mut listener).await;
        let connection = connections.open().await;
        // Each token is sent as it comes. This fails only on a socket that is dead already.
        let _ = socket.set_nodelay(true);
        let mut socket = TimeoutWriter::new(socket);
        socket.set_timeout(Some(IDLE_CONNECTION));

        let close = connection.close.clone();
        let routes = routes.clone();
        let service = service_fn(move |mut request: Request<Incoming>| {
            request.extensions_mut().insert(connection.clone());
            routes.call(request)
        });
        let served = graceful.watch(http.serve_connection(TokioIo::new(Box::pin(socket)), service));
        tokio::spawn(async move {
            tokio::select! {
                _ = served => {}
                () = close.notified() => {}
            }
        });
    }
}

async fn stays_idle(model: &Model) {
    const TICKS: u32 = 50;
    let mut idle_ticks = 0;
    while idle_ticks < TICKS {
        sleep(LINGER / TICKS).await;
        idle_ticks = if model.get().is_none_or(|loaded| loaded.models.is_idle()) { idle_ticks + 1 } else { 0 };
    }
}
