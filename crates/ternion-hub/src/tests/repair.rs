//! Files that were damaged on their way into the cache, or in it.

use std::fs;

use serde_json::json;
use ternion_formats::file::CHAT_TEMPLATE;

use super::gguf::{file, release};
use super::{
    CHECKS, CONFIG, Fault, RUN, Setup, TOKENIZER, TOKENIZER_CONFIG, WEIGHTS, WEIGHTS_INDEX, inventory, refused,
};
use crate::Purpose;
use crate::integrity::MAX_HASHED_BYTES;

const SHARD: &str = "model-1.safetensors";

fn safetensors(len: usize) -> Vec<u8> {
    let header = json!({"a": {"dtype": "U8", "shape": [len], "data_offsets": [0, len]}}).to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &vec![7; len]].concat()
}

impl Setup {
    fn sharded() -> Self {
        let setup = Self::new();
        setup.without(WEIGHTS).put(WEIGHTS_INDEX, json!({"weight_map": {"a": SHARD}}).to_string());
        setup.put(SHARD, safetensors(500)).put(CHAT_TEMPLATE, "{{ messages }}");
        setup
    }

    /// For each model that is listed.
    fn is_damaged(&self) -> Vec<bool> {
        inventory::list(self.cache.path(), CHECKS).unwrap().iter().map(|model| model.is_damaged).collect()
    }
}

#[test]
#[cfg_attr(not(unix), ignore = "without links, the cache keeps no hashes")]
fn pull_repairs_what_list_calls_damaged() {
    type Harm = fn(&[u8]) -> Vec<u8>;
    let harms: [Harm; 5] = [
        |bytes| bytes[..bytes.len() - 1].into(),
        |_| Vec::new(),
        |bytes| vec![0; bytes.len()],
        |bytes| [bytes, b" "].concat(),
        |bytes| [&bytes[..bytes.len() - 1], b"!"].concat(),
    ];
    let setup = Setup::sharded();
    let folder = setup.fetch().unwrap();
    for name in [CONFIG, TOKENIZER, TOKENIZER_CONFIG, CHAT_TEMPLATE, WEIGHTS_INDEX, SHARD] {
        let path = folder.join(name);
        let whole = fs::read(&path).unwrap();
        for harm in harms.map(Some).into_iter().chain([None]) {
            match harm {
                Some(harm) => fs::write(&path, harm(&whole)).unwrap(),
                None => fs::remove_file(path.canonicalize().unwrap()).unwrap(),
            }
            assert_eq!(setup.is_damaged(), [true], "{name}");
            setup.requests();
            assert_eq!(setup.get_for(Purpose::Pull, "").unwrap(), folder);
            assert_eq!((fs::read(&path).unwrap(), setup.is_damaged()), (whole.clone(), vec![false]), "{name}");
            let mut fetched = setup.requests().into_iter().filter(|request| request.method == "GET");
            assert!(fetched.all(|request| request.path.ends_with(name)), "{name}");
        }
    }
}

#[test]
fn a_large_file_shows_a_cut_by_its_header_and_any_other_damage_to_pull() {
    let setup = Setup::new();
    let whole = safetensors(MAX_HASHED_BYTES as usize + 100);
    let path = setup.put(WEIGHTS, whole.clone()).fetch().unwrap().join(WEIGHTS);
    assert_eq!(setup.is_damaged(), [false]);
    fs::write(&path, &whole[..whole.len() - 1]).unwrap();
    assert_eq!(setup.is_damaged(), [true]);
    fs::write(&path, [&whole[..whole.len() - 1], &[0]].concat()).unwrap();
    setup.get_for(Purpose::Pull, "").unwrap();
    assert!(fs::read(&path).unwrap() == whole);
}

#[test]
fn pull_goes_by_a_mirror_s_plain_etag_too() {
    let setup = Setup::sharded();
    let path = setup.fault(Fault::NoStorage).fetch().unwrap().join(SHARD);
    setup.requests();
    setup.get_for(Purpose::Pull, "").unwrap();
    assert!(setup.requests().iter().all(|request| request.method == "HEAD"));
    let mut bytes = safetensors(500);
    bytes[400] ^= 1;
    fs::write(&path, bytes).unwrap();
    setup.get_for(Purpose::Pull, "").unwrap();
    assert_eq!(fs::read(&path).unwrap(), safetensors(500));
}

#[test]
fn a_run_fetches_a_cut_file_again_or_says_how_to() {
    for (mut setup, tag, name) in [(Setup::sharded(), "", SHARD), (release(&["m-Q8_0.gguf"]), ":Q8_0", "m-Q8_0.gguf")] {
        let model = setup.get(tag).unwrap();
        let path = if model.is_dir() { model.join(name) } else { model };
        let whole = fs::read(&path).unwrap();
        // The second time it is a plain file, as in a cache that has no links.
        for is_plain in [false, true] {
            if is_plain {
                fs::remove_file(&path).unwrap();
            }
            fs::write(&path, &whole[..300]).unwrap();
            assert_eq!(setup.is_damaged(), [true]);
            setup.settings.offline = true;
            for purpose in [RUN, Purpose::Pull] {
                refused(setup.get_for(purpose, tag), &[name, "truncated", &format!("`ternion pull owner/name{tag}`")]);
            }
            setup.settings.offline = false;
            setup.get(tag).unwrap();
            assert_eq!(fs::read(&path).unwrap(), whole);
        }
    }
}

#[test]
fn only_pull_undoes_an_edit_and_no_edit_is_lost() {
    let setup = Setup::sharded();
    let edited = r#"{"model_type": "llama", "rope_theta": 5e5}"#;
    let config = setup.fetch().unwrap().join(CONFIG);
    fs::write(&config, edited).unwrap();
    setup.fetch().unwrap();
    assert_eq!(fs::read_to_string(&config).unwrap(), edited);
    setup.get_for(Purpose::Pull, "").unwrap();
    assert_eq!(fs::read_to_string(&config).unwrap(), r#"{"model_type": "llama"}"#);

    // An editor may replace the link, and a slip of the hand may look like a cut. A real cut needs no copy.
    fs::remove_file(&config).unwrap();
    let unclosed = edited.trim_end_matches('}');
    for text in [unclosed, r#"{"model_"#] {
        fs::write(&config, text).unwrap();
        setup.fetch().unwrap();
    }
    let copy = |number| fs::read_to_string(config.with_added_extension(format!("edited-{number}"))).ok();
    assert_eq!([1, 2, 3].map(copy), [Some(edited.into()), Some(unclosed.into()), None]);
}

#[test]
fn a_new_revision_does_not_inherit_a_damaged_blob() {
    let setup = release(&["m-Q8_0.gguf"]);
    let mut bytes = file("m-Q8_0.gguf");
    bytes[1000] ^= 1;
    fs::write(setup.get("").unwrap(), bytes).unwrap();
    assert_eq!(fs::read(setup.commit("beef").get("").unwrap()).unwrap(), file("m-Q8_0.gguf"));
}

#[test]
fn a_small_file_must_arrive_with_its_sha_1() {
    let setup = Setup::new();
    refused(setup.fault(Fault::GarblesText).fetch(), &[CONFIG, "wrong SHA-1"]);
    assert_eq!(
        fs::read(setup.fault(Fault::None).fetch().unwrap().join(CONFIG)).unwrap(),
        br#"{"model_type": "llama"}"#
    );
}
