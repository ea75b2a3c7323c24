//! Clients that hold connections and do nothing with them, and a model that is still loading.

use std::io::{BufReader, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use serde_json::json;
use ternion_server::{Access, Defaults, Endpoint, MAX_BODY_BYTES};
use tokio::sync::oneshot;

use super::rig::{CHAT, MAX_CONNECTIONS, Server, fox, read_until};
use crate::support::eventually;

fn send(address: std::net::SocketAddr, bytes: &str) -> BufReader<TcpStream> {
    let mut socket = TcpStream::connect(address).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    socket.write_all(bytes.as_bytes()).unwrap();
    BufReader::new(socket)
}

#[test]
fn idle_connections_give_way_and_running_streams_do_not() {
    let server = Server::start();
    server.hold_after(0);
    let mut stream = server.open(CHAT, &fox(json!({"stream": true})));
    read_until(&mut stream, "HTTP/1.1 200");
    let unfinished =
        ["", "GET /health HTTP/1.1\r\nHost: local", "POST /tokenize HTTP/1.1\r\nContent-Length: 9\r\n\r\n{"];
    let mut idle: Vec<_> = (0..MAX_CONNECTIONS + 20).map(|index| send(server.address, unfinished[index % 3])).collect();

    assert_eq!(server.get("/health").status, 200);
    // The oldest were closed, with no answer.
    assert!(idle[..2].iter_mut().all(|socket| socket.read(&mut [0]).is_ok_and(|bytes| bytes == 0)));
    server.release();
    read_until(&mut stream, "data: [DONE]");
}

#[test]
fn waiting_requests_leave_connections_for_the_health_check() {
    let server = Server::with(1, 2 * MAX_CONNECTIONS, Access::default(), Defaults::default());
    server.hold_after(0);
    let open = |_| {
        let mut socket = server.open(CHAT, &fox(json!({"stream": true, "max_tokens": 1})));
        let is_taken = read_until(&mut socket, "content-type")[0].contains("200");
        (socket, is_taken)
    };
    let sockets: Vec<_> = (0..MAX_CONNECTIONS).map(open).collect();
    assert!(sockets[0].1 && !sockets[MAX_CONNECTIONS - 1].1);
    assert_eq!(server.get("/health").status, 200);
    server.release();
    for (mut socket, _) in sockets.into_iter().filter(|&(_, is_taken)| is_taken) {
        read_until(&mut socket, "data: [DONE]");
    }
}

#[test]
fn headers_have_a_limit() {
    let server = Server::start();
    let with_cookie = |bytes| format!("GET /health HTTP/1.1\r\nCookie: {}\r\n\r\n", "a".repeat(bytes));
    read_until(&mut send(server.address, &with_cookie(30_000)), "HTTP/1.1 200");
    read_until(&mut send(server.address, with_cookie(33_000).trim_end()), "HTTP/1.1 431");
}

#[test]
fn stalled_uploads_lose_their_room_to_later_ones() {
    let server = Server::start();
    let head = format!("POST /tokenize HTTP/1.1\r\nContent-Length: {MAX_BODY_BYTES}\r\n\r\n");
    let almost_whole = head + &" ".repeat(MAX_BODY_BYTES - 1);
    let mut stalled: Vec<_> = (0..5).map(|_| send(server.address, &almost_whole)).collect();
    read_until(&mut stalled[0], "HTTP/1.1 408");
    for bytes in [0, 100_000, MAX_BODY_BYTES - 100] {
        assert_eq!(server.ask("/tokenize", &json!({"prompt": "a", "data": " ".repeat(bytes)}))["count"], 2);
    }
}

#[test]
fn while_the_model_loads_the_health_check_says_so_and_requests_wait() {
    let service = Server::start().service.clone();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let address = listener.local_addr().unwrap();
    let (finish_loading, loaded) = oneshot::channel();
    let endpoint = Endpoint { listener, max_connections: MAX_CONNECTIONS, access: Access::default() };
    runtime.spawn(ternion_server::serve(endpoint, async { loaded.await.unwrap() }, std::future::pending()));

    let get = |path| send(address, &format!("GET {path} HTTP/1.1\r\n\r\n"));
    let mut early = get("/v1/models");
    read_until(&mut get("/health"), "HTTP/1.1 503");
    assert!(
        finish_loading.send(runtime.block_on(super::rig::only_model(service, "story", Defaults::default()))).is_ok()
    );
    read_until(&mut early, "HTTP/1.1 200");
    eventually("good health", || read_until(&mut get("/health"), "content-type")[0].contains("200"));
}
