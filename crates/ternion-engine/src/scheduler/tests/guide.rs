//! A guide whose masks depend on every token that it has seen, and a maker of masks that takes its time.

use std::time::Duration;

use super::Dice;
use super::device::{VOCABULARY, absorb};
use crate::Guide;
use crate::guide::{MaskJob, MaskMaker};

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

/// Finishes most jobs at once, and others only after it has been asked for them many times.
pub struct Tardy {
    dice: Dice,
    /// Each with the number of times still to go.
    jobs: Vec<(usize, Box<MaskJob>)>,
}

impl Tardy {
    pub fn new(seed: u64) -> Self {
        Self { dice: Dice(seed), jobs: Vec::new() }
    }
}

impl MaskMaker for Tardy {
    fn submit(&mut self, job: Box<MaskJob>) {
        let longest = [1, 1, 6, 40][self.dice.below(4)];
        self.jobs.push((self.dice.below(longest), job));
    }

    fn receive(&mut self, _: Duration) -> Option<Box<MaskJob>> {
        let Some(index) = self.jobs.iter().position(|&(delay, _)| delay == 0) else {
            self.jobs.iter_mut().for_each(|(delay, _)| *delay -= 1);
            return None;
        };
        let (_, mut job) = self.jobs.remove(index);
        job.run();
        Some(job)
    }
}
