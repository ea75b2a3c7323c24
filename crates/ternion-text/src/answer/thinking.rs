//! Tells the thinking at the start of an answer from the rest.

use std::mem::take;

use super::may_become;
use crate::Thinking;
use crate::form::THINKING_TAGS;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stage {
    Undecided,
    /// Until the closing tag.
    Thinking(&'static str),
    Answering,
}

/// Drops the tags, and the white space on both sides of each.
#[derive(Clone, Debug)]
pub struct ThinkingReader {
    stage: Stage,
    follows_tag: bool,
    held: String,
    /// White space in the thinking, which is given out unless the closing tag comes next.
    space: String,
}

impl ThinkingReader {
    /// For the answer to a prompt that left `thinking` so.
    pub fn new(thinking: Thinking) -> Self {
        let stage = match thinking {
            Thinking::Open([_, closer]) => Stage::Thinking(closer),
            Thinking::Possible(_) | Thinking::InHeader(_) | Thinking::Unexpected => Stage::Undecided,
        };
        Self { stage, follows_tag: stage != Stage::Undecided, held: String::new(), space: String::new() }
    }

    /// Whether thinking has been opened, and not yet closed.
    pub fn is_thinking(&self) -> bool {
        matches!(self.stage, Stage::Thinking(_))
    }

    /// The thinking, and the text after it, that `piece` settles. The last piece settles everything.
    pub fn push(&mut self, piece: &str, is_last: bool) -> (String, String) {
        self.held += piece;
        let mut thought = String::new();
        loop {
            if self.follows_tag {
                self.held = self.held.trim_start().into();
                self.follows_tag = self.held.is_empty();
            }
            match self.stage {
                Stage::Undecided => {
                    let text = self.held.trim_start();
                    match THINKING_TAGS.iter().find_map(|[opener, closer]| Some((text.strip_prefix(opener)?, closer))) {
                        Some((rest, closer)) => self.pass_tag(self.held.len() - rest.len(), Stage::Thinking(closer)),
                        None if !is_last && THINKING_TAGS.iter().any(|[opener, _]| may_become(text, opener)) => break,
                        None => self.stage = Stage::Answering,
                    }
                }
                Stage::Thinking(closer) => {
                    let found = self.held.find(closer);
                    let mut starts = self.held.char_indices().map(|(at, _)| at);
                    let end = found.or_else(|| starts.find(|&at| !is_last && may_become(&self.held[at..], closer)));
                    let settled: String = self.held.drain(..end.unwrap_or(self.held.len())).collect();
                    let (words, space) = settled.split_at(settled.trim_end().len());
                    if !words.is_empty() {
                        thought = take(&mut self.space) + words;
                    }
                    self.space += space;
                    if found.is_none() {
                        break;
                    }
                    self.pass_tag(closer.len(), Stage::Answering);
                }
                Stage::Answering => return (thought, take(&mut self.held)),
            }
        }
        (thought, String::new())
    }

    fn pass_tag(&mut self, end: usize, next: Stage) {
        self.held.drain(..end);
        (self.stage, self.follows_tag) = (next, true);
    }
}
