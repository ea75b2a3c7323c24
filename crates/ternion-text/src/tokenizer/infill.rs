//! Filling in the middle: the prompt for the text between a prefix and a suffix, as code models are trained on it.

use crate::disguise::{Controls, disguise};
use crate::{Conversation, Result, Tokenizer};

/// The tokens before the prefix, before the suffix and before the middle, in each family's spelling.
const MARKERS: [[&str; 3]; 8] = [
    // Qwen, Granite 4 and CodeGemma.
    ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"],
    // StarCoder and Granite 3.
    ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"],
    // SantaCoder.
    ["<fim-prefix>", "<fim-suffix>", "<fim-middle>"],
    // DeepSeek.
    ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"],
    // Code Llama, in its two spellings.
    ["▁<PRE>", "▁<SUF>", "▁<MID>"],
    ["<PRE>", "<SUF>", "<MID>"],
    // GLM.
    ["<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"],
    // Falcon.
    ["<|prefix|>", "<|suffix|>", "<|middle|>"],
];

/// Codestral reads the suffix first, and writes on from the prefix.
const SUFFIX_FIRST: [&str; 2] = ["[SUFFIX]", "[PREFIX]"];

/// Models end the middle with one of these, which need not be among a chat model's stop tokens.
const ENDINGS: [&str; 9] = [
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|fim_pad|>",
    "<|file_sep|>",
    "<|file_separator|>",
    "<|repo_name|>",
    "<file_sep>",
    "▁<EOT>",
    "<EOT>",
];

/// A tokenizer that has tokens for filling in the middle.
pub struct Infill<'a> {
    tokenizer: &'a Tokenizer,
    /// In their order in a prompt.
    markers: Vec<u32>,
    is_suffix_first: bool,
}

impl Tokenizer {
    /// `None` if the vocabulary has no tokens for filling in the middle.
    pub fn infill(&self) -> Option<Infill<'_>> {
        let with = |markers: &[&str], is_suffix_first| {
            let markers = markers.iter().map(|marker| self.token_id(marker)).collect::<Option<_>>()?;
            Some(Infill { tokenizer: self, markers, is_suffix_first })
        };
        MARKERS.iter().find_map(|markers| with(markers, false)).or_else(|| with(&SUFFIX_FIRST, true))
    }
}

impl Infill<'_> {
    /// The prompt. Code may well spell a marker or a special token, which stays text.
    pub fn encode(&self, prefix: &str, suffix: &str) -> Result<Vec<u32>> {
        let prefix = self.encode_text(prefix)?;
        let suffix = self.encode_continuation(suffix)?;
        let texts = if self.is_suffix_first { [suffix, prefix] } else { [prefix, suffix] };
        let mut ids = self.tokenizer.frame[0].clone();
        for (index, &marker) in self.markers.iter().enumerate() {
            ids.push(marker);
            ids.extend(texts.get(index).into_iter().flatten());
        }
        Ok(ids)
    }

    /// The tokens that end the middle.
    pub fn stop_tokens(&self) -> Vec<u32> {
        ENDINGS.iter().filter_map(|token| self.tokenizer.token_id(token)).chain(self.markers.clone()).collect()
    }

    fn encode_text(&self, text: &str) -> Result<Vec<u32>> {
        let stop_tokens = self.stop_tokens();
        let is_marker = |token| self.tokenizer.token_id(token).is_some_and(|id| stop_tokens.contains(&id));
        let controls = self.tokenizer.added_tokens().filter(|&(token, is_special)| is_special || is_marker(token));
        let mut holder = Conversation { beginning: text.into(), ..Conversation::default() };
        let originals = disguise(&mut holder, &Controls::new(controls.map(|(token, _)| token)))?;
        self.tokenizer.encode_disguised(&holder.beginning, |it| originals.get(&it).copied().unwrap_or(it))
    }

    /// SentencePiece puts a space before a text, which the suffix must not get. A line break takes it instead.
    fn encode_continuation(&self, text: &str) -> Result<Vec<u32>> {
        let line_break = self.encode_text("\n")?;
        if line_break.len() > 1
            && let Some(ids) = self.encode_text(&format!("\n{text}"))?.strip_prefix(&line_break[..])
        {
            return Ok(ids.to_vec());
        }
        self.encode_text(text)
    }
}
