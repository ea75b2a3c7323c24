//! A hub on loopback with one model, which keeps its weights on a second server as the real one does.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use serde_json::json;
use sha1::Sha1;
use sha2::{Digest, Sha256};

pub const MODEL: &str = "owner/name";

#[derive(Clone, Debug)]
pub struct Request {
    pub to_storage: bool,
    pub method: String,
    pub path: String,
    pub authorization: Option<String>,
    pub first_byte: usize,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Fault {
    #[default]
    None,
    /// The hub closes each connection without a word.
    Down,
    /// The hub keeps each connection open and says nothing.
    Silent,
    Gated,
    /// The hub answers everything with this head.
    Answers(&'static str),
    /// Storage does.
    StorageAnswers(&'static str),
    /// Storage never sends the bytes from this offset on.
    BreaksAt(usize),
    /// Storage sends at most this many bytes to a request.
    BreaksEvery(usize),
    /// Storage keeps the connection open after this many bytes, unless it is asked for the rest.
    StallsAt(usize),
    IgnoresRange,
    SendsZeros,
    SendsExtra,
    /// Small files come with the right length, and other contents.
    GarblesText,
    /// The hub serves the weights itself, with their SHA-256 as a plain ETag, as mirrors do.
    NoStorage,
    HostileEtag,
    /// Only `resolve` addresses answer, as on some mirrors.
    NoListing,
    /// The hub says that each file of weights has this many bytes.
    ClaimsSize(u64),
    /// The first two requests of each kind, to the hub or to storage, get this head.
    Busy(&'static str),
    /// A 404 does not say whose it is.
    BareAbsence,
}

#[derive(Default)]
pub struct State {
    pub commit: String,
    /// The branches and tags besides `main`, as a URL spells them, which are all at `commit`.
    pub revisions: Vec<String>,
    pub files: BTreeMap<String, Vec<u8>>,
    pub fault: Fault,
    pub requests: Vec<Request>,
    storage: String,
    held: Vec<TcpStream>,
}

pub struct Hub {
    pub endpoint: String,
    state: Arc<Mutex<State>>,
}

pub fn etag(contents: &[u8]) -> String {
    Sha256::digest(contents).iter().map(|byte| format!("{byte:02x}")).collect()
}

/// What git calls a file with these contents.
pub fn blob_id(contents: &[u8]) -> String {
    let blob = [format!("blob {}\0", contents.len()).as_bytes(), contents].concat();
    Sha1::digest(blob).iter().map(|byte| format!("{byte:02x}")).collect()
}

impl Hub {
    pub fn start() -> Self {
        let state = Arc::default();
        let hub = Self { endpoint: serve(&state, false), state };
        hub.state().storage = serve(&hub.state, true);
        hub
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

fn serve(state: &Arc<Mutex<State>>, to_storage: bool) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    let state = state.clone();
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let request = read_request(&stream, to_storage);
            let mut state = state.lock().unwrap();
            state.requests.push(request.clone());
            if state.fault == Fault::Silent {
                state.held.push(stream);
            } else if state.fault != Fault::Down {
                let (head, body) = state.respond(&request);
                let body = if request.method == "HEAD" { &[][..] } else { &body };
                let head = format!("HTTP/1.1 {}\r\nconnection: close\r\n\r\n", head.replace('\n', "\r\n"));
                // The client is free to hang up first.
                let _ = stream.write_all(&[head.as_bytes(), body].concat());
                if matches!(state.fault, Fault::StallsAt(_)) {
                    state.held.push(stream);
                }
            }
        }
    });
    address
}

fn read_request(stream: &TcpStream, to_storage: bool) -> Request {
    let lines: Vec<_> =
        BufReader::new(stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    let header = |start: &str| lines.iter().find_map(|line| line.strip_prefix(start));
    let words: Vec<_> = lines[0].split(' ').collect();
    Request {
        to_storage,
        method: words[0].into(),
        path: words[1].replace("%20", " "),
        authorization: header("authorization: ").map(Into::into),
        first_byte: header("range: bytes=").map_or(0, |range| range.trim_end_matches('-').parse().unwrap()),
    }
}

impl State {
    /// The status line with the headers, and the body.
    fn respond(&self, request: &Request) -> (String, Vec<u8>) {
        let empty = |head: String| (head + "\ncontent-length: 0", Vec::new());
        if let (Fault::Answers(head), false) | (Fault::StorageAnswers(head), true) = (self.fault, request.to_storage) {
            return empty(head.into());
        }
        let same = |other: &&Request| (&other.method, &other.path) == (&request.method, &request.path);
        if let (Fault::Busy(head), ..=2) = (self.fault, self.requests.iter().filter(same).count()) {
            return empty(head.into());
        }
        if request.to_storage {
            return self.stored(&self.files[&request.path[1..]], request.first_byte);
        }
        if let Some(name) = request.path.strip_prefix("/small/") {
            let file = &self.files[name];
            let body = if self.fault == Fault::GarblesText { file.to_ascii_uppercase() } else { file.clone() };
            return (format!("200 OK\netag: W/\"{}\"\ncontent-length: {}", blob_id(file), file.len()), body);
        }
        let listed = request.path.strip_prefix(&format!("/api/models/{MODEL}/revision/"));
        let listed = listed.filter(|_| self.fault != Fault::NoListing).and_then(|it| it.strip_suffix("?blobs=true"));
        let resolved = request.path.strip_prefix(&format!("/{MODEL}/resolve/")).and_then(|rest| rest.split_once('/'));
        let Some((revision, name)) = resolved.or(listed.map(|revision| (revision, ""))) else {
            return empty("401 Unauthorized\nx-error-code: RepoNotFound".into());
        };
        if revision != "main" && revision != self.commit && !self.revisions.iter().any(|known| known == revision) {
            return empty("404 Not Found\nx-error-code: RevisionNotFound".into());
        }
        // Anyone may list a gated model's files.
        if listed.is_some() {
            let files = self.files.iter().map(|(name, file)| json!({"rfilename": name, "size": file.len()}));
            let info = json!({"sha": self.commit, "siblings": files.collect::<Vec<_>>()}).to_string();
            return (format!("200 OK\ncontent-length: {}", info.len()), info.into());
        }
        if self.fault == Fault::Gated && request.authorization.as_deref() != Some("Bearer granted") {
            return empty("401 Unauthorized\nx-error-code: GatedRepo".into());
        }
        let commit = format!("x-repo-commit: {}", self.commit);
        let escaped = name.replace(' ', "%20");
        if let Some(file) = self.files.get(name).filter(|_| self.fault == Fault::NoStorage) {
            return (
                format!("200 OK\n{commit}\netag: \"{}\"\ncontent-length: {}", etag(file), file.len()),
                file.clone(),
            );
        }
        empty(match self.files.get(name) {
            None if self.fault == Fault::BareAbsence => "404 Not Found".into(),
            None => format!("404 Not Found\n{commit}"),
            Some(file) if name.ends_with(".safetensors") || name.ends_with(".gguf") => {
                let etag = if self.fault == Fault::HostileEtag { "../../escaped".into() } else { etag(file) };
                let size = if let Fault::ClaimsSize(size) = self.fault { size } else { file.len() as u64 };
                let linked = format!("x-linked-etag: \"{etag}\"\nx-linked-size: {size}");
                format!("302 Found\n{commit}\n{linked}\nlocation: {}/{escaped}", self.storage)
            }
            Some(_) => format!("307 Temporary Redirect\n{commit}\nlocation: /small/{escaped}"),
        })
    }

    fn stored(&self, file: &[u8], first_byte: usize) -> (String, Vec<u8>) {
        let len = file.len();
        let (start, end) = match self.fault {
            Fault::BreaksAt(offset) => (first_byte, offset),
            Fault::BreaksEvery(count) => (first_byte, len.min(first_byte + count)),
            Fault::StallsAt(offset) => (first_byte, if first_byte == 0 { offset } else { len }),
            Fault::IgnoresRange => (0, len),
            Fault::SendsZeros => return ("200 OK".into(), vec![0; len]),
            Fault::SendsExtra => return ("200 OK".into(), [file, b"extra"].concat()),
            Fault::None | Fault::Down | Fault::Silent | Fault::Gated | Fault::HostileEtag => (first_byte, len),
            Fault::Busy(_) | Fault::BareAbsence | Fault::GarblesText | Fault::NoStorage => (first_byte, len),
            Fault::Answers(_) | Fault::StorageAnswers(_) | Fault::NoListing | Fault::ClaimsSize(_) => (first_byte, len),
        };
        let status = match start {
            0 => "200 OK".into(),
            _ => format!("206 Partial Content\ncontent-range: bytes {start}-{}/{len}", len - 1),
        };
        (format!("{status}\ncontent-length: {}", len - start), file[start..end].into())
    }
}
