//! The tokenizer that a `tokenizer.json` describes.

mod framing;
mod infill;
mod pieces;

use std::path::Path;
use std::{fmt, fs, io};

use serde::de::IgnoredAny;
use tokenizers::models::bpe::BPE;
use tokenizers::{
    DecoderWrapper, Encoding, Model, NormalizerWrapper, OffsetReferential, OffsetType, PostProcessorWrapper,
    PreTokenizer, PreTokenizerWrapper, Token, TokenizerImpl,
};

use crate::{Error, Result};

/// Turns text into token ids and back.
pub struct Tokenizer {
    pub(crate) inner: tokenizers::Tokenizer,
    /// The id and spelling of the token that [`Self::encode`] puts before a text.
    bos: Option<(u32, String)>,
    /// All of the tokens that it puts before a text, and those after.
    frame: [Vec<u32>; 2],
}

impl Tokenizer {
    /// Reads a `tokenizer.json`. Any truncation or padding that it asks for is switched off.
    pub fn open(path: &Path) -> Result<Self> {
        let error = |problem: String| Error::File { path: path.into(), problem };
        let json = fs::read_to_string(path).map_err(|cause| {
            let undecodable = cause.kind() == io::ErrorKind::InvalidData;
            error(if undecodable { "this is not UTF-8 text; save it as UTF-8".into() } else { cause.to_string() })
        })?;
        if json.starts_with("version https://git-lfs") {
            return Err(error("this is a Git LFS pointer, not the file itself; run `git lfs pull`".into()));
        }
        let json = json.trim_start_matches('\u{feff}');
        // `tokenizers` panics on some syntax errors, so it is given only well-formed JSON.
        serde_json::from_str::<IgnoredAny>(json).map_err(|cause| error(format!("this is not valid JSON: {cause}")))?;
        Self::new(json.parse().map_err(|cause| error(format!("this is not a valid tokenizer: {cause}")))?)
    }

    /// Reads a description that Ternion wrote itself.
    pub fn from_json(json: &str) -> Result<Self> {
        // Naming the model's type spares the vocabulary two copies. Only encoders have another.
        type Bpe = TokenizerImpl<BPE, NormalizerWrapper, PreTokenizerWrapper, PostProcessorWrapper, DecoderWrapper>;
        Self::new(json.parse::<Bpe>().map(Into::into).or_else(|_| json.parse()).map_err(failure)?)
    }

    fn new(mut inner: tokenizers::Tokenizer) -> Result<Self> {
        inner.with_padding(None).with_truncation(None).map_err(failure)?;
        let text = Encoding::from_tokens(vec![Token::new(u32::MAX, String::new(), (0, 0))], 0);
        let framed = inner.post_process(text, None, true).map_err(failure)?;
        let first = framed.get_ids().first().copied().filter(|&id| id != u32::MAX);
        let mut sides = framed.get_ids().split(|&id| id == u32::MAX);
        let frame = [(); 2].map(|()| sides.next().unwrap_or_default().to_vec());
        Ok(Self { bos: first.and_then(|id| Some((id, inner.id_to_token(id)?))), frame, inner })
    }

    /// Encodes raw text, with the special tokens that the tokenizer adds by default and any that the text spells.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let [before, after] = &self.frame;
        Ok([&before[..], &self.encode_rendered(text)?, after].concat())
    }

    /// Like [`Self::encode`], but a text that starts with BOS gets no second one.
    pub fn encode_prompt(&self, text: &str) -> Result<Vec<u32>> {
        let mut ids = self.encode(text)?;
        if self.bos.is_some() && self.missing_bos(text).is_none() {
            ids.remove(0);
        }
        Ok(ids)
    }

    /// The BOS that this tokenizer adds, unless `text` starts with it. Some templates let white space slip before it.
    pub(crate) fn missing_bos(&self, text: &str) -> Option<u32> {
        self.bos.as_ref().filter(|(_, spelling)| !text.trim_start().starts_with(spelling)).map(|&(id, _)| id)
    }

    /// The id of the token spelled exactly `token`.
    pub fn token_id(&self, token: &str) -> Option<u32> {
        self.inner.token_to_id(token)
    }

    /// The text of `ids`, without special tokens and ids that the tokenizer lacks.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.inner.decode(ids, true).map_err(failure)
    }

    /// Like [`Self::decode`], with the special tokens spelled out.
    pub fn decode_with_special(&self, ids: &[u32]) -> Result<String> {
        self.inner.decode(ids, false).map_err(failure)
    }

    /// The bytes that the vocabulary spells `ids` with, which their text has at most.
    pub fn spelled_bytes(&self, ids: &[u32]) -> usize {
        ids.iter().filter_map(|&id| self.inner.id_to_token(id)).map(|token| token.len()).sum()
    }

    /// The spelling of each added token, and whether it is special.
    pub(crate) fn added_tokens(&self) -> impl Iterator<Item = (&str, bool)> {
        let tokens = self.inner.get_added_vocabulary().get_added_tokens_decoder().values();
        tokens.map(|token| (token.content.as_str(), token.special))
    }

    /// The spelling of `id`, unless decoding skips it.
    pub(crate) fn visible_token(&self, id: u32) -> Option<String> {
        self.inner.id_to_token(id).filter(|token| !self.is_special(token))
    }

    /// Encodes text that spells all of its own special tokens, as a rendered template does.
    pub fn encode_rendered(&self, text: &str) -> Result<Vec<u32>> {
        pieces::encode(text, |piece| Ok(self.inner.encode_fast(piece, false).map_err(failure)?.get_ids().to_vec()))
    }

    /// Like [`Self::encode_rendered`], but passes every character through `reveal` once the added tokens have been
    /// picked out, so that what it reveals can only be text.
    pub(crate) fn encode_disguised(&self, text: &str, reveal: impl Fn(char) -> char) -> Result<Vec<u32>> {
        pieces::encode(text, |piece| self.encode_disguised_piece(piece, &reveal))
    }

    fn encode_disguised_piece(&self, text: &str, reveal: impl Fn(char) -> char) -> Result<Vec<u32>> {
        let mut pieces = self.inner.get_added_vocabulary().extract_and_normalize(self.inner.get_normalizer(), text);
        let revealed = pieces.normalize(|piece| {
            piece.map(&reveal);
            Ok(())
        });
        revealed.map_err(failure)?;
        if let Some(pre_tokenizer) = self.inner.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut pieces).map_err(failure)?;
        }
        let mut ids = Vec::new();
        for (piece, _, added) in pieces.get_splits(OffsetReferential::Normalized, OffsetType::Byte) {
            match added {
                Some(tokens) => ids.extend(tokens.iter().map(|token| token.id)),
                None => self.encode_as_text(piece, &mut ids)?,
            }
        }
        Ok(ids)
    }

    /// SentencePiece vocabularies list the special tokens among the others, so the model itself may come up with one.
    /// Such a token is spelled out a character at a time.
    fn encode_as_text(&self, piece: &str, ids: &mut Vec<u32>) -> Result<()> {
        let tokenize = |text: &str| self.inner.get_model().tokenize(text).map_err(failure);
        for token in tokenize(piece)? {
            if self.is_special(&token.value) && piece.contains(&token.value) {
                for character in token.value.chars() {
                    ids.extend(tokenize(&character.to_string())?.iter().map(|token| token.id));
                }
            } else {
                ids.push(token.id);
            }
        }
        Ok(())
    }

    pub(crate) fn is_special(&self, token: &str) -> bool {
        self.inner.get_added_vocabulary().is_special_token(token)
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer").finish_non_exhaustive()
    }
}

fn failure(cause: tokenizers::Error) -> Error {
    Error::Tokenizer(cause.to_string())
}
