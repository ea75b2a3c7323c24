//! Keeps what users write from being read as control tokens.
//!
//! A template mixes its own text with the messages, and afterwards the two cannot be told apart. So wherever a message
//! spells a control token, the first character is swapped for a private-use one. The template and the search for added
//! tokens pass over it, and it is swapped back before the text around it is tokenized.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ops::Bound::{Included, Unbounded};
use std::ops::RangeInclusive;

use crate::{Conversation, Error, Result};

const STAND_INS: RangeInclusive<char> = '\u{f0000}'..='\u{10fffd}';

/// Gives the character that each stand-in replaces: none if the conversation was harmless as it was.
pub fn disguise(conversation: &mut Conversation, controls: &Controls<'_>) -> Result<HashMap<char, char>> {
    let mut taken = HashSet::new();
    conversation.for_each_text(&mut |text| taken.extend(text.chars().filter(|it| STAND_INS.contains(it))));
    let mut unused = STAND_INS.rev().filter(|character| !taken.contains(character));
    let mut stand_ins = HashMap::new();
    conversation.for_each_text(&mut |text| {
        let end = text.trim_end().len();
        let swap = |(at, character)| match controls.begin(&text[at..], end.saturating_sub(at)) {
            true => stand_ins.entry(character).or_insert_with(|| unused.next()).unwrap_or(character),
            false => character,
        };
        *text = text.char_indices().map(swap).collect();
    });
    let originals: Option<_> = stand_ins.into_iter().map(|(original, stand_in)| Some((stand_in?, original))).collect();
    originals.ok_or_else(|| Error::Conversation("it uses too many different private-use characters".into()))
}

/// The spellings of the control tokens. There can be a thousand.
pub struct Controls<'a> {
    spellings: BTreeSet<&'a str>,
    lengths: BTreeSet<usize>,
    is_first_byte: [bool; 256],
}

impl<'a> Controls<'a> {
    pub fn new(spellings: impl Iterator<Item = &'a str>) -> Self {
        let spellings: BTreeSet<_> = spellings.filter(|spelling| !spelling.is_empty()).collect();
        let mut is_first_byte = [false; 256];
        spellings.iter().for_each(|spelling| is_first_byte[usize::from(spelling.as_bytes()[0])] = true);
        Self { lengths: spellings.iter().map(|spelling| spelling.len()).collect(), spellings, is_first_byte }
    }

    /// Whether `text` starts with one, or its first `trimmed` bytes are the start of one, which other text could finish.
    fn begin(&self, text: &str, trimmed: usize) -> bool {
        let is_spelled = |&length: &usize| text.get(..length).is_some_and(|start| self.spellings.contains(start));
        let is_begun = |start: &str| {
            self.spellings.range::<str, _>((Included(start), Unbounded)).next().is_some_and(|it| it.starts_with(start))
        };
        self.is_first_byte[usize::from(text.as_bytes()[0])]
            && (self.lengths.iter().any(is_spelled) || trimmed > 0 && is_begun(&text[..trimmed]))
    }
}
