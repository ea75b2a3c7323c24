//! A guide whose masks depend on every token that it has seen.

use super::device::{VOCABULARY, absorb};
use crate::Guide;

#[derive(Clone, Debug)]
pub struct Whimsical(pub u32);

impl Guide for Whimsical {
    fn allow(&mut self, mask: &mut [u32]) -> Result<bool, String> {
        let mut only = |token: u32| {
            mask.fill(0);
            mask[token as usize / 32] = 1 << (token % 32);
        };
        match self.0 % 500 {
            0 => return Err("it lost its way".into()),
            1 => only(VOCABULARY),
            2..10 => only(self.0 / 500 % 8),
            10..150 => return Ok(false),
            _ => (0..).zip(mask).for_each(|(index, word)| *word = absorb(self.0, index) | absorb(index, self.0)),
        }
        Ok(true)
    }

    fn advance(&mut self, token: u32) -> Result<(), String> {
        assert_ne!(token, 0, "that is the stop token");
        self.0 = absorb(self.0, token);
        if self.0 % 500 == 499 { Err("it stumbled".into()) } else { Ok(()) }
    }

    fn fork(&self) -> Box<dyn Guide> {
        Box::new(self.clone())
    }
}
