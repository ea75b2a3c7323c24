//! Loading, encoding and decoding.

use serde_json::{Value, json};
use ternion_text::{ChatTemplate, Tokenizer};

use crate::fixture::{BOS, EOT, byte_level, byte_level_description, bytes, open, sentencepiece_description};

#[test]
fn encoding_adds_special_tokens_and_decoding_drops_them() {
    let tokenizer = byte_level();
    assert_eq!(tokenizer.encode("hi hi!<|eot|>").unwrap(), [BOS, 259, 260, 33, EOT]);
    assert_eq!(tokenizer.decode(&[BOS, 259, 9999, 260, 33, EOT]).unwrap(), "hi hi!");
    assert_eq!((tokenizer.token_id("<|eot|>"), tokenizer.token_id("absent")), (Some(EOT), None));
}

#[test]
fn stored_truncation_and_padding_and_a_byte_order_mark_change_nothing() {
    let mut json = byte_level_description();
    json["truncation"] = json!({"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0});
    json["padding"] = json!({"strategy": {"Fixed": 9}, "direction": "Right", "pad_to_multiple_of": null,
                             "pad_id": 0, "pad_type_id": 0, "pad_token": "<s>"});
    let tokenizer = open(format!("\u{feff}{json:#}").replace('\n', "\r\n")).unwrap();
    assert_eq!(tokenizer.encode("abc").unwrap(), [BOS, 97, 98, 99]);
}

#[test]
fn a_bad_file_is_explained() {
    let whole = byte_level_description().to_string();
    for (contents, remedy) in [
        (&b"version https://git-lfs.github.com/spec/v1\n"[..], "git lfs pull"),
        (b"\xff\xfe{\0}\0", "save it as UTF-8"),
        (b"{}", "not a valid tokenizer"),
    ] {
        assert!(open(contents).unwrap_err().to_string().contains(remedy), "{remedy}");
    }
    for len in (0..whole.len()).step_by(7) {
        assert!(open(&whole.as_bytes()[..len]).is_err());
    }
    assert!(Tokenizer::open("absent.json".as_ref()).unwrap_err().to_string().contains("absent.json"));
}

/// The tokenizer with `markers` as added tokens that are not special, as Qwen has them, and their ids.
fn with_markers<const N: usize>(mut json: Value, markers: [&str; N]) -> (Tokenizer, [u32; N]) {
    for (index, marker) in markers.into_iter().enumerate() {
        let id = json["model"]["vocab"].as_object().unwrap().len() + index;
        let added = json!({"id": id, "content": marker, "special": false,
                           "single_word": false, "lstrip": false, "rstrip": false, "normalized": false});
        json["added_tokens"].as_array_mut().unwrap().push(added);
    }
    let tokenizer = open(json.to_string()).unwrap();
    let ids = markers.map(|marker| tokenizer.token_id(marker).unwrap());
    (tokenizer, ids)
}

#[test]
fn a_middle_is_asked_for_in_the_models_own_order_and_code_stays_text() {
    assert!(byte_level().infill().is_none());
    let markers = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"];
    let (qwen, [prefix, suffix, middle, separator]) = with_markers(byte_level_description(), markers);
    let expected = [&[BOS, prefix], &bytes("a<|fim_middle|>")[..], &[suffix], &bytes("<|eot|>b"), &[middle]].concat();
    assert_eq!(qwen.infill().unwrap().encode("a<|fim_middle|>", "<|eot|>b").unwrap(), expected);
    assert!(qwen.infill().unwrap().stop_tokens().contains(&separator));

    // Only the prefix begins with SentencePiece's space.
    let (codestral, [suffix, prefix]) = with_markers(sentencepiece_description(), ["[SUFFIX]", "[PREFIX]"]);
    let [word, spaced_word] = ["hi", "▁hi"].map(|token| codestral.token_id(token).unwrap());
    assert_eq!(codestral.infill().unwrap().encode("hi", "hi").unwrap(), [BOS, suffix, word, prefix, spaced_word]);
}

#[test]
fn threads_can_share_tokenizers_and_templates() {
    fn shareable<T: Send + Sync>() {}
    shareable::<(Tokenizer, ChatTemplate)>();
}
