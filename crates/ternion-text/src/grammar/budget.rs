//! Counts the tokens of thinking, and closes it when they are spent.

use super::vocabulary::Vocabulary;
use crate::Thinking;
use crate::form::THINKING_TAGS;

#[derive(Clone, Copy)]
enum Stage {
    /// The answer has only white space so far, or the beginning of an opening tag.
    Undecided,
    /// Until this closing tag.
    Thinking(&'static str),
    Answering,
}

#[derive(Clone)]
pub struct ThinkingBudget {
    stage: Stage,
    tokens_left: usize,
    /// The end of the text, as far as it may be the beginning of the next tag.
    begun: Vec<u8>,
    /// The bytes that the last character still lacks.
    bytes_due: usize,
}

impl ThinkingBudget {
    pub fn new(thinking: Thinking, tokens: usize) -> Self {
        let stage = match thinking {
            Thinking::Open([_, closer]) => Stage::Thinking(closer),
            Thinking::Possible(_) | Thinking::Unexpected => Stage::Undecided,
        };
        Self { stage, tokens_left: tokens, begun: Vec::new(), bytes_due: 0 }
    }

    pub fn is_spent(&self) -> bool {
        matches!(self.stage, Stage::Thinking(_)) && self.tokens_left == 0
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
                self.begun.push(byte);
                while !closer.as_bytes().starts_with(&self.begun) {
                    self.begun.remove(0);
                }
                if self.begun.len() == closer.len() {
                    self.stage = Stage::Answering;
                }
            }
            Stage::Answering => {}
        }
    }

    /// Narrows `mask` to the token that goes furthest with the closing tag, once the last character is whole.
    pub fn close(&self, vocabulary: &Vocabulary, mask: &mut [u32]) {
        let Stage::Thinking(closer) = self.stage else { return };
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
