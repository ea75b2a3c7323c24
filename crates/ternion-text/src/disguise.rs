//! Keeps what users write from being read as control tokens.
//!
//! A template mixes its own text with the messages, and afterwards the two cannot be told apart. So wherever a message
//! spells a control token, the first character is swapped for a private-use one. The template and the search for added
//! tokens pass over it, and it is swapped back before the text around it is tokenized.

use std::collections::{HashMap, HashSet};
use std::ops::RangeInclusive;

use crate::{Error, Message, Result};

const STAND_INS: RangeInclusive<char> = '\u{f0000}'..='\u{10fffd}';

/// Messages that spell no control token, and the way back to the originals.
pub struct Disguised {
    pub messages: Vec<Message>,
    /// The character that each stand-in replaces. Empty if the messages were harmless as they were.
    pub originals: HashMap<char, char>,
}

pub fn disguise(messages: &[Message], controls: &[&str]) -> Result<Disguised> {
    let characters = messages.iter().flat_map(|message| message.role.chars().chain(message.content.chars()));
    let taken: HashSet<char> = characters.filter(|character| STAND_INS.contains(character)).collect();
    let mut unused = STAND_INS.rev().filter(|character| !taken.contains(character));
    let mut stand_ins = HashMap::new();

    let mut swap = |text: &str, starts: HashSet<usize>| -> Result<String> {
        let swap_one = |(at, character)| {
            if !starts.contains(&at) {
                return Some(character);
            }
            *stand_ins.entry(character).or_insert_with(|| unused.next())
        };
        let swapped: Option<String> = text.char_indices().map(swap_one).collect();
        swapped.ok_or_else(|| Error::Conversation("it uses too many different private-use characters".into()))
    };
    let disguise_one = |Message { role, content }: &Message| {
        let starts = spellings(content, controls).chain(unfinished_spellings(content, controls));
        Ok(Message {
            role: swap(role, spellings(role, controls).collect())?,
            content: swap(content, starts.collect())?,
        })
    };
    let messages = messages.iter().map(disguise_one).collect::<Result<_>>()?;
    let originals = stand_ins.into_iter().filter_map(|(original, stand_in)| Some((stand_in?, original))).collect();
    Ok(Disguised { messages, originals })
}

/// Where `text` spells a control token.
fn spellings(text: &str, controls: &[&str]) -> impl Iterator<Item = usize> {
    controls.iter().flat_map(move |control| text.match_indices(control)).map(|(at, _)| at)
}

/// Where `text` ends in the start of a control token, which the next message could finish.
fn unfinished_spellings(text: &str, controls: &[&str]) -> impl Iterator<Item = usize> {
    let text = text.trim_end();
    let beginnings = controls.iter().flat_map(|control| control.char_indices().skip(1).map(|(end, _)| &control[..end]));
    beginnings.filter_map(move |beginning| text.strip_suffix(beginning)).map(str::len)
}
