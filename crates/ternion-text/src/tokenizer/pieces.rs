//! Encodes a long text a piece at a time, since `tokenizers` takes up to 400 bytes for each byte that it is given.
//!
//! The ids are those of the whole text. How a text is split into words, and a word into tokens, can depend on any part
//! of a *run* of letters, digits, white space or other characters, but on little beyond. So a text is cut only between
//! runs, and only where whole runs on both sides show that no token crosses the cut. Each piece is encoded after the
//! runs before it, whose ids are then dropped, so it is not taken for the start of a text.

use std::ops::Range;

use crate::{Error, Result};

/// A piece ends at the first cut after this many bytes.
const PIECE_BYTES: usize = 32 << 10;
/// No piece is longer. One that has no cut is mostly a single word, which takes some 100 bytes for each of its own.
const MAX_PIECE_BYTES: usize = 2 << 20;
/// The least that is read on each side of a cut. It is longer than the spelling of any special token.
const CONTEXT_BYTES: usize = 128;
/// The most bytes that are encoded to find a cut, before the piece grows again.
const SEARCH_BYTES: usize = 2 * PIECE_BYTES;

/// A place where a text can be cut.
#[derive(Default)]
struct Cut {
    /// The runs before the place, which is its end.
    context: Range<usize>,
    context_tokens: usize,
}

/// What `encode_whole` would give for `text`.
pub fn encode(text: &str, encode_whole: impl Fn(&str) -> Result<Vec<u32>>) -> Result<Vec<u32>> {
    encode_in_pieces(text, PIECE_BYTES, encode_whole)
}

fn encode_in_pieces(
    text: &str,
    piece_bytes: usize,
    encode_whole: impl Fn(&str) -> Result<Vec<u32>>,
) -> Result<Vec<u32>> {
    let mut ids = Vec::new();
    let mut start = Cut::default();
    loop {
        let cut = find_cut(text, start.context.end, piece_bytes, &encode_whole)?;
        let end = cut.as_ref().map_or(text.len(), |cut| cut.context.end);
        if end - start.context.end > MAX_PIECE_BYTES {
            return Err(Error::Unbroken(MAX_PIECE_BYTES));
        }
        ids.extend(encode_whole(&text[start.context.start..end])?.into_iter().skip(start.context_tokens));
        match cut {
            Some(cut) => start = cut,
            None => return Ok(ids),
        }
    }
}

/// The end of the piece that begins at `start`, unless that takes the rest of the text or is too long.
fn find_cut(
    text: &str,
    start: usize,
    piece_bytes: usize,
    encode_whole: impl Fn(&str) -> Result<Vec<u32>>,
) -> Result<Option<Cut>> {
    let mut place = start + piece_bytes;
    let mut searched = 0;
    while let Some(end) = next_boundary(text, place).filter(|end| end - start <= MAX_PIECE_BYTES) {
        let context = previous_boundary(text, end - CONTEXT_BYTES)..end;
        let around = context.start..next_boundary(text, end + CONTEXT_BYTES).unwrap_or(text.len());
        if around.len() > 2 * MAX_PIECE_BYTES {
            return Err(Error::Unbroken(MAX_PIECE_BYTES));
        }
        let before = encode_whole(&text[context.clone()])?;
        if encode_whole(&text[around.clone()])?.starts_with(&before) {
            return Ok(Some(Cut { context, context_tokens: before.len() }));
        }
        searched += around.len();
        place = end + 1;
        if searched > SEARCH_BYTES {
            place = around.end + piece_bytes;
            searched = 0;
        }
    }
    Ok(None)
}

/// The first boundary between runs at or after `place`.
fn next_boundary(text: &str, place: usize) -> Option<usize> {
    (place..text.len()).find(|&place| is_boundary(text, place))
}

/// The last one at or before `place`, or the start.
fn previous_boundary(text: &str, place: usize) -> usize {
    (0..=place).rev().find(|&place| is_boundary(text, place)).unwrap_or(0)
}

fn is_boundary(text: &str, place: usize) -> bool {
    let class = |it: char| (it.is_alphabetic(), it.is_numeric(), it.is_whitespace());
    text.split_at_checked(place)
        .is_some_and(|(before, after)| before.chars().next_back().map(class) != after.chars().next().map(class))
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

    use serde_json::{Value, json};
    use tokenizers::{OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer, PreTokenizerWrapper};

    use super::*;

    /// Words, long and short runs of each class, and special tokens.
    fn text(seed: u64) -> String {
        let parts = [
            " the",
            "Once",
            " upon",
            "'s",
            "a",
            "é",
            "e\u{301}",
            "狐",
            "，",
            "🦊",
            "1",
            "23",
            ",",
            ".",
            "-",
            " ",
            "\n",
            "\r\n",
            "\t",
            "<|eot_id|>",
        ];
        let mut state = seed;
        let mut below = |bound: usize| {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1);
            (state >> 33) as usize % bound
        };
        let mut run = |_| {
            let times = if below(25) == 0 { below(300) } else { 1 + below(3) };
            parts[below(parts.len())].repeat(times)
        };
        (0..500).map(&mut run).collect()
    }

    fn assert_same_in_pieces(name: &str, encode_whole: impl Fn(&str) -> Result<Vec<u32>>) {
        for text in (0..6).map(text) {
            let longest = Cell::new(0);
            let noting = |piece: &str| {
                longest.set(longest.get().max(piece.len()));
                encode_whole(piece)
            };
            assert!(encode_in_pieces(&text, CONTEXT_BYTES, noting).unwrap() == encode_whole(&text).unwrap(), "{name}");
            assert!(longest.get() < text.len(), "{name}");
        }
    }

    #[test]
    fn pieces_give_the_tokens_of_the_whole() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../models/story-bitnet/tokenizer.json");
        let mut description: Value = std::fs::read_to_string(path).unwrap().parse().unwrap();
        // With no pattern the whole text is one word, as in SentencePiece.
        for (has_prefix, has_pattern) in [(false, true), (true, true), (true, false)] {
            description["pre_tokenizer"]["add_prefix_space"] = has_prefix.into();
            description["pre_tokenizer"]["use_regex"] = has_pattern.into();
            let tokenizer: tokenizers::Tokenizer = description.to_string().parse().unwrap();
            let encode_whole = |text: &str| Ok(tokenizer.encode_fast(text, false).unwrap().get_ids().to_vec());
            assert_same_in_pieces(&description["pre_tokenizer"].to_string(), encode_whole);
        }
    }

    #[test]
    fn pieces_give_the_words_of_patterns_that_look_across_a_run() {
        for pattern in [
            r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
            r"\d{1,3}(?=(?:\d{3})*\b)|\s+|[\p{L}\p{M}]+",
        ] {
            let split =
                json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
            let split: PreTokenizerWrapper = serde_json::from_str(&split.to_string()).unwrap();
            assert_same_in_pieces(pattern, |text| {
                let mut words = PreTokenizedString::from(text);
                split.pre_tokenize(&mut words).unwrap();
                let words = words.get_splits(OffsetReferential::Normalized, OffsetType::None).into_iter();
                Ok(words.map(|(word, ..)| BuildHasherDefault::<DefaultHasher>::new().hash_one(word) as u32).collect())
            });
        }
    }

    #[test]
    fn no_piece_is_longer_than_the_limit() {
        let length = |text: &str| {
            assert!(text.len() <= MAX_PIECE_BYTES);
            Ok(vec![text.len() as u32])
        };
        assert_eq!(encode(&"a".repeat(MAX_PIECE_BYTES), length).unwrap(), [MAX_PIECE_BYTES as u32]);
        assert!(matches!(encode(&"a".repeat(MAX_PIECE_BYTES + 1), length), Err(Error::Unbroken(_))));
    }
}
