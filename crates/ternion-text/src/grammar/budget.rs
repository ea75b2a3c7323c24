//! Counts the tokens of thinking, and closes it when they are spent.

use super::vocabulary::Vocabulary;
use crate::Thinking;
use crate::form::{Headers, THINKING_TAGS};

#[derive(Clone, Copy)]
enum Stage {
    /// The answer has only white space so far, or the beginning of an opening tag. Or it is in a message's header.
    Undecided,
    /// Until this closing tag.
    Thinking(&'static str),
    Answering,
}

/// More than any header of thinking, or any gap between messages.
const RECENT_BYTES: usize = 64;

#[derive(Clone)]
pub struct ThinkingBudget {
    stage: Stage,
    tokens_left: usize,
    /// Given if any message may be thinking.
    headers: Option<&'static Headers>,
    /// With those, the end of the text.
    recent: Vec<u8>,
    /// The end of the text, as far as it may be the beginning of the next tag.
    begun: Vec<u8>,
    /// The bytes that the last character still lacks.
    bytes_due: usize,
}

impl ThinkingBudget {
    pub fn new(thinking: Thinking, tokens: usize) -> Self {
        let stage = match thinking {
            Thinking::Open([_, closer]) => Stage::Thinking(closer),
            Thinking::Possible(_) | Thinking::InHeader(_) | Thinking::Unexpected => Stage::Undecided,
        };
        let headers = if let Thinking::InHeader(form) = thinking { form.headers() } else { None };
        Self { stage, tokens_left: tokens, headers, recent: Vec::new(), begun: Vec::new(), bytes_due: 0 }
    }

    /// Whether the model would think, or could choose to, with no tokens left for that.
    pub fn is_spent(&self) -> bool {
        let could_think = match self.stage {
            Stage::Undecided => self.headers.is_some(),
            Stage::Thinking(_) => true,
            Stage::Answering => false,
        };
        could_think && self.tokens_left == 0
    }

    /// Takes the bytes of one token.
    pub fn advance(&mut self, bytes: &[u8]) {
        if matches!(self.stage, Stage::Thinking(_)) {
            self.tokens_left = self.tokens_left.saturating_sub(1);
        }
        bytes.iter().for_each(|&byte| self.push(byte));
    }

    fn push(&mut self, byte: u8) {
        self.bytes_due = match byte.leading_ones() {
            1 => self.bytes_due.saturating_sub(1),
            length => length.saturating_sub(1) as usize,
        };
        if let Some(headers) = self.headers {
            return self.push_in_messages(byte, headers);
        }
        match self.stage {
            Stage::Undecided if self.begun.is_empty() && byte.is_ascii_whitespace() => {}
            Stage::Undecided => {
                self.begun.push(byte);
                match THINKING_TAGS.iter().find(|[opener, _]| opener.as_bytes().starts_with(&self.begun)) {
                    Some([opener, closer]) if opener.len() == self.begun.len() => {
                        self.stage = Stage::Thinking(closer);
                        self.begun.clear();
                    }
                    Some(_) => {}
                    None => self.stage = Stage::Answering,
                }
            }
            Stage::Thinking(closer) => {
                if self.follow(byte, closer) {
                    self.stage = Stage::Answering;
                }
            }
            Stage::Answering => {}
        }
    }

    fn push_in_messages(&mut self, byte: u8, headers: &Headers) {
        if self.recent.len() == RECENT_BYTES {
            self.recent.remove(0);
        }
        self.recent.push(byte);
        if self.follow(byte, headers.gap) {
            self.stage = Stage::Undecided;
        } else if self.recent.ends_with(headers.thought.as_bytes()) {
            self.stage = Stage::Thinking(headers.gap);
        } else if self.recent.ends_with(headers.end.as_bytes()) {
            self.stage = Stage::Answering;
        }
    }

    /// Takes a byte, and says whether the text now ends with `tag`.
    fn follow(&mut self, byte: u8, tag: &str) -> bool {
        self.begun.push(byte);
        while !tag.as_bytes().starts_with(&self.begun) {
            self.begun.remove(0);
        }
        self.begun.len() == tag.len()
    }

    /// Narrows `mask` to the tokens that end the thinking, or in a header to those that begin no more of it.
    pub fn narrow(&self, vocabulary: &Vocabulary, mask: &mut [u32]) {
        match (self.stage, self.headers) {
            (Stage::Thinking(closer), _) => self.close(closer, vocabulary, mask),
            (Stage::Undecided, Some(headers)) => {
                // Once the header has come as far as its last marker, the model has no other way to go on.
                let choice = headers.thought.trim_end_matches(headers.end).as_bytes();
                let splits = (0..choice.len()).map(|at| choice.split_at(at));
                let rests: Vec<_> =
                    splits.filter(|(begun, _)| self.recent.ends_with(begun)).map(|(_, rest)| rest).collect();
                vocabulary.narrow(mask, |bytes| !rests.iter().any(|rest| bytes.starts_with(rest)));
            }
            (Stage::Undecided, None) | (Stage::Answering, _) => {}
        }
    }

    /// Narrows `mask` to the token that goes furthest with `closer`, once the last character is whole.
    fn close(&self, closer: &str, vocabulary: &Vocabulary, mask: &mut [u32]) {
        if self.bytes_due > 0 {
            let goes_on = |bytes: &[u8]| bytes.iter().all(|byte| byte.leading_ones() == 1);
            return vocabulary.narrow(mask, |bytes| (1..=self.bytes_due).contains(&bytes.len()) && goes_on(bytes));
        }
        let rest = &closer.as_bytes()[self.begun.len()..];
        let mut longest = 0;
        vocabulary.narrow(mask, |bytes| {
            let fits = !bytes.is_empty() && rest.starts_with(bytes);
            longest = longest.max(if fits { bytes.len() } else { 0 });
            fits
        });
        vocabulary.narrow(mask, |bytes| longest == 0 || bytes.len() == longest);
    }
}
