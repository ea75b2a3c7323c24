//! What `ternion serve` adds to the server: its defaults, and its log.

use std::io::{BufRead, BufReader, Lines, Write};
use std::net::TcpStream;
use std::process::{Child, ChildStderr};
use std::time::Duration;

use serde_json::{Value, json};

use super::rig::{CHAT, MESSAGES, RESPONSES, fox, read_until};
use crate::commands::command;
use crate::support::STORY;

pub struct Process {
    child: Child,
    pub address: String,
    log: Lines<BufReader<ChildStderr>>,
}

impl Process {
    fn start(options: &[&str]) -> Self {
        Self::of_model(STORY, options)
    }

    pub fn of_model(model: &str, options: &[&str]) -> Self {
        let serve = ["serve", "-m", model, "--port", "0", "--ctx-size", "64", "--max-batch", "2"];
        let mut child = command(&[&serve, options].concat()).spawn().unwrap();
        let mut log = BufReader::new(child.stderr.take().unwrap()).lines();
        let address = log.find_map(|line| Some(line.unwrap().strip_prefix("listening on http://")?.to_owned()));
        Self { child, address: address.unwrap(), log }
    }

    /// Reads the whole response, and gives its status.
    fn status(&self, target: &str, headers: &str, body: &Value) -> u16 {
        let body = body.to_string();
        let mut socket = TcpStream::connect(&self.address).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        let head = format!("{target} HTTP/1.1\r\n{headers}Connection: close\r\nContent-Length: {}", body.len());
        socket.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).unwrap();
        let mut socket = BufReader::new(socket);
        let status = read_until(&mut socket, "content-type")[0].split(' ').nth(1).unwrap().parse().unwrap();
        socket.lines().map_while(Result::ok).for_each(drop);
        status
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).unwrap();
    }
}

#[test]
fn with_no_key_a_foreign_host_is_refused_unless_it_is_named() {
    for (options, expected) in [
        (&[][..], [403, 403]),
        (&["--allow-host", "Proxy.test"], [403, 200]),
        (&["--allow-host", "*"], [200, 200]),
        (&["--api-key", "k"], [200, 200]),
    ] {
        let server = Process::start(options);
        let status = |host| server.status("GET /v1/models", &format!("Host: {host}\r\nx-api-key: k\r\n"), &json!({}));
        assert_eq!(["rebind.test", "proxy.test"].map(status), expected, "{options:?}");
    }
}

#[test]
fn each_request_has_one_line_with_its_counts_or_its_error_and_none_of_its_text() {
    let mut server = Process::start(&[]);
    let messages = json!([{"role": "user", "content": "secret"}]);
    let counts = ["200 in ", " prompt tokens (0 cached), 8 output tokens, the first after ", " tokens/s"];
    for (route, more, words) in [
        (CHAT, json!({}), &counts[..]),
        (CHAT, json!({"stream": true, "n": 2, "max_tokens": 4}), &counts),
        (MESSAGES, json!({"stream": true}), &counts),
        (RESPONSES, json!({"input": "secret"}), &counts),
        (MESSAGES, json!({"temperature": 5}), &["400 in ", "`temperature`: expected a number from 0 to 2"]),
        (CHAT, json!({"messages": [{"role": "user", "content": "secret ".repeat(99)}]}), &["prompt is too long"]),
        (CHAT, json!({"tools": [{"function": {"name": "a secret"}}]}), &["400 in ", "`tools`"]),
        (CHAT, json!({"structured_outputs": {"regex": "(secret"}}), &["400 in ", "`structured_outputs`"]),
    ] {
        // A monitor's requests are left out.
        server.status("GET /health", "", &json!({}));
        let body = super::rig::with(fox(json!({"messages": messages, "ignore_eos": true})), more);
        server.status(&format!("POST {route}?secret"), "", &body);
        let line = server.log.next().unwrap().unwrap();
        assert!(line.contains(&format!("Z POST {route} ")) && !line.contains("secret"), "{line}");
        assert!(words.iter().all(|words| line.contains(words)), "{line}");
    }
    server.status("GET /v1/responses/resp_secret", "", &json!({}));
    assert!(server.log.next().unwrap().unwrap().contains(" GET /v1/responses/{id} 404 in "));
}

#[test]
fn a_log_that_nobody_reads_stops_no_request() {
    let server = Process::start(&[]);
    // Some 400 KB of lines, which is more than a pipe holds.
    for _ in 0..1500 {
        assert_eq!(server.status(&format!("GET /v1/models/{}", "m".repeat(200)), "", &json!({})), 200);
    }
}
