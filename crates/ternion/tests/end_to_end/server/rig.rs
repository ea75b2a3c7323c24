//! A server on a free port of the loopback interface, and a client for it.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::Path;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use serde_json::{Value, json};
use ternion_engine::Workload;
use ternion_server::{Access, Catalog, Defaults, Endpoint, Entry, KeepAlive, Models, Prepared, Running};
use ternion_service::Service;
use tokio::runtime::Runtime;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use ureq::http::{HeaderMap, Request};

use crate::limited::Limited;
use crate::support::{FOX, STORY, copy_of, engine, eventually, limits};

pub const CHAT: &str = "/v1/chat/completions";
pub const COMPLETIONS: &str = "/v1/completions";
pub const MESSAGES: &str = "/v1/messages";
pub const RESPONSES: &str = "/v1/responses";
pub const CONTEXT: usize = 1024;
pub const STEP_TOKENS: usize = 128;
pub const MAX_CONNECTIONS: usize = 96;

#[derive(Default)]
pub struct Steps {
    /// Those that have reached the device, the one that is being held included.
    pub begun: usize,
    /// Steps past this count are held.
    pub allowed: Option<usize>,
    pub fault: Option<fn() -> ternion_plan::Error>,
    /// Tokens that replace those sampled.
    pub script: VecDeque<u32>,
}

pub struct Server {
    pub address: SocketAddr,
    pub service: Service,
    pub stop: Option<oneshot::Sender<()>>,
    pub task: JoinHandle<()>,
    steps: Arc<(Mutex<Steps>, Condvar)>,
    runtime: Runtime,
}

pub struct Response {
    pub status: u16,
    pub headers: HeaderMap,
    pub text: String,
}

impl Response {
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.text).unwrap_or_else(|_| panic!("{}", self.text))
    }

    /// The events of a stream that names them, but for its pings.
    pub fn events(&self) -> Vec<Value> {
        let read = |text: &str| {
            let (name, data) = text.strip_prefix("event: ")?.split_once("\ndata: ").expect(text);
            Some(data.parse::<Value>().unwrap())
                .inspect(|data| assert_eq!(data["type"], name))
                .filter(|_| name != "ping")
        };
        self.text.split("\n\n").filter_map(read).collect()
    }

    /// The events of a stream, which must have ended properly.
    pub fn chunks(&self) -> Vec<Value> {
        let data = self.text.strip_suffix("data: [DONE]\n\n").expect(&self.text).lines();
        data.filter_map(|line| line.strip_prefix("data: ")).map(|data| data.parse().unwrap()).collect()
    }
}

/// `body` with the fields of `more`.
pub fn with(mut body: Value, more: Value) -> Value {
    body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    body
}

pub fn fox(more: Value) -> Value {
    with(json!({"messages": [{"role": "user", "content": FOX}], "max_tokens": 8}), more)
}

impl Server {
    pub fn start() -> Self {
        Self::with(4, 16, Access::default(), Defaults::default())
    }

    pub fn with(batch: usize, queue: usize, access: Access, defaults: Defaults) -> Self {
        Self::of_model(Path::new(STORY), batch, queue, access, defaults)
    }

    /// The story model under another chat template.
    pub fn with_template(template: &str) -> Self {
        let copy = copy_of(STORY);
        std::fs::write(copy.path().join("chat_template.jinja"), template).unwrap();
        Self::of_model(copy.path(), 4, 16, Access::default(), Defaults::default())
    }

    pub fn of_model(folder: &Path, batch: usize, queue: usize, access: Access, defaults: Defaults) -> Self {
        let (steps, mut backend) = (Arc::<(Mutex<Steps>, Condvar)>::default(), Limited::new(|_| true));
        let (shared, scripted) = (steps.clone(), steps.clone());
        backend.next_token = Box::new(move || scripted.0.lock().unwrap().script.pop_front());
        backend.before_step = Box::new(move || {
            let mut steps = shared.0.lock().unwrap();
            steps.begun += 1;
            let is_held = |steps: &mut Steps| steps.allowed.is_some_and(|allowed| steps.begun > allowed);
            let fault = shared.1.wait_while(steps, is_held).unwrap().fault;
            fault.map_or(Ok(()), |fault| Err(fault()))
        });
        let limits = limits(Workload::Service { sequences: Some(batch) }, CONTEXT, STEP_TOKENS);
        let (engine, prompter) = engine(folder, Box::new(backend), limits);
        let (service, runtime) = (Service::start(engine, prompter, queue).unwrap(), Runtime::new().unwrap());
        let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let (address, (stop, stopped)) = (listener.local_addr().unwrap(), oneshot::channel());
        let api = runtime.block_on(only_model(service.clone(), r#"a "story"\model"#, defaults));
        let endpoint = Endpoint { listener, max_connections: MAX_CONNECTIONS, access };
        let task = runtime.spawn(ternion_server::serve(endpoint, async { api }, async { drop(stopped.await) }));
        Self { address, service, stop: Some(stop), task, steps, runtime }
    }

    pub fn control<T>(&self, change: impl FnOnce(&mut Steps) -> T) -> T {
        let result = change(&mut self.steps.0.lock().unwrap());
        self.steps.1.notify_all();
        result
    }

    /// Has the model say `text` next, and then stop.
    pub fn script(&self, text: &str) {
        let tokens = self.service.prompter().tokenizer().encode_rendered(&format!("{text}<|eot_id|>")).unwrap();
        self.control(|steps| steps.script = tokens.into());
    }

    /// Lets `count` more steps run than have begun, and holds the next.
    pub fn hold_after(&self, count: usize) {
        self.control(|steps| steps.allowed = Some(steps.begun + count));
    }

    pub fn wait_until_held(&self) {
        eventually("a held step", || self.control(|steps| Some(steps.begun) > steps.allowed));
    }

    /// Each has a task, besides the one that accepts them.
    pub fn connections(&self) -> usize {
        self.runtime.metrics().num_alive_tasks() - 1
    }

    pub fn release(&self) {
        self.control(|steps| steps.allowed = None);
    }

    pub fn send(&self, method: &str, path: &str, headers: &[(&str, &str)], body: &[u8]) -> Response {
        let config = ureq::Agent::config_builder().proxy(None).http_status_as_error(false);
        let agent: ureq::Agent = config.timeout_global(Some(Duration::from_secs(60))).build().into();
        let request = Request::builder().method(method).uri(format!("http://{}{path}", self.address));
        let request = headers.iter().fold(request, |request, &(name, value)| request.header(name, value));
        let response = if method == "POST" {
            agent.run(request.body(body).unwrap())
        } else {
            agent.run(request.body(()).unwrap())
        };
        let (parts, mut body) = response.unwrap().into_parts();
        Response { status: parts.status.as_u16(), headers: parts.headers, text: body.read_to_string().unwrap() }
    }

    pub fn get(&self, path: &str) -> Response {
        self.send("GET", path, &[], b"")
    }

    pub fn post(&self, path: &str, body: &Value) -> Response {
        self.send("POST", path, &[], body.to_string().as_bytes())
    }

    /// The body of a successful response.
    pub fn ask(&self, path: &str, body: &Value) -> Value {
        let response = self.post(path, body);
        assert_eq!(response.status, 200, "{}", response.text);
        response.json()
    }

    /// Sends a request, and leaves the reading to the caller.
    pub fn open(&self, path: &str, body: &Value) -> BufReader<TcpStream> {
        let (mut socket, body) = (TcpStream::connect(self.address).unwrap(), body.to_string());
        socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        write!(socket, "POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n{body}", body.len())
            .unwrap();
        BufReader::new(socket)
    }

    pub fn metric(&self, name: &str) -> f64 {
        let report = self.get("/metrics").text;
        let line = report.lines().find(|line| line.starts_with(&format!("{name}{{"))).expect(&report);
        line.rsplit(' ').next().unwrap().parse().unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.release();
    }
}

/// Reads up to a line that starts with `start`, and gives the lines before it.
pub fn read_until(socket: &mut BufReader<TcpStream>, start: &str) -> Vec<String> {
    let mut lines = Vec::new();
    for line in socket.lines().map(Result::unwrap) {
        if line.starts_with(start) {
            return lines;
        }
        lines.push(line);
    }
    panic!("no line starts with {start}: {lines:?}");
}

/// A catalog of one model that is running already.
struct Only(Service, Arc<[Entry]>);

impl Catalog for Only {
    fn entries(&self) -> Arc<[Entry]> {
        self.1.clone()
    }

    fn budgets(&self) -> Vec<u64> {
        vec![u64::MAX]
    }

    fn is_gpu(&self, _: usize) -> bool {
        false
    }

    fn prepare(&self, _: &str) -> Result<Prepared<Running>, String> {
        let service = self.0.clone();
        Ok(Prepared { bytes: vec![1], load: Box::new(|| Ok(Running::Generator(service))) })
    }
}

pub async fn only_model(service: Service, name: &str, defaults: Defaults) -> Arc<Models> {
    let modified = std::time::SystemTime::now();
    let entry =
        Entry { name: name.into(), aliases: Vec::new(), base: None, summary: None, format: "safetensors", modified };
    let models = Models::new(Arc::new(Only(service, [entry].into())), defaults, KeepAlive::FOREVER).unwrap();
    models.preload(name).await.map(|()| models).unwrap()
}
