//! The hub client against a mock hub.

mod gguf;
mod local;
mod mock;
mod names;
mod refusals;
mod removal;
mod repair;
mod settings;

use std::fmt::Debug;
use std::path::PathBuf;
use std::time::Duration;
use std::{fs, mem, thread};

use mock::{Fault, Hub, MODEL, Request, etag};
use tempfile::TempDir;
use ternion_formats::Bits;
use ternion_formats::file::{
    CHAT_TEMPLATE_JSON, CONFIG, TIKTOKEN, TOKENIZER, TOKENIZER_CONFIG, WEIGHTS, WEIGHTS_INDEX,
};

use super::settings::Connection;
use super::{Checks, Name, Progress, Purpose, Settings, inventory};
use crate::Result;

const CHECKS: Checks = Checks {
    config: ternion_models::check_config,
    conversion: ternion_models::check_conversion,
    gguf: ternion_models::check_gguf,
    runs_head: |header| header.metadata.get("general.architecture").is_some_and(|it| it == "llama"),
    mmproj: |header| {
        header.metadata.string("clip.projector_type")?.map_or(Ok(()), |_| Err(header.metadata.missing("tower")))
    },
};
const RUN: Purpose = Purpose::Run { memory: u64::MAX, quantize: None, draft_head: true, mmproj: true };

fn fetch(name: &str, settings: &Settings, progress: &mut Recorder) -> Result<PathBuf> {
    super::fetch::fetch(Name::parse(name).unwrap(), RUN, CHECKS, settings, progress)
}

#[track_caller]
fn refused<T: Debug>(result: Result<T>, parts: &[&str]) {
    let message = result.unwrap_err().to_string();
    assert!(parts.iter().all(|part| message.contains(part)), "expected {parts:?} in: {message}");
}

/// Each download's file, its length, and the first and last counts.
#[derive(Default)]
struct Recorder {
    downloads: Vec<(String, u64, u64, u64)>,
    finished: usize,
}

impl Progress for Recorder {
    fn start(&mut self, file: &str, total: u64, done: u64) {
        self.downloads.push((file.into(), total, done, done));
    }

    fn advance(&mut self, done: u64) {
        self.downloads.last_mut().unwrap().3 = done;
    }

    fn finish(&mut self) {
        self.finished += 1;
    }
}

struct Setup {
    hub: Hub,
    settings: Settings,
    cache: TempDir,
}

fn weights() -> Vec<u8> {
    (0..1000).map(|index| (index % 251) as u8).collect()
}

impl Setup {
    fn new() -> Self {
        let hub = Hub::start();
        let cache = TempDir::new().unwrap();
        let endpoint = hub.endpoint.clone();
        let token = Some("secret".into());
        let connection = Ok(Connection { endpoint, token, timeout: Duration::from_secs(60), proxy: None });
        let settings = Settings { cache: cache.path().into(), offline: false, connection };
        hub.state().commit = "c0ffee".into();
        let setup = Self { hub, settings, cache };
        setup.put(CONFIG, r#"{"model_type": "llama"}"#).put(TOKENIZER, "{}").put(TOKENIZER_CONFIG, "{ }");
        setup.put(WEIGHTS, weights()).put("README.md", "unneeded");
        setup
    }

    fn connection(&mut self) -> &mut Connection {
        self.settings.connection.as_mut().unwrap()
    }

    fn put(&self, name: &str, contents: impl Into<Vec<u8>>) -> &Self {
        self.hub.state().files.insert(name.into(), contents.into());
        self
    }

    fn without(&self, name: &str) -> &Self {
        self.hub.state().files.remove(name);
        self
    }

    fn fault(&self, fault: Fault) -> &Self {
        self.hub.state().fault = fault;
        self
    }

    fn fetch(&self) -> Result<PathBuf> {
        self.get("")
    }

    /// `suffixes` follow the model's name.
    fn get(&self, suffixes: &str) -> Result<PathBuf> {
        self.get_for(RUN, suffixes)
    }

    fn get_for(&self, purpose: Purpose, suffixes: &str) -> Result<PathBuf> {
        let name = format!("{MODEL}{suffixes}");
        super::fetch::fetch(Name::parse(&name).unwrap(), purpose, CHECKS, &self.settings, &mut Recorder::default())
    }

    #[track_caller]
    fn fails_with(&self, part: &str) {
        refused(self.fetch(), &[part]);
    }

    /// Moves every branch to a new commit.
    fn commit(&self, commit: &str) -> &Self {
        self.hub.state().commit = commit.into();
        self
    }

    /// What `list` calls each model, without `owner/name`, and its size.
    fn listed(&self) -> Vec<(String, u64)> {
        let models = inventory::list(self.cache.path(), CHECKS).unwrap().into_iter();
        let name = |it: &super::Cached| if it.place.is_some() { it.name.replace(MODEL, "") } else { "...".into() };
        models.map(|model| (name(&model), model.bytes)).collect()
    }

    /// Those since the last call.
    fn requests(&self) -> Vec<Request> {
        mem::take(&mut self.hub.state().requests)
    }

    /// Where each request to storage since the last call started.
    fn transfers(&self) -> Vec<usize> {
        self.requests().iter().filter(|request| request.to_storage).map(|request| request.first_byte).collect()
    }
}

#[test]
fn a_download_has_the_standard_layout() {
    let setup = Setup::new();
    let mut progress = Recorder::default();
    let folder = fetch(MODEL, &setup.settings, &mut progress).unwrap();

    let root = setup.cache.path().join("models--owner--name");
    assert_eq!(folder, root.join("snapshots/c0ffee"));
    assert_eq!(fs::read_to_string(root.join("refs/main")).unwrap(), "c0ffee");
    assert_eq!(fs::read(folder.join(WEIGHTS)).unwrap(), weights());
    assert!(root.join(".no_exist/c0ffee/chat_template.jinja").is_file());
    // The second is what `git hash-object` gives.
    let blobs = [(WEIGHTS, etag(&weights())), (TOKENIZER, "9e26dfeeb6e641a33dae4961196235bdb965b21b".into())];
    for (name, blob) in blobs.into_iter().filter(|_| cfg!(unix)) {
        let target = fs::read_link(folder.join(name)).unwrap();
        assert_eq!(target, PathBuf::from("../../blobs").join(blob));
    }
    let expected = [(CONFIG, 23), (TOKENIZER, 2), (TOKENIZER_CONFIG, 3), (WEIGHTS, 1000)];
    assert_eq!(progress.downloads, expected.map(|(name, len)| (name.to_owned(), len, 0, len)));
    assert_eq!(progress.finished, 4);
}

#[test]
fn only_the_needed_files_are_fetched() {
    let setup = Setup::new();
    for name in
        ["pytorch_model.bin", "onnx/model.onnx", "m-Q4_0.gguf", "stale.safetensors", TIKTOKEN, CHAT_TEMPLATE_JSON]
    {
        setup.put(name, name);
    }
    let folder = setup.put(WEIGHTS_INDEX, r#"{"weight_map": {"a": "stale.safetensors"}}"#).fetch().unwrap();
    let names: Vec<_> = super::cache::sizes(&folder, usize::MAX).into_iter().map(|(name, _)| name).collect();
    assert_eq!(names, [CHAT_TEMPLATE_JSON, CONFIG, WEIGHTS, TOKENIZER, TOKENIZER_CONFIG]);
}

#[test]
fn tiktokens_file_stands_in_for_the_tokenizer() {
    let setup = Setup::new();
    let folder = setup.without(TOKENIZER).put(TIKTOKEN, "IQ== 0").fetch().unwrap();
    assert_eq!(fs::read_to_string(folder.join(TIKTOKEN)).unwrap(), "IQ== 0");
    assert_eq!(setup.listed(), [(String::new(), 23 + 6 + 3 + 1000)]);
    setup.requests();
    assert_eq!(setup.fetch().unwrap(), folder);
    assert_eq!(setup.requests().len(), 1);
    for name in [TIKTOKEN, TOKENIZER_CONFIG] {
        fs::remove_file(folder.join(name)).unwrap();
        assert_eq!(setup.listed(), [], "{name}");
        setup.fetch().unwrap();
    }
    Setup::new().without(TOKENIZER).without(TOKENIZER_CONFIG).put(TIKTOKEN, "IQ== 0").fails_with(TOKENIZER_CONFIG);
}

#[test]
fn the_token_goes_to_the_hub_alone() {
    let setup = Setup::new();
    setup.fetch().unwrap();
    let (storage, hub): (Vec<_>, Vec<_>) = setup.requests().into_iter().partition(|request| request.to_storage);
    assert!(hub.iter().all(|request| request.authorization.as_deref() == Some("Bearer secret")));
    assert_eq!(storage.iter().map(|request| &request.authorization).collect::<Vec<_>>(), [&None]);
}

#[test]
fn a_warm_start_makes_one_request_and_does_not_need_it() {
    let mut setup = Setup::new();
    let folder = setup.fetch().unwrap();
    setup.requests();
    for fault in [Fault::None, Fault::Down, Fault::Gated] {
        assert_eq!(setup.fault(fault).fetch().unwrap(), folder);
        assert_eq!(setup.requests().len(), 1);
    }
    setup.connection().timeout = Duration::from_millis(50);
    assert_eq!(setup.fault(Fault::Silent).fetch().unwrap(), folder);
}

#[test]
fn offline_uses_only_a_complete_copy() {
    let mut setup = Setup::new();
    let folder = setup.fetch().unwrap();
    setup.requests();
    setup.settings.offline = true;
    assert_eq!(setup.fetch().unwrap(), folder);
    fs::remove_file(folder.join(WEIGHTS)).unwrap();
    setup.fails_with("HF_HUB_OFFLINE");
    assert!(setup.requests().is_empty());
}

#[test]
fn a_new_revision_replaces_the_old_only_when_whole() {
    let setup = Setup::new();
    let old = setup.fetch().unwrap();
    setup.hub.state().commit = "beef".into();
    assert_eq!(setup.put(WEIGHTS, [7; 500]).fault(Fault::BreaksAt(100)).fetch().unwrap(), old);
    let new = setup.fault(Fault::None).fetch().unwrap();
    assert!(new.ends_with("snapshots/beef"));
    assert_eq!(fs::read(new.join(WEIGHTS)).unwrap(), [7; 500]);
}

#[test]
fn a_broken_connection_is_resumed() {
    let setup = Setup::new();
    let folder = setup.fault(Fault::BreaksEvery(200)).fetch().unwrap();
    assert_eq!(fs::read(folder.join(WEIGHTS)).unwrap(), weights());
    assert_eq!(setup.transfers(), [0, 200, 400, 600, 800]);
}

#[test]
fn a_stalled_connection_is_given_up_and_resumed() {
    let mut setup = Setup::new();
    setup.connection().timeout = Duration::from_secs(2);
    let folder = setup.fault(Fault::StallsAt(300)).fetch().unwrap();
    assert_eq!((fs::read(folder.join(WEIGHTS)).unwrap(), setup.transfers()), (weights(), vec![0, 300]));
}

#[test]
fn wrong_contents_of_the_right_length_are_dropped() {
    let setup = Setup::new();
    setup.fault(Fault::SendsZeros).fails_with("wrong SHA-256");
    let partial = setup.cache.path().join(format!("models--owner--name/blobs/{}.incomplete", etag(&weights())));
    for left in [300, 1000] {
        fs::write(&partial, vec![0; left]).unwrap();
        setup.fault(Fault::None).fails_with("wrong SHA-256");
    }
    assert_eq!(fs::read(setup.fetch().unwrap().join(WEIGHTS)).unwrap(), weights());
}

#[test]
fn the_next_run_resumes_or_starts_again() {
    for fault in [Fault::None, Fault::IgnoresRange] {
        let setup = Setup::new();
        setup.fault(Fault::BreaksAt(300)).fails_with("after 300 of 1000 bytes");
        setup.fault(fault).requests();
        let mut progress = Recorder::default();
        let folder = fetch(MODEL, &setup.settings, &mut progress).unwrap();
        assert_eq!(fs::read(folder.join(WEIGHTS)).unwrap(), weights());
        assert_eq!(progress.downloads, [(WEIGHTS.to_owned(), 1000, 300, 1000)]);
        assert_eq!(setup.transfers(), [300]);
    }
}

#[test]
fn simultaneous_downloads_share_one_transfer() {
    let setup = Setup::new();
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| assert_eq!(fs::read(setup.fetch().unwrap().join(WEIGHTS)).unwrap(), weights()));
        }
    });
    assert_eq!(setup.transfers(), [0]);
}

#[test]
fn shards_come_from_the_index() {
    let index = |name| format!(r#"{{"weight_map": {{"a": "part 1.safetensors", "b": "{name}"}}}}"#);
    let setup = Setup::new();
    setup.without(WEIGHTS).put(WEIGHTS_INDEX, index("more/2.safetensors")).put("part 1.safetensors", "one");
    let folder = setup.put("more/2.safetensors", "two").fetch().unwrap();
    assert_eq!(fs::read(folder.join("part 1.safetensors")).unwrap(), b"one");
    assert_eq!(fs::read(folder.join("more/2.safetensors")).unwrap(), b"two");
    Setup::new().without(WEIGHTS).put(WEIGHTS_INDEX, index("../2.safetensors")).fails_with("inside the model's folder");
}

#[test]
fn an_unsupported_model_is_refused_before_its_weights() {
    let setup = Setup::new();
    setup.put(CONFIG, r#"{"model_type": "bloom"}"#).fails_with("`bloom`");
    assert!(setup.requests().iter().all(|request| request.method == "HEAD" || request.path.ends_with(CONFIG)));
}

#[test]
fn an_adapter_is_fetched_without_any_base_and_then_needs_no_hub() {
    let mut setup = Setup::new();
    let fetch = |setup: &Setup| {
        super::adapters::fetch(Name::parse(MODEL).unwrap(), CHECKS, &setup.settings, &mut Recorder::default())
    };
    refused(fetch(&setup), &["owner/name is no adapter"]);
    setup.put("adapter_config.json", "{}").put("adapters.safetensors", "deltas");
    let folder = fetch(&setup).unwrap();
    assert_eq!(std::fs::read(folder.join("adapters.safetensors")).unwrap(), b"deltas");
    assert!(!folder.join(WEIGHTS).exists());
    setup.settings.offline = true;
    assert_eq!(fetch(&setup).unwrap(), folder);
}

#[test]
fn an_adapter_is_refused_before_any_weights_and_a_cached_base_is_no_answer() {
    let setup = Setup::new();
    setup.fetch().unwrap();
    // Only its config, as a merge leaves it.
    setup.commit("beef").put("adapter_config.json", r#"{"base_model_name_or_path": "owner/base"}"#).fetch().unwrap();
    setup.commit("f00d").put("adapter_model.safetensors", "deltas").put(WEIGHTS, "new").requests();
    refused(setup.fetch(), &["owner/name has a LoRA adapter", "--adapter", "hf download owner/name"]);
    setup.commit("fade").without(CONFIG).without(WEIGHTS);
    for fault in [Fault::None, Fault::NoListing] {
        refused(setup.fault(fault).fetch(), &["owner/name is a LoRA adapter for owner/base", "--adapter"]);
    }
    assert_eq!(setup.transfers(), [0; 0]);
}

#[test]
fn weights_that_cannot_fit_are_not_downloaded() {
    let setup = Setup::new();
    setup.put(CONFIG, r#"{"model_type": "llama", "torch_dtype": "bfloat16"}"#);
    let run = |memory, quantize| setup.get_for(Purpose::Run { memory, quantize, draft_head: true, mmproj: true }, "");
    refused(run(500, None), &["--max-memory", "500 B"]);
    refused(run(300, Some(Bits::Eight)), &["--max-memory"]);
    setup.fault(Fault::ClaimsSize(1 << 60));
    refused(setup.get_for(Purpose::Pull, ""), &["1.2 EB more", "ternion rm"]);
    assert_eq!(setup.fault(Fault::None).transfers(), [0; 0]);
    assert_eq!(fs::read(run(300, Some(Bits::Four)).unwrap().join(WEIGHTS)).unwrap(), weights());
}

#[test]
fn the_size_of_floats_is_read_in_either_spelling() {
    for (keys, fits) in [
        (r#""torch_dtype": "float32""#, true),
        (r#""torch_dtype": "float16""#, false),
        (r#""dtype": "float16", "torch_dtype": "float32""#, false),
    ] {
        let setup = Setup::new();
        setup.put(CONFIG, format!(r#"{{"model_type": "llama", {keys}}}"#));
        let result = setup
            .get_for(Purpose::Run { memory: 300, quantize: Some(Bits::Eight), draft_head: true, mmproj: true }, "");
        assert_eq!(result.is_ok(), fits, "{keys}");
    }
}

#[test]
fn packed_weights_neither_shrink_nor_convert() {
    let setup = Setup::new();
    setup.put(CONFIG, r#"{"model_type": "llama", "quantization": {"bits": 8}}"#);
    refused(
        setup.get_for(Purpose::Run { memory: 300, quantize: Some(Bits::Four), draft_head: true, mmproj: true }, ""),
        &["--max-memory"],
    );
    refused(setup.get_for(Purpose::Convert, ""), &["already quantized"]);
    assert_eq!(setup.transfers(), [0; 0]);
}

#[test]
fn safetensors_need_no_listing() {
    let setup = Setup::new();
    assert!(setup.fault(Fault::NoListing).fetch().unwrap().join(WEIGHTS).is_file());
    assert!(setup.requests().iter().all(|request| !request.path.starts_with("/api/")));
}

#[test]
fn revisions_are_kept_apart() {
    let mut setup = Setup::new();
    let pinned = "ab".repeat(20);
    setup.hub.state().revisions = vec!["refs%2Fpr%2F1".into()];
    let main = setup.fetch().unwrap();
    let request = setup.commit("beef").put(WEIGHTS, "proposed").get("@refs/pr/1").unwrap();
    let exact = setup.commit(&pinned).get(&format!("@{pinned}")).unwrap();
    refused(setup.get("@v9"), &["no revision `v9`"]);
    let mirrored = "cd".repeat(20);
    setup.hub.state().revisions.push(mirrored.clone());
    for quant in ["", ":Q4_0"] {
        refused(setup.get(&format!("@{mirrored}{quant}")), &["another commit", &pinned]);
    }
    assert_eq!(fs::read_to_string(setup.cache.path().join("models--owner--name/refs/refs/pr/1")).unwrap(), "beef");
    assert_eq!(setup.listed(), [("".into(), 1028), (format!("@{pinned}"), 36), ("@refs/pr/1".into(), 36)]);

    setup.requests();
    assert_eq!(setup.get(&format!("@{pinned}")).unwrap(), exact);
    setup.settings.offline = true;
    assert_eq!([setup.fetch().unwrap(), setup.get("@refs/pr/1").unwrap()], [main, request]);
    assert!(setup.requests().is_empty());
}

#[test]
fn the_files_of_an_embedders_modules_come_with_it() {
    let setup = Setup::new();
    let modules =
        |path| format!(r#"[{{"type": "a.Transformer", "path": ""}}, {{"type": "a.Dense", "path": "{path}"}}]"#);
    let wanted = ["2_Dense/config.json", "2_Dense/model.safetensors", "sentence_bert_config.json"];
    for name in wanted.into_iter().chain(["2_Dense/pytorch_model.bin"]) {
        setup.put(name, "{}");
    }
    let folder = setup.put("modules.json", modules("2_Dense")).fetch().unwrap();
    assert!(
        wanted.iter().all(|name| folder.join(name).is_file()) && !folder.join("2_Dense/pytorch_model.bin").exists()
    );
    Setup::new().put("modules.json", modules("../..")).fails_with("a `path` inside the folder");
}

#[test]
fn an_outline_has_the_header_and_the_length_of_the_weights_and_none_of_them() {
    let header = [&2_u64.to_le_bytes()[..], b"{}"].concat();
    let setup = Setup::new();
    let path = setup.put(WEIGHTS, [&header[..], &[7; 5000]].concat()).get_for(Purpose::Outline, "").unwrap();
    assert_eq!(fs::read(path.join(WEIGHTS)).unwrap(), [&header[..], &[0; 5000]].concat());
}
