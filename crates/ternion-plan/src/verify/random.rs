//! Seeded numbers for the cases.

/// The SplitMix64 generator.
pub struct Random(u64);

impl Random {
    pub fn seeded_by(label: &str) -> Self {
        Self(label.bytes().fold(0, |seed, byte| Self(seed ^ u64::from(byte)).bits()))
    }

    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let x = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        x ^ (x >> 31)
    }

    pub fn below(&mut self, bound: usize) -> usize {
        (self.bits() % bound as u64) as usize
    }

    pub fn between(&mut self, low: f64, high: f64) -> f64 {
        low + (high - low) * (self.bits() >> 11) as f64 / (1u64 << 53) as f64
    }

    /// `count` numbers between `-limit` and `limit`.
    pub fn numbers(&mut self, count: usize, limit: f64) -> Vec<f64> {
        (0..count).map(|_| self.between(-limit, limit)).collect()
    }

    pub fn permutation(&mut self, count: usize) -> Vec<usize> {
        let mut order: Vec<usize> = (0..count).collect();
        (1..count).for_each(|last| order.swap(last, self.below(last + 1)));
        order
    }
}
