//! The seeded random order in which workgroups start, and waves take their turns.

/// A SplitMix64 generator.
pub struct Order(u64);

impl Order {
    /// Each list of numbers gives an order of its own.
    pub fn new(numbers: &[u64]) -> Self {
        numbers.iter().fold(Self(0), |mut order, number| Self(order.draw() ^ number))
    }

    fn draw(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        for last in (1..items.len()).rev() {
            items.swap(last, (self.draw() % (last as u64 + 1)) as usize);
        }
    }
}

#[test]
fn a_seed_gives_one_permutation_and_all_of_them_occur() {
    let shuffled = |seed| {
        let mut items = [0, 1, 2, 3];
        Order::new(&[seed, 7]).shuffle(&mut items);
        items
    };
    assert_eq!(shuffled(5), shuffled(5));
    assert_eq!(std::collections::BTreeSet::from_iter((0..400).map(shuffled)).len(), 24);
}
