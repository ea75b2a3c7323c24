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
    /// A draft model's, before it has guessed.
    pub const OF_MODEL: Self = Self::new(0.7);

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
