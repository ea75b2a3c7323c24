//! What Ollama and LM Studio have downloaded, in stores laid out as theirs are.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::adapters::adapter;
use crate::commands::command;
use crate::support::{copy_into, data, eventually};

struct Home(TempDir);

impl Home {
    fn new() -> Self {
        let home = Self(TempDir::new().unwrap());
        let gguf = |name: &str| fs::read(data(name)).unwrap();
        let chat = gguf("gguf-granite/model.gguf");
        home.add_to_ollama("registry.ollama.ai/library/tiny/latest", &[("model", &chat)]);
        home.add_to_ollama(
            "registry.ollama.ai/me/terse/1b",
            &[("model", &chat), ("params", br#"{"repeat_penalty": 50}"#)],
        );
        let adapter = gguf("adapters/granite/adapter.gguf");
        let layers: [(_, &[u8]); 3] = [("model", &chat), ("adapter", &adapter), ("adapter", &adapter)];
        home.add_to_ollama("registry.ollama.ai/library/tuned/latest", &layers);
        home.add_to_ollama("registry.ollama.ai/library/remote/cloud", &[]);
        home.write(".ollama/models/manifests/registry.ollama.ai/library/torn/latest", b"{\"layers\": [");
        for quantization in ["F32", "Q8_0"] {
            home.write(&format!(".lmstudio/models/me/Bert-GGUF/bert-{quantization}.gguf"), &gguf("encoders/bert.gguf"));
        }
        copy_into(&data("mlx-qwen3"), &home.0.path().join(".lmstudio/models/me/Qwen-8bit"));
        home
    }

    fn write(&self, path: &str, bytes: &[u8]) {
        let path = self.0.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, bytes)).unwrap();
    }

    fn add_to_ollama(&self, manifest: &str, layers: &[(&str, &[u8])]) {
        let layer = |(kind, bytes): &(&str, &[u8])| {
            let digest = format!("{:064x}", bytes.len());
            self.write(&format!(".ollama/models/blobs/sha256-{digest}"), bytes);
            json!({"mediaType": format!("application/vnd.ollama.image.{kind}"), "digest": format!("sha256:{digest}")})
        };
        let json = json!({"schemaVersion": 2, "layers": Value::from_iter(layers.iter().map(layer))});
        self.write(&format!(".ollama/models/manifests/{manifest}"), json.to_string().as_bytes());
    }

    fn command(&self, args: &[&str]) -> Command {
        let (mut command, home) = (command(args), self.0.path());
        command
            .env("HOME", home)
            .current_dir(home)
            .env("OLLAMA_MODELS", ".ollama/models")
            .env("HF_HUB_CACHE", home.join("hub"));
        command
    }

    fn run(&self, args: &[&str]) -> Result<Value, String> {
        let output = self.command(&[args, &["--json"]].concat()).output().unwrap();
        serde_json::from_slice(&output.stdout).map_err(|_| String::from_utf8(output.stderr).unwrap())
    }

    fn stores(&self) -> Vec<(PathBuf, Vec<u8>)> {
        [".ollama", ".lmstudio"].iter().flat_map(|store| files(&self.0.path().join(store))).collect()
    }
}

fn files(path: &Path) -> Vec<(PathBuf, Vec<u8>)> {
    match path.read_dir() {
        Ok(entries) => entries.flat_map(|entry| files(&entry.unwrap().path())).collect(),
        Err(_) => vec![(path.into(), fs::read(path).unwrap())],
    }
}

fn names(listing: &Value) -> Vec<String> {
    let models = listing["models"].as_array().unwrap().iter();
    let mut names = Vec::from_iter(models.map(|model| model["name"].as_str().unwrap().to_owned()));
    names.sort();
    names
}

const NAMES: [&str; 6] = ["bert@f32", "bert@q8_0", "me/terse:1b", "qwen-8bit", "tiny:latest", "tuned:latest"];

#[test]
fn their_models_are_listed_and_run_by_their_names_and_never_changed() {
    let home = Home::new();
    let before = home.stores();
    assert_eq!(names(&home.run(&["list"]).unwrap()), NAMES);
    let generate =
        |model| home.run(&["generate", "-m", model, "--raw", "-p", "the fox", "-n", "40", "--temperature", "0"]);
    let (file, folder) = (data("gguf-granite/model.gguf"), data("mlx-qwen3"));
    let whole = generate(file.to_str().unwrap()).unwrap();
    assert_eq!([generate("tiny").unwrap(), generate("Tiny:latest").unwrap()], [whole.clone(), whole.clone()]);
    assert_eq!(generate("qwen-8bit").unwrap(), generate(folder.to_str().unwrap()).unwrap());
    let penalized = ["generate", "-m", "tiny", "--raw", "-p", "the fox", "-n", "40", "--repetition-penalty", "50"];
    assert_eq!(generate("me/terse:1b"), home.run(&penalized));
    assert_ne!(generate("me/terse:1b").unwrap(), whole);

    let place = adapter("granite/adapter.gguf");
    let adapted = ["generate", "-m", "tiny", "--raw", "-p", "the fox", "-n", "40", "--temp", "0", "--adapter", &place];
    assert_eq!(generate("tuned"), home.run(&[&adapted[..], &["--adapter", &place]].concat()));
    assert_ne!(generate("tuned").unwrap(), whole);
    assert!(home.run(&["rm", "tiny"]).unwrap_err().contains("belongs to Ollama"));
    assert!(generate("tunde").unwrap_err().contains("did you mean `tuned:latest`?"));
    assert!(home.stores() == before);
}

#[test]
fn a_server_with_no_model_named_offers_them_and_notices_a_new_or_updated_one() {
    let home = Home::new();
    let mut server = home.command(&["serve", "--port", "0"]).spawn().unwrap();
    let mut log = BufReader::new(server.stderr.take().unwrap()).lines();
    let url = log.find_map(|line| Some(line.unwrap().strip_prefix("listening on ")?.to_owned())).unwrap();
    let checks = std::panic::catch_unwind(|| {
        let agent: ureq::Agent = ureq::Agent::config_builder().proxy(None).http_status_as_error(false).build().into();
        let text = |mut response: ureq::http::Response<ureq::Body>| response.body_mut().read_to_string().unwrap();
        let tags = || names(&text(agent.get(format!("{url}/api/tags")).call().unwrap()).parse().unwrap());
        let post = |path, body: Value| text(agent.post(format!("{url}{path}")).send(body.to_string()).unwrap());
        assert_eq!(tags(), NAMES);
        assert!(
            post("/v1/embeddings", json!({"model": "text-embedding-bert@q8_0", "input": "fox"}))
                .contains("\"embedding\":[")
        );
        let text_of = |model| {
            let body = json!({"model": model, "prompt": "the fox", "max_tokens": 8, "temperature": 0});
            post("/v1/completions", body).parse::<Value>().unwrap()["choices"][0]["text"].as_str().unwrap().to_owned()
        };
        assert_ne!(text_of("tuned"), text_of("tiny"));
        home.add_to_ollama("hf.co/me/new/Q8_0", &[("model", &fs::read(data("encoders/nomic.gguf")).unwrap())]);
        eventually("a new model", || tags().contains(&"hf.co/me/new:Q8_0".into()));
        let first_number = || {
            let response = post("/api/embed", json!({"model": "hf.co/me/new:Q8_0", "input": "fox"}));
            response.parse::<Value>().unwrap()["embeddings"][0][0].as_f64().expect(&response)
        };
        let before = first_number();
        home.add_to_ollama("hf.co/me/new/Q8_0", &[("model", &fs::read(data("encoders/qwen3.gguf")).unwrap())]);
        eventually("the new weights", || !tags().is_empty() && first_number() != before);
    });
    server.kill().and_then(|()| server.wait()).unwrap();
    checks.unwrap();
}
