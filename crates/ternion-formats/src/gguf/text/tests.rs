//! Vocabularies small enough to reason about, through the tokenizer that they describe.

use serde_json::{Value, json};
use ternion_text::Tokenizer;

use super::pre_tokenizer::PreTokenizer;
use crate::json::Object;
use crate::{GenerationDefaults, Result, TextFiles, TokenizerSource};

const NORMAL: u8 = 1;
const CONTROL: u8 = 3;
const USER_DEFINED: u8 = 4;
const UNUSED: u8 = 5;
const BYTE: u8 = 6;

/// Metadata whose keys, unless they have a dot, are under `tokenizer.ggml`.
#[derive(Clone)]
struct File(Value);

impl File {
    /// Printable ASCII and `Ġ`, which is a space, after `<s>` and `<|end_of_text|>`.
    fn byte_level(pre: &str, merges: &[&str]) -> Self {
        let keys = json!({"model": "gpt2", "pre": pre, "merges": merges, "bos_token_id": 0, "eos_token_id": 1});
        let file = Self::new(keys).add(CONTROL, ["<s>", "<|end_of_text|>"]);
        file.add(NORMAL, ('!'..='~').chain(['Ġ'])).add(NORMAL, merges.iter().map(|merge| merge.replace(' ', "")))
    }

    /// Earlier tokens score better, unless they are given scores.
    fn sentencepiece(pieces: &[&str]) -> Self {
        let file = Self::new(json!({"model": "llama"})).add(CONTROL, ["<unk>", "<s>", "</s>"]);
        file.add(BYTE, (0..=255).map(|byte| format!("<0x{byte:02X}>"))).add(NORMAL, pieces)
    }

    fn new(keys: Value) -> Self {
        Self(json!({"tokens": [], "token_type": [], "scores": []})).with(keys)
    }

    fn with(mut self, keys: Value) -> Self {
        self.0.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
        self
    }

    fn add(mut self, kind: u8, tokens: impl IntoIterator<Item: ToString>) -> Self {
        for token in tokens {
            let score = -f64::from(self.len());
            for (key, value) in
                [("tokens", json!(token.to_string())), ("token_type", json!(kind)), ("scores", json!(score))]
            {
                self.0[key].as_array_mut().unwrap().push(value);
            }
        }
        self
    }

    fn len(&self) -> u32 {
        self.0["tokens"].as_array().unwrap().len() as u32
    }

    fn read(&self) -> Result<(TextFiles, GenerationDefaults)> {
        let full = |key: &String| if key.contains('.') { key.clone() } else { format!("tokenizer.ggml.{key}") };
        let entries = self.0.as_object().unwrap().iter().map(|(key, value)| (full(key), value.clone()));
        super::read(&Object::new("model.gguf".as_ref(), entries.collect()), None)
    }

    fn tokenizer(&self) -> Tokenizer {
        let TokenizerSource::Json(json) = self.read().unwrap().0.tokenizer else { panic!("GGUF has no such file") };
        Tokenizer::from_json(&json).unwrap()
    }

    /// The tokens of `text`, with `|` between.
    fn split(&self, text: &str) -> String {
        let spell = |id: u32| self.0["tokens"][id as usize].as_str().unwrap();
        self.tokenizer().encode(text).unwrap().into_iter().map(spell).collect::<Vec<_>>().join("|")
    }
}

#[test]
fn each_family_splits_words_in_its_own_way() {
    let merges = ["1 2", "12 3", "123 4", "a B", "' S", "( a", "Ġ 12", "Ġ ("];
    for (pre, expected) in [
        ("gpt-2", "aB|'|S|Ġ(|a|Ġ|1234"),
        ("llama-bpe", "<s>|aB|'S|Ġ(|a|Ġ|123|4"),
        ("dbrx", "aB|'S|Ġ(|a|Ġ|123|4"),
        ("qwen2", "aB|'S|Ġ(|a|Ġ|1|2|3|4"),
        ("smollm", "aB|'|S|Ġ(|a|Ġ|1|2|3|4"),
        ("tekken", "<s>|a|B|'S|Ġ(|a|Ġ|1|2|3|4"),
        ("falcon_e", "aB|'|S|Ġ|(|a|Ġ|1|2|3|4"),
        ("deepseek-llm", "aB|'|S|Ġ(|a|Ġ|1234"),
        ("deepseek-v3", "aB|'S|Ġ(|a|Ġ|123|4"),
        ("minimax-m2", "a|B|'S|Ġ(|a|Ġ|123|4"),
        ("default", "aB|'|S|Ġ|(|a|Ġ|123|4"),
    ] {
        assert_eq!(File::byte_level(pre, &merges).split("aB'S (a 1234"), expected, "{pre}");
    }
    for pre in ["qwen35", "seed-coder", "minicpm5", "gpt-4o", "viking", "falcon", "deepseek-coder"] {
        assert_eq!(File::byte_level(pre, &["h i"]).split("hi"), "hi", "{pre}");
    }
}

#[test]
fn qwen35_keeps_marks_with_their_letters() {
    let first_word = |name| {
        let pattern = fancy_regex::Regex::new(&PreTokenizer::named(name).unwrap().patterns[0]).unwrap();
        pattern.find("ne\u{301}e").unwrap().unwrap().as_str()
    };
    assert_eq!(["qwen2", "qwen35"].map(first_word), ["ne", "ne\u{301}e"]);
}

#[test]
fn han_marks_and_capitals_beyond_ascii_split_as_in_the_models_own_tokenizers() {
    for (name, expected) in [
        ("minimax-m2", "a中の|Éé|Ée\u{301}'s|.com|;\n/"),
        ("inkling2", "a中の|Éé|Ée\u{301}'s|.com|;\n/"),
        ("kimi-k2", "a|中|のÉé|Ée\u{301}'s|.com|;\n|/"),
        ("deepseek-v3", "a|中の|ÉéÉe\u{301}|'s|.com|;\n|/"),
    ] {
        let mut words = vec!["a中のÉéÉe\u{301}'s.com;\n/"];
        for pattern in PreTokenizer::named(name).unwrap().patterns {
            let pattern = fancy_regex::Regex::new(&pattern).unwrap();
            let cut = |word: &'static str| {
                let ends = pattern.find_iter(word).map(|found| found.unwrap()).flat_map(|it| [it.start(), it.end()]);
                let ends = Vec::from_iter([0].into_iter().chain(ends).chain([word.len()]));
                Vec::from_iter(ends.windows(2).map(|ends| &word[ends[0]..ends[1]]).filter(|word| !word.is_empty()))
            };
            words = words.into_iter().flat_map(cut).collect();
        }
        assert_eq!(words.join("|"), expected, "{name}");
    }
}

#[test]
fn merges_go_by_their_first_rank_and_some_families_take_whole_words() {
    let file = File::byte_level("gpt-2", &["b c", "a b"]).add(NORMAL, ["abc"]);
    assert_eq!(file.clone().with(json!({"merges": ["b c", "a b", "b c"]})).split("abc"), "a|bc");
    for pre in ["llama-bpe", "glm4", "kimi-k2", "inkling2"] {
        assert_eq!(file.clone().with(json!({"pre": pre, "add_bos_token": false})).split("abc"), "abc");
    }
}

#[test]
fn sentencepiece_merges_by_score_and_falls_back_to_bytes() {
    let file = File::sentencepiece(&["bc", "ab", "▁a", "a", "b", "c", "▁"]);
    assert_eq!(file.split("abc é</s>a"), "<s>|▁a|bc|▁|<0xC3>|<0xA9>|</s>|▁a");
    let bare = file.clone().with(json!({"add_space_prefix": false, "add_bos_token": false, "add_eos_token": true}));
    assert_eq!(bare.split("ab a"), "ab|▁a|</s>");
    for tokenizer in [file.tokenizer(), bare.tokenizer()] {
        assert_eq!(tokenizer.decode(&tokenizer.encode(" abc é").unwrap()).unwrap(), " abc é");
    }
}

#[test]
fn gemma4_merges_in_the_listed_order_and_puts_no_space_first() {
    // By their scores, `bc` would merge first.
    let file =
        File::sentencepiece(&["bc", "ab", "▁a", "a", "b", "c", "▁"]).with(json!({"merges": ["a b", "b c", "▁ a"]}));
    for keys in [json!({"model": "gemma4"}), json!({"pre": "gemma4"})] {
        assert_eq!(file.clone().with(keys).split("abc aé"), "<s>|ab|c|▁a|<0xC3>|<0xA9>");
    }
}

#[test]
fn the_normalizers_of_the_model_s_own_tokenizer_apply() {
    let file = File::sentencepiece(&["▁", "e", "é", "E", "É", "\u{301}"]);
    for (flag, expected) in [("nfc", "É|é"), ("lowercase", "e|\u{301}|é"), ("strip_accents", "E|e")] {
        let with = |is_on| file.clone().with(json!({format!("tokenizer.ggml.normalizer.{flag}"): is_on}));
        assert_eq!(with(true).split("E\u{301}é"), format!("<s>|▁|{expected}"), "{flag}");
        assert_eq!(with(false).split("E\u{301}é"), "<s>|▁|E|\u{301}|é", "{flag}");
    }
    // The last two spell the bytes of the accent.
    let file = File::byte_level("qwen2", &[]).add(NORMAL, ["Ã", "©", "Ì", "ģ"]);
    assert_eq!(file.split("e\u{301}"), "e|Ì|ģ");
    assert_eq!(file.with(json!({"tokenizer.ggml.normalizer.nfc": true})).split("e\u{301}"), "Ã|©");
}

#[test]
fn a_space_is_prepended_where_the_model_s_own_tokenizer_does_it() {
    let file = File::sentencepiece(&["▁a", "a", "▁"]);
    for (scheme, expected) in
        [("always", "<s>|▁a|</s>|▁a|</s>|▁a"), ("first", "<s>|▁a|</s>|a|</s>|▁a"), ("never", "<s>|a|</s>|a|</s>|▁a")]
    {
        let file = file.clone().with(json!({"tokenizer.ggml.metaspace.prepend_scheme": scheme}));
        assert_eq!(file.split("a</s>a</s> a"), expected, "{scheme}");
        let tokenizer = file.tokenizer();
        assert_eq!(tokenizer.decode(&tokenizer.encode("a a").unwrap()).unwrap(), "a a", "{scheme}");
    }
    let bytes = File::byte_level("gpt-2", &[]).with(json!({"tokenizer.ggml.metaspace.prepend_scheme": "first"}));
    assert!(bytes.read().unwrap_err().to_string().contains("prepend_scheme"));
}

#[test]
fn of_equal_scores_the_leftmost_merges_first() {
    let file = File::sentencepiece(&["▁", "▁▁", "▁▁▁▁", "▁▁▁", "▁▁▁▁▁"]);
    let scores = vec![-1e9; file.len() as usize];
    assert_eq!(file.with(json!({"scores": scores})).split("      "), "<s>|▁▁▁▁▁|▁▁");
}

#[test]
fn a_token_s_type_decides_how_it_is_read_and_written() {
    let plain = File::byte_level("gpt-2", &[]);
    let file = plain.clone().add(USER_DEFINED, ["<think>", "  ", "ü"]).add(CONTROL, ["<c>"]).add(UNUSED, ["[P]", ""]);
    assert_eq!(file.split("<think>a  ü<c>[P]"), "<think>|a|  |ü|<c>|[|P|]");
    assert_eq!(file.tokenizer().decode(&Vec::from_iter(plain.len()..file.len())).unwrap(), "<think>  ü");
    assert_eq!(plain.with(json!({"token_type": null})).split("<s>a"), "<s>|a");
}

#[test]
fn of_tokens_spelled_alike_the_last_is_read_and_all_are_written() {
    let file = File::byte_level("gpt-2", &["Ġ a"]).add(NORMAL, ["Ġa"]);
    let tokenizer = file.tokenizer();
    let last = file.len() - 1;
    assert_eq!(tokenizer.encode(" a").unwrap(), [last]);
    assert_eq!(tokenizer.decode(&[last - 1, last]).unwrap(), " a a");
}

#[test]
fn turns_end_at_declared_tokens_and_at_well_known_ones() {
    let file = File::byte_level("qwen2", &[]);
    let first = file.len();
    let file = file.add(NORMAL, ["<|im_end|>", "</s>"]).add(CONTROL, ["<done>"]);
    let (text, generation) = file.with(json!({"eot_token_id": first + 2, "padding_token_id": -1})).read().unwrap();
    assert_eq!(generation.stop_tokens, [1, first, first + 2]);
    assert_eq!(json!(text.special_tokens), json!({"bos_token": "<s>", "eos_token": "<|end_of_text|>"}));
    assert_eq!(File::sentencepiece(&[]).read().unwrap().1.stop_tokens, [2]);
    assert_eq!(File::sentencepiece(&[]).with(json!({"eos_token_ids": [2, 7]})).read().unwrap().1.stop_tokens, [2, 7]);
}

#[test]
fn sampling_is_greedy_unless_the_file_has_settings() {
    let read = |keys| {
        let defaults = File::sentencepiece(&[]).with(keys).read().unwrap().1;
        (defaults.temperature, defaults.top_k, defaults.top_p, defaults.min_p, defaults.repetition_penalty)
    };
    assert_eq!(read(json!({"general.sampling.penalty_repeat": 1.1})), (0.0, 50, 1.0, 0.0, 1.1));
    assert_eq!(read(json!({"general.sampling.penalty_repeat": 1.1, "general.sampling.penalty_last_n": 0})).4, 1.0);
    assert_eq!(read(json!({"general.sampling.top_k": -1, "general.sampling.min_p": 0.1})), (1.0, 0, 1.0, 0.1, 1.0));
    assert_eq!(read(json!({"general.sampling.temp": 0.6, "general.sampling.top_p": 0.9})), (0.6, 50, 0.9, 0.0, 1.0));
}

#[test]
fn suppressed_tokens_are_read() {
    let file = File::sentencepiece(&[]).with(json!({"suppress_tokens": [2, 0, 2]}));
    assert_eq!(file.read().unwrap().1.suppress_tokens, [0, 2]);
}

#[test]
fn a_fault_is_named() {
    let file = File::byte_level("gpt-2", &[]);
    let long =
        json!({"model": "llama", "tokens": ["a", "b", "c", "d".repeat(20_000)], "token_type": null, "scores": null});
    for (keys, expected) in [
        (json!({"model": "rwkv"}), "`tokenizer.ggml.model` is `rwkv`"),
        (json!({"pre": "novel"}), "`tokenizer.ggml.pre` is `novel`"),
        (json!({"tokens": null}), "`tokenizer.ggml.tokens` is missing"),
        (json!({"merges": null}), "`tokenizer.ggml.merges` is missing"),
        (json!({"merges": ["a b"]}), "`ab` is not a token"),
        (json!({"merges": ["ab"]}), "not a pair"),
        (json!({"token_type": [1]}), "has 1 entries, but there are 97 tokens"),
        (json!({"token_type": vec![7; 97]}), "is 7 for token 0"),
        (json!({"token_type": vec![UNUSED; 97]}), "no token that can be used"),
        (json!({"eos_token_id": 97}), "must be the id of one of the 97 tokens"),
        (json!({"bos_token_id": null, "add_bos_token": true}), "no token is the bos token"),
        (json!({"general.sampling.top_p": 2}), "`general.sampling.top_p` must be"),
        (long, "far too long"),
    ] {
        let message = file.clone().with(keys).read().unwrap_err().to_string();
        assert!(message.starts_with("model.gguf: ") && message.contains(expected), "{message}");
    }
}

#[test]
fn a_damaged_vocabulary_is_refused_or_works() {
    let mut state = 1u64;
    let mut below = |bound: usize| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1);
        (state >> 33) as usize % bound
    };
    let values =
        json!(["", " ", "a", "ab", "a b", "  a", "é", "▁", "<s>", "<0x61>", 0, 2, 4, 5, 6, -1, 1e30, true, [], null]);
    let values = values.as_array().unwrap();
    let tokens = ["<unk>", "<s>", "</s>", "a", "b", "ab", "▁", "▁a"];
    let keys =
        json!({"pre": "gpt-2", "merges": ["a b"], "bos_token_id": 1, "unknown_token_id": 0, "add_bos_token": true});
    let whole = File::new(keys).add(CONTROL, &tokens[..3]).add(NORMAL, &tokens[3..]);
    let mut worked = 0;
    for _ in 0..600 {
        let mut file = whole.clone().with(json!({"model": (["gpt2", "llama"][below(2)])}));
        for _ in 0..=below(3) {
            let entries = file.0.as_object_mut().unwrap();
            let at = below(entries.len());
            let value = values[below(values.len())].clone();
            let entry = entries.values_mut().nth(at).unwrap();
            match entry.as_array().map(Vec::len).filter(|&len| len > 0 && below(8) > 0) {
                Some(len) => entry[below(len)] = value,
                None => *entry = value,
            }
        }
        if file.read().is_ok() {
            let tokenizer = file.tokenizer();
            let ids = tokenizer.encode("ab a<s> é").unwrap();
            assert!(ids.iter().all(|&id| id < file.len()), "{}", file.0);
            tokenizer.decode(&Vec::from_iter(0..file.len())).unwrap();
            worked += 1;
        }
    }
    assert!((50..550).contains(&worked), "{worked}");
}
