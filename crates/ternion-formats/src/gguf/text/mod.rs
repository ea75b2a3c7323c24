//! The text side of a GGUF file: its tokenizer, chat template and generation defaults.
//!
//! The vocabulary is written out as a `tokenizer.json` that gives the ids that llama.cpp does. Where the file records
//! a step of the model's own tokenizer that llama.cpp leaves out, such as NFC, the step is taken, as in transformers.

mod byte_level;
mod description;
mod encoders;
mod pre_tokenizer;
mod sentencepiece;
#[cfg(test)]
mod tests;
mod vocabulary;

use self::vocabulary::Vocabulary;
use crate::json::Object;
use crate::text_files::deferred_template;
use crate::{GenerationDefaults, Result, TextFiles, TokenizerSource};

const MODEL: &str = "tokenizer.ggml.model";
const PRE_TOKENIZER: &str = "tokenizer.ggml.pre";
const PREPEND_SCHEME: &str = "tokenizer.ggml.metaspace.prepend_scheme";

/// The tokens that a template knows by name, and their names in the file. The misspelling is GGUF's.
const TEMPLATE_TOKENS: [(&str, &str); 6] = [
    ("bos_token", "bos"),
    ("eos_token", "eos"),
    ("unk_token", "unknown"),
    ("sep_token", "seperator"),
    ("pad_token", "padding"),
    ("mask_token", "mask"),
];

/// What a file says of its text besides the vocabulary, and may have wrong.
pub struct Conventions<'a> {
    /// Whether its tokens are made of bytes, and not of characters.
    pub is_byte_level: bool,
    /// The name of the pattern that splits a text.
    pub pre_tokenizer: Option<&'a str>,
    /// The source of the template.
    pub chat_template: Result<Option<&'a str>>,
    /// The tokens that end a reply.
    pub stop_tokens: Vec<u32>,
    /// Whether the markers of turns take the white space that follows them, which no key records.
    pub strips_after_markers: bool,
}

/// Corrects what a family's converter writes, given the file's metadata and a way to find
/// a token's id by its spelling.
pub type Repair = fn(&Object, &dyn Fn(&str) -> Option<u32>, &mut Conventions) -> Result<()>;

pub fn read(metadata: &Object, repair: Option<Repair>) -> Result<(TextFiles, GenerationDefaults)> {
    let model = metadata.string(MODEL)?.ok_or_else(|| metadata.missing(MODEL))?;
    let description = match model {
        "gpt2" | "llama" | "gemma4" => return read_merging(metadata, model, repair),
        "bert" => encoders::word_piece(metadata)?,
        "t5" => encoders::unigram(metadata)?,
        _ => {
            let known = "`gpt2` (BPE), `llama` (SentencePiece), `gemma4`, `bert` (WordPiece) and `t5` (Unigram)";
            return Err(metadata.error(MODEL, format_args!("is `{model:.100}`; only {known} are supported")));
        }
    };
    let tokenizer = TokenizerSource::Json(description);
    let text = TextFiles { tokenizer, chat_template: None, tool_template: None, special_tokens: Default::default() };
    Ok((text, GenerationDefaults::NEUTRAL))
}

/// The `tokenizer.json` of a byte-level vocabulary whose text is split by the `pre_tokenizer` of that name.
pub fn describe_byte_level(metadata: &Object, pre_tokenizer: &str) -> Result<String> {
    let vocabulary = Vocabulary::read(metadata, true)?;
    let stages = byte_level::stages(metadata, &vocabulary, Some(pre_tokenizer))?;
    description::write(metadata, &vocabulary, stages, false)
}

/// For the kinds of tokenizer that merge pairs.
fn read_merging(metadata: &Object, model: &str, repair: Option<Repair>) -> Result<(TextFiles, GenerationDefaults)> {
    let is_byte_level = model == "gpt2";
    let vocabulary = Vocabulary::read(metadata, is_byte_level)?;
    let stops = ["eos", "eot", "eom"].into_iter().filter_map(|role| vocabulary.special(role).transpose());
    let mut conventions = Conventions {
        is_byte_level,
        pre_tokenizer: metadata.string(PRE_TOKENIZER)?.filter(|name| !name.is_empty()),
        chat_template: metadata.string("tokenizer.chat_template"),
        stop_tokens: stops
            .map(|token| Ok(token?.id))
            .chain(vocabulary.listed_stops()?.map(Ok))
            .collect::<Result<_>>()?,
        strips_after_markers: false,
    };
    if let Some(repair) = repair {
        repair(metadata, &|spelling| vocabulary.find(spelling).map(|token| token.id), &mut conventions)?;
    }
    let stages = match model {
        "gpt2" => byte_level::stages(metadata, &vocabulary, conventions.pre_tokenizer)?,
        // Ollama calls it `llama`, and names it as the pre-tokenizer.
        _ if model == "gemma4" || conventions.pre_tokenizer == Some("gemma4") => {
            sentencepiece::with_listed_merges(metadata, &vocabulary)?
        }
        _ => sentencepiece::stages(metadata, &vocabulary)?,
    };

    let mut text = TextFiles {
        tokenizer: TokenizerSource::Json(description::write(
            metadata,
            &vocabulary,
            stages,
            conventions.strips_after_markers,
        )?),
        chat_template: deferred_template(conventions.chat_template.map(|source| source.map(str::to_owned))),
        tool_template: metadata.get("tokenizer.chat_template.tool_use").and_then(|it| it.as_str()).map(Into::into),
        special_tokens: Default::default(),
    };
    for (name, role) in TEMPLATE_TOKENS {
        text.special_tokens.extend(vocabulary.special(role)?.map(|token| (name.into(), token.spelling.into())));
    }
    conventions.stop_tokens.extend(vocabulary.turn_ends().map(|token| token.id));
    Ok((text, GenerationDefaults::of_gguf(metadata, conventions.stop_tokens)?))
}
