//! Kimi's `tiktoken.model`: a line for each token, with its bytes in Base64 and its rank, which is also its id.
//!
//! The pattern and the count of special tokens are only in the checkpoint's Python, so they are known here. The
//! vocabulary is put as a GGUF file has it, and described in the same way.

#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Map, Value};

use crate::json::Object;
use crate::{Error, Result, file, gguf};

const CLASS: &str = "TikTokenTokenizer";
const ADDED: &str = "added_tokens_decoder";
/// The ids after the ranks, whether or not the config names them.
const RESERVED: usize = 256;
/// Moonlight and the first Kimi models have two more, which their configs may name.
const MAX_SPECIAL: usize = RESERVED + 2;
/// Finding a token's merge takes time that grows with the square of its length.
const MAX_TOKEN_BYTES: usize = 4096;

/// GGUF's types of tokens.
const NORMAL: u8 = 1;
const CONTROL: u8 = 3;
const USER_DEFINED: u8 = 4;

type Ranks<'a> = HashMap<&'a [u8], usize>;

/// The `tokenizer.json` that gives tiktoken's ids for the file at `path`. `config` is its `tokenizer_config.json`.
pub fn describe(path: &Path, config: &Object) -> Result<String> {
    let expected = format_args!("`{CLASS}`, since only Kimi's {} can be read", file::TIKTOKEN);
    config.typed("tokenizer_class", expected, |class| (class == CLASS).then_some(()))?;
    let tokens = read(path)?;
    let ranks = rank(path, &tokens)?;
    let (special, special_kinds): (Vec<_>, Vec<_>) = special_tokens(config, tokens.len())?.into_iter().unzip();

    let alphabet = alphabet();
    let spell = |bytes: &[u8]| String::from_iter(bytes.iter().map(|&byte| alphabet[usize::from(byte)]));
    let merge = |token: &Vec<u8>| {
        let (left, right) = token.split_at(last_merge(token, &ranks)?);
        Some(format!("{} {}", spell(left), spell(right)))
    };
    let entries: [(_, Value); 4] = [
        ("tokens", tokens.iter().map(|token| spell(token)).chain(special).collect()),
        ("token_type", tokens.iter().map(|_| NORMAL).chain(special_kinds).collect()),
        ("merges", tokens.iter().filter_map(merge).collect()),
        ("add_bos_token", false.into()),
    ];
    let entries = Map::from_iter(entries.map(|(key, value)| (format!("tokenizer.ggml.{key}"), value)));
    gguf::describe_byte_level(&Object::new(path, entries), "kimi-k2")
}

/// The tokens, by rank.
fn read(path: &Path) -> Result<Vec<Vec<u8>>> {
    let text = file::read_text(path)?;
    let lines = Vec::from_iter(text.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty()));
    let mut tokens = vec![Vec::new(); lines.len()];
    for &(line, number) in &lines {
        let refuse =
            |problem: &str| Error::file(path, format_args!("line {number} {problem}; download the file again"));
        let parsed = line.trim().split_once(' ').and_then(|(token, rank)| {
            Some((BASE64_STANDARD.decode(token).ok()?, rank.trim_start().parse::<usize>().ok()?))
        });
        let (token, rank) = parsed.ok_or_else(|| refuse("is not a token in Base64 and its rank"))?;
        match tokens.get_mut(rank) {
            _ if token.len() > MAX_TOKEN_BYTES => return Err(refuse(&format!("has over {MAX_TOKEN_BYTES} bytes"))),
            Some(place) if place.is_empty() => *place = token,
            Some(_) => return Err(refuse(&format!("repeats the rank {rank}"))),
            None => return Err(refuse(&format!("has the rank {rank}, but there are {} tokens", lines.len()))),
        }
    }
    Ok(tokens)
}

fn rank<'a>(path: &Path, tokens: &'a [Vec<u8>]) -> Result<Ranks<'a>> {
    let refuse = |problem: String| Err(Error::file(path, format_args!("{problem}; download the file again")));
    let mut ranks = HashMap::with_capacity(tokens.len());
    for (rank, token) in tokens.iter().enumerate() {
        if let Some(earlier) = ranks.insert(&token[..], rank) {
            return refuse(format!("the ranks {earlier} and {rank} have the same token"));
        }
    }
    match (0..=u8::MAX).find(|&byte| !ranks.contains_key(&[byte][..])) {
        Some(byte) => refuse(format!("no token is the byte {byte:#04x}")),
        None => Ok(ranks),
    }
}

/// The spelling and the type of each token from the id `first` on.
fn special_tokens(config: &Object, first: usize) -> Result<Vec<(String, u8)>> {
    let added = config.object(ADDED)?.ok_or_else(|| config.missing(ADDED))?;
    let mut named = HashMap::new();
    for key in added.keys() {
        let id = key.parse::<usize>().map_err(|_| added.error(key, "is not a token's id"))?;
        let token = added.object(key)?.ok_or_else(|| added.missing(key))?;
        let kind = if token.is_set("special")? { CONTROL } else { USER_DEFINED };
        named.insert(id, (token.require::<String>("content")?, kind));
    }
    // This is also how a file shows that was cut off at the end of a line.
    let (least, most) = named.keys().min().zip(named.keys().max()).ok_or_else(|| config.error(ADDED, "is empty"))?;
    if *least != first || *most >= first + MAX_SPECIAL {
        let name = file::TIKTOKEN;
        let problem = format!("has the ids {least} to {most}, which do not follow the {first} tokens of {name}");
        return Err(config.error(ADDED, problem + "; download both files again"));
    }
    let ids = first..(first + RESERVED).max(most + 1);
    Ok(ids.map(|id| named.remove(&id).unwrap_or_else(|| (format!("<|reserved_token_{id}|>"), CONTROL))).collect())
}

/// Where the two parts meet that `token` is merged from, unless merging never makes it.
///
/// tiktoken joins whichever neighbours make the token of the lowest rank. The bytes of a token are joined in the same
/// order wherever it comes about, so one pair stands for all that spell it.
fn last_merge(token: &[u8], ranks: &Ranks<'_>) -> Option<usize> {
    let mut bounds = Vec::from_iter(0..=token.len());
    let rank_at = |bounds: &[usize], at: usize| ranks.get(&token[bounds[at]..bounds[at + 2]]).copied();
    let mut pairs = Vec::from_iter((0..token.len() - 1).map(|at| rank_at(&bounds, at)));
    while pairs.len() > 1 {
        let (_, at) = pairs.iter().enumerate().filter_map(|(at, &rank)| Some((rank?, at))).min()?;
        bounds.remove(at + 1);
        pairs.remove(at);
        for neighbour in at.saturating_sub(1)..pairs.len().min(at + 1) {
            pairs[neighbour] = rank_at(&bounds, neighbour);
        }
    }
    (!pairs.is_empty()).then(|| bounds[1])
}

/// The character that spells each byte in a byte-level vocabulary.
fn alphabet() -> Vec<char> {
    let mut stand_ins = '\u{100}'..;
    let spell = |byte| match byte {
        b'!'..=b'~' | 0xa1..=0xac | 0xae.. => char::from(byte),
        _ => stand_ins.next().expect("there are enough characters"),
    };
    (0..=u8::MAX).map(spell).collect()
}
