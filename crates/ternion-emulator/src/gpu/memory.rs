//! The addresses that a dispatch may touch.

use std::ops::Range;

/// Flat addresses from here on are offsets into LDS. Both apertures lie above the host's addresses.
pub const LDS_APERTURE: u64 = 1 << 48;
pub const SCRATCH_APERTURE: u64 = 2 << 48;
pub const APERTURE_BYTES: u64 = 1 << 32;

#[derive(Default)]
pub struct MemoryMap {
    /// In order, and disjoint.
    allocations: Vec<Range<u64>>,
    /// Host memory lent to the device. These may overlap anything.
    pinned: Vec<Range<u64>>,
}

impl MemoryMap {
    /// # Safety
    /// Kernels may read and write all these addresses for as long as they run with the map.
    pub unsafe fn new(allocations: impl IntoIterator<Item = Range<u64>>, pinned: Vec<Range<u64>>) -> Self {
        let mut allocations: Vec<_> = allocations.into_iter().collect();
        allocations.sort_by_key(|range| range.start);
        Self { allocations, pinned }
    }

    fn at_or_below(&self, address: u64) -> Option<&Range<u64>> {
        self.allocations[..self.allocations.partition_point(|range| range.start <= address)].last()
    }

    /// The allocation that holds all the bytes.
    pub fn find(&self, address: u64, bytes: u64) -> Option<&Range<u64>> {
        let holds = |range: &&Range<u64>| range.start <= address && address.saturating_add(bytes) <= range.end;
        self.at_or_below(address).filter(holds).or_else(|| self.pinned.iter().find(holds))
    }

    #[cold]
    pub fn describe_miss(&self, address: u64, bytes: u64) -> String {
        let miss = format!("{bytes} bytes at {address:#x} are outside every live allocation");
        let distance = |range: &&Range<u64>| address.abs_diff(address.clamp(range.start, range.end));
        let Some(nearest) = self.allocations.iter().min_by_key(distance) else { return miss };
        let offset = address.wrapping_sub(nearest.start) as i64;
        let size = nearest.end - nearest.start;
        format!("{miss}: at offset {offset} of the nearest, which has {size} bytes")
    }
}
