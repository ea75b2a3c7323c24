//! The socket: accepting connections, and draining them.

mod access;
mod body;
mod page;
mod routes;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::time::sleep;
use tokio_io_timeout::TimeoutWriter;

pub use self::access::Access;
pub use self::body::{MAX_BODY_BYTES, without_mark};
use crate::Api;

/// A connection that sends no request or reads nothing for this long is closed. Proxies give up on theirs sooner.
const IDLE_CONNECTION: Duration = Duration::from_secs(120);
/// While draining, clients have this long to read their answers after the last one is made.
const LINGER: Duration = Duration::from_secs(5);

/// Serves until `stop` completes. Then it takes no more connections, and returns once its requests are answered.
pub async fn serve(mut listener: TcpListener, api: Arc<Api>, access: Access, stop: impl Future<Output = ()>) {
    let (routes, connections, mut stop) = (routes::router(api.clone(), access), GracefulShutdown::new(), pin!(stop));
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(IDLE_CONNECTION);
    loop {
        // axum's `accept` waits out errors such as having too many files open.
        let (socket, _) = tokio::select! {
            accepted = Listener::accept(&mut listener) => accepted,
            () = &mut stop => break,
        };
        // Each token is sent as it comes. This fails only on a socket that is dead already.
        let _ = socket.set_nodelay(true);
        let mut socket = TimeoutWriter::new(socket);
        socket.set_timeout(Some(IDLE_CONNECTION));
        let connection =
            http.serve_connection(TokioIo::new(Box::pin(socket)), TowerToHyperService::new(routes.clone()));
        tokio::spawn(connections.watch(connection));
    }
    drop(listener);
    tokio::select! {
        () = connections.shutdown() => {}
        () = stays_idle(&api) => {}
    }
}

async fn stays_idle(api: &Api) {
    const TICKS: u32 = 50;
    let mut idle_ticks = 0;
    while idle_ticks < TICKS {
        sleep(LINGER / TICKS).await;
        let activity = api.service.activity();
        idle_ticks = if activity.running + activity.waiting == 0 { idle_ticks + 1 } else { 0 };
    }
}
