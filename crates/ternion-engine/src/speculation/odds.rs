//! How likely a guess is to be right, by how such guesses have fared of late.

/// The guesses that the first estimate counts for.
const PRIOR_WEIGHT: f32 = 4.0;
/// What a guess leaves of the weight of those before it.
const KEPT_PER_GUESS: f32 = 0.95;
/// Likewise for a token that was not guessed. The trials that this brings back cost about as much as it takes away.
const KEPT_PER_REST: f32 = 0.99;

#[derive(Clone, Copy, Debug)]
pub struct Odds {
    prior: f32,
    hits: f32,
    guesses: f32,
}

impl Odds {
    pub const fn new(prior: f32) -> Self {
        Self { prior, hits: 0.0, guesses: 0.0 }
    }

    pub fn chance(self) -> f32 {
        (self.hits + PRIOR_WEIGHT * self.prior) / (self.guesses + PRIOR_WEIGHT)
    }

    pub fn note(&mut self, is_hit: bool) {
        self.hits = self.hits * KEPT_PER_GUESS + f32::from(is_hit);
        self.guesses = self.guesses * KEPT_PER_GUESS + 1.0;
    }

    /// Forgets a little, so that a source that was given up is tried again now and then.
    pub fn rest(&mut self) {
        self.hits *= KEPT_PER_REST;
        self.guesses *= KEPT_PER_REST;
    }
}

/// A draft model's odds at each depth of a draft, if it was right up to there. A head's fall, since it was trained for the first.
#[derive(Clone, Copy, Debug)]
pub struct ModelOdds([Odds; 4]);

impl ModelOdds {
    /// `prior` is its chance before it has guessed.
    pub fn new(prior: f32) -> Self {
        Self([Odds::new(prior); _])
    }

    /// A later guess is taken to be no better than those before it, of which more is known.
    pub fn chance(&self, depth: usize) -> f32 {
        self.0.iter().take(depth + 1).map(|odds| odds.chance()).fold(1.0, f32::min)
    }

    pub fn note(&mut self, depth: usize, is_hit: bool) {
        self.0[depth.min(self.0.len() - 1)].note(is_hit);
    }

    /// Takes a step whose draft from the model had so many `tokens`.
    pub fn rest_beyond(&mut self, tokens: usize) {
        self.0.iter_mut().skip(tokens).for_each(Odds::rest);
    }
}
