//! `pull`, `list` and `rm`, over a cache with no hub behind it.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::commands::command;
use crate::support::{copy_of, data};

#[test]
fn a_cached_model_is_pulled_listed_run_and_removed() {
    let cache = TempDir::new().unwrap();
    let run = |args: &[&str]| {
        let output = command(args)
            .envs(["HF_HUB_CACHE", "HOME", "OLLAMA_MODELS"].map(|name| (name, cache.path())))
            .output()
            .unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        if output.status.success() { Ok(stdout) } else { Err(stderr) }
    };
    let object = |args: &[&str]| serde_json::from_str::<Value>(&run(&[args, &["--json"]].concat()).unwrap()).unwrap();
    let root = cache.path().join("models--owner--name");
    let snapshot = root.join("snapshots").join("c0ffee0123");
    ["refs", "snapshots"].into_iter().try_for_each(|name| fs::create_dir_all(root.join(name))).unwrap();
    fs::write(root.join("refs/v1"), "c0ffee0123").and_then(|()| fs::rename(copy_of(data("qwen3")), &snapshot)).unwrap();
    fs::remove_file(snapshot.join("expected.json")).unwrap();
    let bytes: u64 = fs::read_dir(&snapshot).unwrap().map(|file| file.unwrap().metadata().unwrap().len()).sum();

    let name = "owner/name@v1";
    assert_eq!(object(&["pull", name]), json!({"name": name, "path": snapshot}));
    let model = json!({"name": name, "bytes": bytes, "complete": true, "commit": "c0ffee0123", "path": snapshot});
    assert_eq!(object(&["list"]), json!({"cache": cache.path(), "models": [model]}));
    assert!(run(&["list"]).is_ok_and(|line| line.starts_with(name) && line.ends_with(" kB  c0ffee0\n")));
    assert_eq!(object(&["generate", "-m", name, "--raw", "-p", "the", "-n", "1"])["prompt_tokens"], json!([19, 7, 4]));

    let weights = snapshot.join("model.safetensors");
    let whole = fs::read(&weights).unwrap();
    fs::write(&weights, &whole[..whole.len() / 2]).unwrap();
    assert_eq!(object(&["list"])["models"][0]["complete"], false);
    assert!(run(&["list"]).unwrap().ends_with("  damaged; `ternion pull owner/name@v1` repairs it\n"));
    assert!(run(&["pull", name]).unwrap_err().contains("model.safetensors: the cached file is truncated"));
    fs::write(&weights, whole).unwrap();

    assert!(run(&["pull", "owner/name"]).unwrap_err().contains("it has these:\n  owner/name@v1"));
    assert!(run(&["rm", "owner/name@../.."]).unwrap_err().contains("is not a hub name"));
    assert_eq!(object(&["rm", name]), json!({"name": name, "freed_bytes": bytes}));
    assert_eq!((run(&["list"]), root.exists()), (Ok(String::new()), false));
}
