//! Choosing, checking and fetching GGUF files.

use std::fs;

use serde_json::{Value, json};
use ternion_formats::Bits;

use super::{CONFIG, Fault, RUN, Setup, TOKENIZER, WEIGHTS, refused};
use crate::{Purpose, find_draft_head, find_mmproj, quants};

pub const F32: u32 = 0;
const Q8_K: u32 = 15;
/// A header of one tensor, and then its 256 floats.
pub const FILE_BYTES: u64 = 1280;
const SPLIT: [&str; 2] = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"];

/// `name` makes the contents differ.
fn file_of(architecture: &str, dtype: u32, name: &str) -> Vec<u8> {
    file_with(&json!({"general.architecture": architecture, "general.name": format!("{name:100}")}), "weight", dtype)
}

/// A file of one tensor. The values of `keys` are strings or small numbers.
pub fn file_with(keys: &Value, tensor: &str, dtype: u32) -> Vec<u8> {
    let long = |number: usize| (number as u64).to_le_bytes().to_vec();
    let short = |number: u32| number.to_le_bytes().to_vec();
    let string = |text: &str| [long(text.len()), text.into()].concat();
    let keys = keys.as_object().unwrap();
    let mut bytes = [b"GGUF".to_vec(), short(3), long(1), long(keys.len())].concat();
    for (key, value) in keys {
        let (kind, value) =
            value.as_str().map_or_else(|| (4, short(value.as_u64().unwrap() as u32)), |it| (8, string(it)));
        bytes.extend([string(key), short(kind), value].concat());
    }
    bytes.extend([string(tensor), short(1), long(256), short(dtype), long(0)].concat());
    bytes.resize(FILE_BYTES as usize, 7);
    bytes
}

pub fn file(name: &str) -> Vec<u8> {
    file_of("llama", F32, name)
}

/// Its config.json is one that would be refused, since it has no say.
pub fn release(names: &[&str]) -> Setup {
    let setup = Setup::new();
    setup.without(WEIGHTS).without(TOKENIZER).put(CONFIG, r#"{"model_type": "bloom"}"#);
    for name in names.iter().chain(&["mmproj-other-F16.gguf", "imatrix.gguf"]) {
        setup.put(name, file(name));
    }
    setup
}

#[test]
fn a_tag_fetches_its_files_and_no_others() {
    let setup = release(&["m-Q4_K_XL.gguf", "m-UD-Q4_K_XL.gguf", "m-F16.gguf", "m-BF16.gguf", SPLIT[0], SPLIT[1]]);
    let snapshot = setup.cache.path().join("models--owner--name/snapshots/c0ffee");
    for (tag, files) in [
        (":ud-q4_k_xl", &["m-UD-Q4_K_XL.gguf"][..]),
        (":Q4_K_XL", &["m-Q4_K_XL.gguf"]),
        (":BF16", &["m-BF16.gguf"]),
        (":f16", &["m-F16.gguf"]),
        ("@main:Q8_0", &SPLIT),
    ] {
        assert_eq!(setup.get(tag).unwrap(), snapshot.join(files[0]));
        assert!(files.iter().all(|name| fs::read(snapshot.join(name)).unwrap() == file(name)));
        let is_needed = |path: &str| path.starts_with("/api/") || files.iter().any(|name| path.ends_with(name));
        assert!(setup.requests().iter().all(|request| is_needed(&request.path)), "{tag}");
    }
    setup.get(":Q8_0").unwrap();
    assert_eq!(setup.requests().len(), 1);
}

#[test]
fn the_choices_are_listed_unless_there_is_only_one() {
    let setup = release(&["m-UD-Q4_K_XL.gguf", SPLIT[0], SPLIT[1]]);
    let menu = "name one of these:\n  owner/name:UD-Q4_K_XL    1.3 kB\n  owner/name:Q8_0          2.6 kB";
    refused(setup.get(""), &["has several GGUF models", menu]);
    refused(setup.get(":Q4_K_XL"), &["has no Q4_K_XL", menu]);
    assert_eq!(fs::read_dir(setup.cache.path()).unwrap().count(), 0);

    let first = setup.get(":Q8_0").unwrap();
    refused(setup.get(""), &[menu]);
    assert_eq!(setup.without("m-UD-Q4_K_XL.gguf").without(CONFIG).get("").unwrap(), first);
}

#[test]
fn a_side_file_is_no_model_on_the_hub_or_in_the_cache() {
    let mut setup = release(&["m-Q8_0.gguf", "mtp-m-Q8_0.gguf", "eagle3-m-Q4_0.gguf"]);
    let model = setup.get(":Q8_0").unwrap();
    assert!(model.ends_with("m-Q8_0.gguf") && setup.get("").unwrap() == model);
    refused(setup.get(":Q4_0"), &["has no Q4_0"]);
    refused(setup.put("m-DFlash-F16.gguf", file_of("dflash", F32, "")).get(":F16"), &["drafts tokens"]);

    // Other programs fetch them into the same cache.
    fs::write(model.with_file_name("mtp-m-Q8_0.gguf"), file("head")).unwrap();
    fs::write(model.with_file_name("m-DFlash-Q8_0.gguf"), file_of("dflash", F32, "")).unwrap();
    setup.settings.offline = true;
    assert_eq!([setup.get(":Q8_0").unwrap(), setup.get("").unwrap()], [model.clone(), model]);
    assert_eq!(setup.listed(), [(":Q8_0".into(), 2 * FILE_BYTES)]);
}

#[test]
fn a_draft_head_comes_with_the_model_that_it_is_named_for() {
    let heads = ["MTP/mtp-m-BF16.gguf", "MTP/mtp-m-Q8_0.gguf", "mtp-other-Q4_0.gguf", "A/mtp-m-Q8_0.gguf"];
    let setup = release(&[&SPLIT[..], &["m-Q4_0.gguf"], &heads].concat());
    let without = Purpose::Run { memory: u64::MAX, quantize: None, draft_head: false, mmproj: false };
    assert_eq!(find_draft_head(&setup.get_for(without, ":Q8_0").unwrap()), None);

    // A model with layers of its own for this needs none.
    let keys = json!({"general.architecture": "llama", "llama.nextn_predict_layers": 1});
    setup.put("m-Q4_0.gguf", file_with(&keys, "blk.0.weight", F32));
    assert_eq!(find_draft_head(&setup.get(":Q4_0").unwrap()), None);

    setup.put(heads[1], file_of("deepseek2", F32, ""));
    assert_eq!(find_draft_head(&setup.get(":Q8_0").unwrap()), None);

    let head = find_draft_head(&setup.put(heads[1], file(heads[1])).get(":Q8_0").unwrap()).unwrap();
    assert_eq!(setup.listed(), [(":Q4_0".into(), 2 * FILE_BYTES), (":Q8_0".into(), 3 * FILE_BYTES)]);
    assert_eq!(fs::read(&head).unwrap(), file(heads[1]));
    assert_eq!(fs::read_dir(head.parent().unwrap()).unwrap().count(), 1);
}

#[test]
fn a_vision_tower_comes_with_its_model_and_a_model_that_was_cached_without_it_still_runs_offline() {
    let towers = ["mmproj-F32.gguf", "mmproj-BF16.gguf", "mmproj-F16.gguf"];
    let mut setup = release(&[&SPLIT[..], &["m-Q4_0.gguf"], &towers].concat());
    let model = setup
        .get_for(Purpose::Run { memory: u64::MAX, quantize: None, draft_head: true, mmproj: false }, ":Q8_0")
        .unwrap();
    setup.settings.offline = true;
    assert_eq!((setup.get(":Q8_0").unwrap(), find_mmproj(&model)), (model.clone(), None));

    setup.settings.offline = false;
    setup.put(
        towers[1],
        file_with(&json!({"general.architecture": "clip", "clip.projector_type": "unknown"}), "weight", F32),
    );
    assert_eq!(find_mmproj(&setup.get(":Q8_0").unwrap()), None);
    setup.put(towers[1], file(towers[1]));
    for tag in [":Q8_0", ":Q4_0"] {
        assert_eq!(fs::read(find_mmproj(&setup.get(tag).unwrap()).unwrap()).unwrap(), file(towers[1]));
    }
    assert_eq!(setup.listed(), [(":Q4_0".into(), 2 * FILE_BYTES), (":Q8_0".into(), 3 * FILE_BYTES)]);
}

#[test]
fn a_vision_tower_is_never_taken_from_another_model() {
    let chosen = |names: &str| {
        quants::mmproj(names.split(' ').map(|name| (format!("{name}.gguf"), 1)), "Qwen3VL-8B-Q4_K_M.gguf")
    };
    for (names, expected) in [
        ("Qwen3VL-8B-Q4_K_M Qwen3VL-8B-Q8_0 mmproj-model-f16", Some("mmproj-model-f16.gguf")),
        ("Qwen3VL-8B-Q4_K_M gemma-Q4_0 mmproj-F16", None),
        ("Qwen3VL-8B-Q4_K_M mmproj-gemma-F16", None),
        (
            "Qwen3VL-8B-Q4_K_M gemma-Q4_0 mmproj-gemma-BF16 mmproj-Qwen3-VL-8B-Q8_0",
            Some("mmproj-Qwen3-VL-8B-Q8_0.gguf"),
        ),
        (
            "Qwen3VL-8B-Q4_K_M mmproj-BF16 Qwen3VL-8B.mmproj-f16 ._Qwen3VL-8B.mmproj-bf16",
            Some("Qwen3VL-8B.mmproj-f16.gguf"),
        ),
    ] {
        assert_eq!(chosen(names).as_deref(), expected, "{names}");
    }
}

#[test]
fn a_draft_head_is_fetched_listed_and_removed_by_its_own_name() {
    let mut setup = release(&["m-Q8_0.gguf", "eagle3-m-Q8_0.gguf"]);
    let head = setup.get(":eagle3-m-q8_0").unwrap();
    assert_eq!(fs::read(&head).unwrap(), file("eagle3-m-Q8_0.gguf"));
    assert_eq!(setup.listed(), [(":eagle3-m-Q8_0".into(), FILE_BYTES)]);

    setup.settings.offline = true;
    assert_eq!(setup.get(":eagle3-m-Q8_0").unwrap(), head);
    // It is no answer for the model in the same quantization.
    for tag in ["", ":Q8_0"] {
        refused(setup.get(tag), &["HF_HUB_OFFLINE"]);
    }
    assert_eq!(setup.remove(":eagle3-m-Q8_0").unwrap(), FILE_BYTES);

    let heads = release(&["MTP/mtp-m-Q8_0.gguf"]);
    refused(heads.get(""), &["only draft heads", "owner/name:MTP/mtp-m-Q8_0"]);
    assert!(heads.get(":MTP/mtp-m-Q8_0").unwrap().is_file());
}

#[test]
fn what_cannot_be_chosen_is_explained() {
    refused(Setup::new().get(":Q4_0"), &["no GGUF models; leave out `:Q4_0`"]);
    refused(release(&[SPLIT[0]]).get(":Q8_0"), &["lacks some parts of Q8_0"]);
    refused(release(&["../../escaped.gguf"]).get(""), &["no GGUF file of owner/name is a model"]);
    refused(release(&["a-Q4_0.gguf", "b-Q4_0.gguf"]).get(":q4_0"), &["several in q4_0", "owner/name:b-Q4_0"]);
    refused(release(&["m.gguf"]).fault(Fault::Gated).get(":m"), &["gated"]);
    refused(release(&["m.gguf"]).get("@v9:m"), &["no revision `v9`"]);
    refused(release(&["m.gguf"]).commit("../..").get(":m"), &["no usable list"]);
}

#[test]
fn a_header_rules_a_model_out_before_any_of_it_is_kept() {
    let setup = release(&["m-F32.gguf", "m-Q4_0.gguf", SPLIT[0]]);
    setup.put(SPLIT[1], file_of("llama", Q8_K, "")).put("m-Q4_0.gguf", "<html>");
    setup.put("m-F16.gguf", file_of("gemma", F32, ""));
    let run =
        |memory, quantize| setup.get_for(Purpose::Run { memory, quantize, draft_head: true, mmproj: true }, ":F32");
    refused(setup.get(":Q8_0"), &[SPLIT[1], "Q8_K"]);
    for purpose in [RUN, Purpose::Pull] {
        refused(setup.get_for(purpose, ":F16"), &["m-F16.gguf", "`general.architecture` is `gemma`"]);
    }
    refused(setup.get(":Q4_0"), &["not a GGUF file"]);
    refused(setup.get_for(Purpose::Convert, ":F32"), &["a GGUF file runs as it is"]);
    refused(run(900, None), &["owner/name:F32", "--max-memory"]);
    assert_eq!(fs::read_dir(setup.cache.path()).unwrap().count(), 0);
    assert!(run(300, Some(Bits::Eight)).unwrap().is_file());
}

#[test]
fn an_interrupted_split_is_listed_as_such_and_resumes() {
    let mut setup = release(&SPLIT);
    refused(setup.fault(Fault::BreaksAt(700)).get(""), &["after 700 of 1280 bytes"]);
    assert_eq!(setup.listed(), [("...".into(), 700)]);
    setup.settings.offline = true;
    refused(setup.get(":Q8_0"), &["HF_HUB_OFFLINE"]);

    setup.settings.offline = false;
    setup.fault(Fault::None).requests();
    assert_eq!(fs::read(setup.get("").unwrap()).unwrap(), file(SPLIT[0]));
    // Both headers, and then what is missing.
    assert_eq!(setup.transfers(), [0, 0, 700, 0]);
    assert_eq!(setup.listed(), [(":Q8_0".into(), 2 * FILE_BYTES)]);
}

#[test]
fn every_cached_quantization_works_without_the_hub() {
    let mut setup = release(&["m-Q4_0.gguf", "m-Q5_0.gguf", SPLIT[0], SPLIT[1]]);
    let older = setup.get(":Q4_0").unwrap();
    let newer = setup.commit("beef").get(":Q8_0").unwrap();
    assert_eq!(setup.fault(Fault::Down).get(":Q8_0").unwrap(), newer);

    setup.settings.offline = true;
    assert_eq!([":q4_0", ":q8_0", ""].map(|tag| setup.get(tag).unwrap()), [older, newer.clone(), newer.clone()]);
    refused(setup.get(":Q5_0"), &["HF_HUB_OFFLINE", "it has these:", "owner/name:Q8_0", "owner/name@c0ffee:Q4_0"]);
    fs::remove_file(newer.with_file_name("m-Q8_0-00002-of-00002.gguf")).unwrap();
    refused(setup.get(":Q8_0"), &["no complete copy"]);
}

#[test]
fn an_outline_keeps_the_factors_of_rope() {
    let setup = release(&[]);
    let whole = file_with(&json!({"general.architecture": "llama"}), "rope_freqs.weight", F32);
    let path = setup.put("m-F32.gguf", whole.clone()).get_for(crate::Purpose::Outline, ":F32").unwrap();
    assert_eq!(fs::read(path).unwrap()[..1024], whole[..1024]);
}
