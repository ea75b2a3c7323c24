//! How each family splits text into words. A file gives only the family's name.

/// The endings of "he's" and the like.
const ENDINGS: &str = "'s|'t|'re|'ve|'m|'ll|'d";
/// Spelled out, since `(?i)` would also take `'ſ`.
const ENDINGS_IN_ANY_CASE: &str = "'[sStTmMdD]|'[rRvV][eE]|'[lL][lL]";
/// A run of white space leaves its last character to the word that follows.
const SPACES: &str = r"\s+(?!\S)|\s+";
const DIGIT: &str = r"\p{N}";
const LINE_END: &str = r"[\r\n]";
/// Also most scripts of South Asia, through the second range.
const DEEPSEEK_CJK: &str = r"[\x{4e00}-\x{9fa5}\x{800}-\x{4e00}\x{ac00}-\x{d7ff}]+";
/// The letters with case that DeepSeek LLM knows.
const DEEPSEEK_WORD: &str = concat!(
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\x{560}\x{588}\x{10c7}-\x{10ff}\x{1c80}-\x{1c8f}\x{2d00}-\x{2d2d}\x{a790}-\x{ab6f}",
    r"\x{10570}-\x{105bf}\x{10d40}-\x{10d8f}\x{16e40}-\x{1dfff}]]+",
);
const DEEPSEEK_PUNCTUATION: &str = r"\s?[!-/:-~！-／：-～‘-‟\x{3000}-。]+";
/// Han and the two kana.
const DEEPSEEK_V3_CJK: &str = r"[\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+";
/// One sign of ASCII may begin a word in its letters, as in `.com`.
const DEEPSEEK_V3_WORD: &str = r"[[:punct:]][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+";

pub struct PreTokenizer {
    /// Each cuts the pieces that those before it left, at both ends of its matches.
    pub patterns: Vec<String>,
    /// Whether a word that is a token is taken whole, whatever the merges would make of it.
    pub prefers_whole_words: bool,
    /// Where the file does not say.
    pub adds_bos: bool,
}

impl PreTokenizer {
    pub fn named(name: &str) -> Option<Self> {
        let gpt2 = &format!(r"{ENDINGS}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|{SPACES}");
        // GPT-4's pattern, of which most since are variations.
        let gpt4 =
            |word: &str, number: &str, symbols: &str| format!(r"{word}|{number}| ?{symbols}|\s*[\r\n]+|{SPACES}");
        let word = |letter: &str| format!(r"{ENDINGS_IN_ANY_CASE}|[^\r\n\p{{L}}\p{{N}}]?{letter}+");
        let symbols = r"[^\s\p{L}\p{N}]+[\r\n]*";
        let llama3 = &gpt4(&word(r"\p{L}"), r"\p{N}{1,3}", symbols);
        // A capital starts a new word.
        let cased_word = |upper: &str, lower: &str, ending: &str| {
            let start = r"[^\r\n\p{L}\p{N}]?";
            format!("{start}{upper}*{lower}+{ending}|{start}{upper}+{lower}*{ending}")
        };
        let symbols_and_slashes = r"[^\s\p{L}\p{N}]+[\r\n/]*";
        // As in llama.cpp, only the capitals of ASCII count.
        let cased = |number: &str, ending: &str| {
            gpt4(&cased_word(r"[\p{L}&&[^a-z]]", r"[\p{L}&&[^A-Z]]", ending), number, symbols_and_slashes)
        };
        // As in the models' own tokenizers, those of every script count, and marks stay with their letters.
        let o200k_word = |restriction: &str| {
            let letter = |case: &str| format!(r"[{case}\p{{Lm}}\p{{Lo}}\p{{M}}{restriction}]");
            cased_word(&letter(r"\p{Lu}\p{Lt}"), &letter(r"\p{Ll}"), &format!("(?i:{ENDINGS})?"))
        };
        let o200k = &gpt4(&o200k_word(""), r"\p{N}{1,3}", symbols_and_slashes);
        let kimi = &gpt4(&format!(r"\p{{Han}}+|{}", o200k_word(r"&&[^\p{Han}]")), r"\p{N}{1,3}", symbols);
        let deepseek_v3 = &format!(r"{DEEPSEEK_V3_WORD}| ?[\p{{P}}\p{{S}}]+[\r\n]*|\s*[\r\n]+|{SPACES}");
        let falcon_punctuation = r"[\p{P}$+<=>^~|`]+";

        let plain = |patterns: &[&str]| Self {
            patterns: patterns.iter().map(|&pattern| pattern.into()).collect(),
            prefers_whole_words: false,
            adds_bos: false,
        };
        let like_llama3 = |pattern: &str| Self { prefers_whole_words: true, adds_bos: true, ..plain(&[pattern]) };
        Some(match name {
            "llama-bpe" | "llama3" | "llama-v3" | "falcon3" | "falcon-h1" | "pixtral" | "midm-2.0" | "lfm2" => {
                like_llama3(llama3)
            }
            "dbrx" | "smaug-bpe" | "chatglm-bpe" => plain(&[llama3]),
            "glm4" | "glm5" => Self { prefers_whole_words: true, ..plain(&[llama3]) },
            "qwen2" | "deepseek-r1-qwen" | "stablelm2" | "megrez" | "kormo" | "f2llmv2" => {
                plain(&[&gpt4(&word(r"\p{L}"), DIGIT, symbols)])
            }
            "qwen35" => plain(&[&gpt4(&word(r"[\p{L}\p{M}]"), DIGIT, r"[^\s\p{L}\p{M}\p{N}]+[\r\n]*")]),
            "seed-coder" => plain(&[&gpt4(&word(r"\p{L}"), DIGIT, r"[^\s\p{L}\p{N}]+")]),
            "minicpm5" => Self { prefers_whole_words: true, ..plain(&[r"\p{N}{1,3}", llama3]) },
            "tekken" => like_llama3(&cased(DIGIT, "")),
            "gpt-4o" | "llama4" => plain(&[&cased(r"\p{N}{1,3}", &format!("(?:{ENDINGS_IN_ANY_CASE})?"))]),
            "minimax-m2" => plain(&[o200k]),
            "inkling2" => Self { prefers_whole_words: true, ..plain(&[o200k]) },
            "kimi-k2" => Self { prefers_whole_words: true, ..plain(&[kimi]) },
            "gpt-2" | "roberta-bpe" | "modern-bert" | "phi-2" | "mpt" | "olmo" | "mellum" | "trillion" | "a.x-4.0"
            | "granite-docling" => plain(&[gpt2]),
            "smollm" | "refact" | "starcoder" | "command-r" | "codeshell" | "exaone" | "minerva-7b" | "mellum2" => {
                plain(&[DIGIT, gpt2])
            }
            "viking" => plain(&[r" ?[^(\s|.,!?…。，、।۔،)]+", DIGIT]),
            "falcon" => plain(&[falcon_punctuation, gpt2, "[0-9]{3}"]),
            "falcon_e" => plain(&[falcon_punctuation, gpt2, "[0-9]"]),
            "deepseek-coder" => plain(&[LINE_END, r"\s?\p{L}+", r"\s?\p{P}+", DEEPSEEK_CJK, DIGIT]),
            "deepseek-llm" => plain(&[LINE_END, DEEPSEEK_WORD, DEEPSEEK_PUNCTUATION, r"\s+$", DEEPSEEK_CJK, r"\p{N}+"]),
            "deepseek-v3" => plain(&[r"\p{N}{1,3}", DEEPSEEK_V3_CJK, deepseek_v3]),
            "default" => plain(&[r"[\p{P}$+<=>^~|]+", gpt2, r"\p{N}+", "[0-9]{3}"]),
            _ => return None,
        })
    }
}
