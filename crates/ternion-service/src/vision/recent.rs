//! The features that were used last. They serve an image that comes again after another beginning, which the prefix cache cannot.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

/// Of the host's memory.
const MAX_BYTES: usize = 256 << 20;
/// What an entry takes besides its rows.
const OVERHEAD_BYTES: usize = 256;

#[derive(Default)]
pub struct Recent {
    /// Each view's rows and the time of their last use, by its digest.
    entries: HashMap<[u8; 32], (Arc<[f32]>, u64)>,
    uses: BTreeMap<u64, [u8; 32]>,
    clock: u64,
    bytes: usize,
}

impl Recent {
    pub fn get(&mut self, digest: &[u8; 32]) -> Option<Arc<[f32]>> {
        let rows = self.remove(digest)?;
        self.insert(*digest, rows.clone());
        Some(rows)
    }

    pub fn insert(&mut self, digest: [u8; 32], rows: Arc<[f32]>) {
        self.remove(&digest);
        if bytes(&rows) > MAX_BYTES {
            return;
        }
        self.clock += 1;
        self.bytes += bytes(&rows);
        self.entries.insert(digest, (rows, self.clock));
        self.uses.insert(self.clock, digest);
        while self.bytes > MAX_BYTES
            && let Some((_, &oldest)) = self.uses.first_key_value()
        {
            self.remove(&oldest);
        }
    }

    fn remove(&mut self, digest: &[u8; 32]) -> Option<Arc<[f32]>> {
        let (rows, last_use) = self.entries.remove(digest)?;
        self.uses.remove(&last_use);
        self.bytes -= bytes(&rows);
        Some(rows)
    }
}

fn bytes(rows: &[f32]) -> usize {
    size_of_val(rows) + OVERHEAD_BYTES
}

#[test]
fn the_one_that_was_used_longest_ago_gives_way() {
    let two_fifths: Arc<[f32]> = vec![0.0; MAX_BYTES / 10].into();
    let mut recent = Recent::default();
    recent.insert([1; 32], two_fifths.clone());
    recent.insert([2; 32], two_fifths.clone());
    recent.get(&[1; 32]);
    recent.insert([3; 32], two_fifths);
    assert_eq!([1, 2, 3].map(|name| recent.get(&[name; 32]).is_some()), [true, false, true]);
}
