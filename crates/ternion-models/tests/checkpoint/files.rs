//! Files that are sharded, damaged, absent or of the wrong kind.

use std::fs;

use serde_json::{Value, json};
use ternion_models::Checkpoint;
use ternion_plan::DType;

use crate::fixture::{Folder, floats, refused, safetensors};

const INDEX: &str = "model.safetensors.index.json";

fn shard(name: &str, value: f64) -> Vec<u8> {
    safetensors(&[floats(name, DType::F32, &[1], &[value])])
}

fn sharded() -> Folder {
    let folder = Folder::empty();
    folder.remove("model.safetensors").write("1.safetensors", shard("a", 1.5)).write("2.safetensors", shard("b", 2.5));
    folder.json(INDEX, json!({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}));
    folder
}

#[test]
fn shards_are_read_together() {
    let checkpoint = sharded().open().unwrap();
    assert_eq!(
        [checkpoint.weights.vector("a", 1).unwrap(), checkpoint.weights.vector("b", 1).unwrap()],
        [[1.5], [2.5]]
    );
}

#[test]
fn one_complete_file_wins_over_a_stale_index() {
    let folder = sharded();
    folder.remove("2.safetensors").write("model.safetensors", shard("a", 7.0));
    assert_eq!(folder.open().unwrap().weights.vector("a", 1).unwrap(), [7.0]);
}

#[test]
fn files_saved_on_windows_are_read() {
    let folder = sharded();
    let save = |name, value: Value| folder.write(name, format!("\u{feff}{value:#}\n").replace('\n', "\r\n"));
    save("config.json", json!({"model_type": "llama", "_name_or_path": r"C:\Modèles\Infinity"}));
    save("generation_config.json", json!({"eos_token_id": 5}));
    save(INDEX, json!({"weight_map": {"a": "1.safetensors"}}));
    let checkpoint = folder.open().unwrap();
    assert_eq!((checkpoint.weights.vector("a", 1).unwrap(), checkpoint.generation.stop_tokens), (vec![1.5], vec![5]));
}

#[test]
#[cfg(unix)]
fn links_are_followed_as_in_the_hub_cache() {
    use std::os::unix::fs::symlink;
    let blobs = sharded();
    let cache = tempfile::TempDir::new().unwrap();
    let snapshot = cache.path().join("snapshots/révision 1");
    let alias = cache.path().join("mon modèle");
    fs::create_dir_all(&snapshot).unwrap();
    symlink(blobs.root(), cache.path().join("blobs")).unwrap();
    symlink(&snapshot, &alias).unwrap();
    for (hash, name) in ["config.json", "tokenizer.json", INDEX, "1.safetensors", "2.safetensors"].iter().enumerate() {
        fs::rename(blobs.path(name), blobs.path(&hash.to_string())).unwrap();
        symlink(format!("../../blobs/{hash}"), snapshot.join(name)).unwrap();
    }
    assert_eq!(Checkpoint::open(&alias).unwrap().weights.vector("b", 1).unwrap(), [2.5]);

    symlink("../../blobs/lost", snapshot.join("generation_config.json")).unwrap();
    refused(Checkpoint::open(&alias), &["mon modèle/generation_config.json", "missing"]);
}

#[test]
fn a_damaged_shard_is_named_at_open() {
    let folder = sharded();
    let whole = shard("b", 2.5);
    for len in 0..whole.len() {
        refused(folder.write("2.safetensors", &whole[..len]).open(), &["2.safetensors", "truncated"]);
    }
    refused(folder.write("2.safetensors", [&whole[..], b"x"].concat()).open(), &["2.safetensors", "header describes"]);
    refused(folder.write("2.safetensors", "<html>Not found").open(), &["2.safetensors", "not a safetensors file"]);
    let misshapen = safetensors(&[floats("b", DType::F32, &[usize::MAX, 3], &[1.0])]);
    refused(folder.write("2.safetensors", misshapen).open(), &["2.safetensors", "malformed"]);
    refused(folder.write("2.safetensors", shard("a", 9.0)).open(), &["2.safetensors", "`a` is also in another"]);
    refused(folder.remove("2.safetensors").open(), &["2.safetensors", "missing"]);
}

#[test]
fn an_index_cannot_leave_its_folder() {
    for name in ["../1.safetensors", "/1.safetensors", "a/../../b", "..\\1.safetensors", "C:1.safetensors", ""] {
        refused(sharded().json(INDEX, json!({"weight_map": {"a": name}})).open(), &[INDEX, "inside the model's"]);
    }
}

#[test]
fn a_file_cut_short_after_open_is_an_error() {
    let folder = sharded();
    let checkpoint = folder.open().unwrap();
    folder.write("1.safetensors", "");
    refused(checkpoint.weights.vector("a", 1), &["1.safetensors", "`a` cannot be read"]);
}

#[test]
fn any_file_may_be_an_lfs_pointer() {
    let names = "config.json generation_config.json tokenizer.json tokenizer_config.json special_tokens_map.json \
                 model.safetensors model.safetensors.index.json 2.safetensors";
    for name in names.split(' ') {
        let pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n";
        refused(sharded().write(name, pointer).open(), &[name, "git lfs pull"]);
    }
}

#[test]
fn missing_files_and_other_formats_are_explained() {
    for name in ["config.json", "tokenizer.json", "model.safetensors"] {
        refused(Folder::empty().remove(name).open(), &[name]);
    }
    for (name, remedy) in [("pytorch_model.bin", "convert"), ("q4.gguf", "GGUF"), ("part-1.safetensors", INDEX)] {
        let folder = Folder::empty();
        refused(folder.remove("model.safetensors").write(name, "x").open(), &[name, remedy]);
        refused(folder.remove("config.json").open(), &[name, remedy]);
    }
    refused(Folder::empty().remove("tokenizer.json").write("tokenizer.model", "x").open(), &["tokenizer.model"]);

    let folder = Folder::empty();
    fs::create_dir(folder.path("generation_config.json")).unwrap();
    refused(folder.open(), &["generation_config.json", "not a file"]);
    refused(Checkpoint::open(&folder.path("config.json")), &["the folder that holds"]);
    refused(Checkpoint::open(&folder.path("absent")), &["absent", "no such folder"]);
}

#[test]
fn an_adapter_is_refused_alone_beside_its_base_or_within_it() {
    let delta = || [crate::fixture::raw("model.layers.0.self_attn.q_proj.lora_A.weight", "F32", &[1], &[0; 4])];
    for (weights, key) in [("adapter_model.safetensors", "base_model_name_or_path"), ("adapters.safetensors", "model")]
    {
        let folder = Folder::empty();
        // A merge may leave the config behind.
        folder.json("adapter_config.json", json!({key: "owner/base"})).open().unwrap();
        folder.write(weights, crate::fixture::safetensors(&delta()));
        refused(folder.open(), &["LoRA adapter", "beside its weights", "--adapter", "out of the folder"]);
        for name in ["model.safetensors", "config.json"] {
            refused(folder.remove(name).open(), &["is a LoRA adapter for owner/base", "--adapter"]);
        }
        refused(folder.remove("adapter_config.json").open(), &["is a LoRA adapter;"]);
    }
    refused(Folder::new(json!({}), &delta()).open(), &["lora_A", "LoRA adapter", "merge_and_unload"]);
}

#[test]
fn the_digest_covers_every_byte_of_the_weights_in_order() {
    let digest = |marked: usize| {
        let mut bytes = vec![0; 13 << 20];
        bytes[marked] = 1;
        let folder = Folder::new(json!({}), &[crate::fixture::raw("a", "U8", &[bytes.len()], &bytes)]);
        folder.open().unwrap().digest().unwrap()
    };
    let digests = [0, 5 << 20, 9 << 20, (13 << 20) - 1].map(digest);
    assert_eq!(std::collections::HashSet::from(digests).len(), 4);
    assert_eq!(digest(5 << 20), digests[1]);
}
