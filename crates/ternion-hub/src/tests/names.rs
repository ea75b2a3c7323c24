//! Hub names, and the quantizations in the names of files.

use super::Name;
use crate::quants::{choices, pick};

#[test]
fn a_name_has_two_plain_parts_and_two_suffixes() {
    let full = Name { model: "a/b1.5-c", revision: Some("refs/pr/1"), quant: Some("UD-Q4_K_XL") };
    for text in ["a/b1.5-c@refs/pr/1:UD-Q4_K_XL", "a/b1.5-c:UD-Q4_K_XL@refs/pr/1", &full.to_string()] {
        assert_eq!(Name::parse(text), Some(full));
    }
    let models = ["", "name", "a/b/c", "./b", "../b", "/a", "a/", "a--b/c", "a/b?c", "a/b c", "~/b", "C:/a/b"];
    let suffixes = ["@", ":", "@..", "@../../x", "@/x", "@x/", "@x\\y", "@x y", "@x\n", "@x@y", ":x:y"];
    for text in models.map(String::from).into_iter().chain(suffixes.map(|suffix| format!("a/b{suffix}"))) {
        assert_eq!(Name::parse(&text), None, "{text}");
    }
}

fn tags(files: &[&str]) -> Vec<String> {
    choices(files.iter().map(|&file| file.into()).zip(1..)).into_iter().map(|choice| choice.tag).collect()
}

#[test]
fn a_file_is_known_by_its_last_quantization() {
    for (file, tag) in [
        ("Qwen3-8B-Q4_K_M.gguf", "Q4_K_M"),
        ("Qwen3-8B-UD-Q4_K_XL.gguf", "UD-Q4_K_XL"),
        ("cloud-Q4_K_XL.gguf", "Q4_K_XL"),
        ("qwen2.5-0.5b-instruct-fp16.gguf", "FP16"),
        ("llama-2-7b.Q5_0.GGUF", "Q5_0"),
        ("model_q8_0.gguf", "Q8_0"),
        ("model-BF16.gguf", "BF16"),
        ("model-f16.i1-IQ4_XS.gguf", "IQ4_XS"),
        ("model-Q4_K_S-imatrix.gguf", "Q4_K_S"),
        ("ggml-model-i2_s.gguf", "I2_S"),
        ("gpt-oss-MXFP4_MOE.gguf", "MXFP4_MOE"),
        ("UD-TQ1_0/model-00001-of-00001.gguf", "UD-TQ1_0"),
        ("QwQ3-small.gguf", "QwQ3-small"),
    ] {
        assert_eq!(tags(&[file]), [tag]);
    }
}

#[test]
fn helpers_and_paths_that_leave_the_folder_are_no_choices() {
    let helpers = ["mmproj-F16.gguf", "a/m.mmproj-Q8_0.gguf", "imatrix_unsloth.gguf", "m-f16.imatrix.gguf", "m.bin"];
    assert_eq!(tags(&helpers), [""; 0]);
    assert_eq!(tags(&["../m.gguf", "/m.gguf", "a/../../m.gguf", "C:m.gguf", "a\\m.gguf", "\u{1b}[m.gguf"]), [""; 0]);
}

#[test]
fn a_side_file_is_known_by_its_prefix_or_by_a_word_and_its_size() {
    let beside_model = |name: &str, bytes| {
        let files = [("m-Q8_0.gguf", 8000), ("m-Q2_K.gguf", 2000), (name, bytes)];
        Vec::from_iter(choices(files.map(|(name, bytes)| (name.into(), bytes))).into_iter().map(|choice| choice.tag))
    };
    for prefix in ["mtp-", "eagle3-", "dflash-", "dspark-", "Q8_0/mtp-", "._"] {
        assert_eq!(beside_model(&format!("{prefix}m-Q8_0.gguf"), 8000), ["Q2_K", "Q8_0"], "{prefix}");
    }
    for (name, bytes) in [("MTP/m-Q8_0.gguf", 500), ("m-DFlash-Q8_0.gguf", 1500), ("m-LoRA-F16.gguf", 100)] {
        assert_eq!(beside_model(name, bytes), ["Q2_K", "Q8_0"], "{name}");
    }
    assert_eq!(beside_model("m-MTP-Q8_0.gguf", 8100), ["Q2_K", "m-Q8_0", "m-MTP-Q8_0"]);
    assert_eq!(beside_model("smtp-Q4_0.gguf", 100), ["Q4_0", "Q2_K", "Q8_0"]);
    assert_eq!(tags(&["m-MTP-Q4_0.gguf", "m-MTP-Q8_0.gguf"]), ["Q4_0", "Q8_0"]);
}

#[test]
fn every_choice_has_a_tag_that_picks_it() {
    let files = ["a-Q4_0.gguf", "b-Q4_0.gguf", "a-Q8_0.gguf", "a-Q8_0-00001-of-00002.gguf", "a-F16.gguf"];
    assert_eq!(tags(&files), ["a-Q4_0", "b-Q4_0", "a-Q8_0.gguf", "a-Q8_0-00001-of-00002.gguf", "F16"]);
    let choices = choices(files.map(|file| (file.into(), 0)));
    assert!(choices.iter().all(|choice| pick(&choices, Some(&choice.tag)).unwrap().files == choice.files));
    assert!(pick(&choices, Some("Q4_0")).is_none());
}

#[test]
fn a_projector_or_an_importance_matrix_is_no_head_whatever_its_model_is_called() {
    let files = ["m-MTP.mmproj-f16.gguf", "m-MTP.imatrix.gguf", "mtp-m-Q8_0.gguf"].map(|name| (name.to_owned(), 1));
    let heads = crate::quants::heads(files, &[]);
    assert_eq!(Vec::from_iter(heads.into_iter().flat_map(|head| head.files)), ["mtp-m-Q8_0.gguf"]);
}
