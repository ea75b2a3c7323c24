//! Prompt look-up: finds where a sequence's last tokens came before, in its prompt or its output.
//!
//! Each token shows for free whether the look-up would have been right, so its odds need no draft to learn from.

use std::collections::HashMap;
use std::iter::successors;

use super::Odds;

/// The fewest tokens that must match.
const KEY_TOKENS: usize = 2;
/// A match this long is followed until it breaks, with no search for a longer one.
const LONG_ENOUGH: usize = 16;
/// The most places that a search compares, from the latest.
const SEARCHED_PLACES: usize = 64;
/// The shortest match of each class, and how often one is taken to go on, until the sequence shows otherwise.
const CLASSES: [(usize, f32); 6] = [(KEY_TOKENS, 0.25), (3, 0.4), (4, 0.5), (6, 0.65), (10, 0.8), (20, 0.9)];

/// A *place* is the position of a token, as what followed the tokens before it.
pub struct Lookup {
    /// The latest place after each key.
    latest: HashMap<[u32; KEY_TOKENS], u32>,
    /// For each place, the one before it with the same key.
    earlier: Vec<Option<u32>>,
    /// The place that the next token is expected to repeat.
    source: usize,
    /// How many tokens before that match the sequence's last, or zero if there is no such place.
    matched: usize,
    odds: [Odds; CLASSES.len()],
}

impl Lookup {
    pub fn new() -> Self {
        let odds = CLASSES.map(|(_, prior)| Odds::new(prior));
        Self { latest: HashMap::new(), earlier: vec![None; KEY_TOKENS], source: 0, matched: 0, odds }
    }

    /// Takes the sequence after each token of its output.
    pub fn follow(&mut self, tokens: &[u32]) {
        if let Some(class) = class_of(self.matched) {
            let is_hit = tokens.last() == Some(&tokens[self.source]);
            self.odds[class].note(is_hit);
            (self.source, self.matched) = if is_hit { (self.source + 1, self.matched + 1) } else { (0, 0) };
        }
        for place in self.earlier.len()..tokens.len() {
            self.earlier.push(tokens[..place].last_chunk().and_then(|&key| self.latest.insert(key, place as u32)));
        }
        if self.matched < LONG_ENOUGH {
            self.search(tokens);
        }
    }

    /// For each token that it would guess, the chance that it is right if those before it are.
    pub fn chances(&self) -> impl Iterator<Item = f32> {
        (self.matched..).map_while(class_of).map(|class| self.odds[class].chance())
    }

    /// The token at `depth` of its draft. One that overtakes the end of `tokens` goes on copying from itself.
    pub fn guess(&self, tokens: &[u32], depth: usize) -> u32 {
        tokens[self.source + depth % (tokens.len() - self.source)]
    }

    fn search(&mut self, tokens: &[u32]) {
        let latest = tokens.last_chunk().and_then(|key| self.latest.get(key)).copied();
        for place in successors(latest, |&place| self.earlier[place as usize]).take(SEARCHED_PLACES) {
            let pairs = tokens[..place as usize].iter().rev().zip(tokens.iter().rev());
            let matched = pairs.take(2 * LONG_ENOUGH).take_while(|(before, last)| before == last).count();
            if matched > self.matched {
                (self.source, self.matched) = (place as usize, matched);
            }
        }
    }
}

fn class_of(matched: usize) -> Option<usize> {
    CLASSES.iter().rposition(|&(shortest, _)| matched >= shortest)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(prompt: &str, output: &str) -> (Lookup, Vec<u32>) {
        let mut lookup = Lookup::new();
        let mut tokens = Vec::from_iter(prompt.chars().map(u32::from));
        for token in output.chars() {
            tokens.push(token.into());
            lookup.follow(&tokens);
        }
        (lookup, tokens)
    }

    fn guess(prompt: &str, output: &str) -> String {
        let (lookup, tokens) = after(prompt, output);
        (0..5).zip(lookup.chances()).filter_map(|(depth, _)| char::from_u32(lookup.guess(&tokens, depth))).collect()
    }

    #[test]
    fn the_longest_match_is_followed_and_the_latest_among_equals() {
        assert_eq!(guess("the cat sat; a rat ran; ", "the cat"), " sat;");
        assert_eq!(guess("the cat sat; a rat ran; ", "bat"), " ran;");
        assert_eq!(guess("the cat sat; ", "dot"), "");
        assert_eq!(guess("x", "abcab"), "cabca");
        assert_eq!(guess("x", "y"), "");
    }

    #[test]
    fn matches_that_keep_breaking_lose_their_odds() {
        let chance = |output| after("ab. ", output).0.chances().next().unwrap();
        assert!(chance("0ab1ab2ab3ab4ab5ab6ab7ab8ab") < 0.1 && chance("0ab.1ab.2ab.3ab.4ab.5ab.6ab") > 0.6);
    }
}
