//! Memory straight from the operating system: page-aligned, zeroed, and committed only when it is touched.

use std::ops::{Deref, DerefMut};

use memmap2::{MmapMut, MmapRaw};
use ternion_plan::{Error, Result};

/// The size of page that a region asks for. Only Linux listens.
#[derive(Clone, Copy)]
pub enum Pages {
    /// For memory of which little may ever be touched.
    Small,
    /// For memory that is streamed, which then misses the TLB less.
    Huge,
}

pub struct Region {
    map: MmapRaw,
    len: usize,
}

impl Region {
    pub fn new(bytes: u64, pages: Pages) -> Result<Self> {
        let failed = |cause: &dyn std::fmt::Display| {
            Error::OutOfMemory(format!("cannot allocate {} MB of host memory: {cause}", bytes.div_ceil(1_000_000)))
        };
        let len = usize::try_from(bytes).map_err(|cause| failed(&cause))?;
        // An empty mapping would not be aligned on every system.
        let map = MmapMut::map_anon(len.max(1)).map_err(|cause| failed(&cause))?;
        advise(&map, pages);
        Ok(Self { map: map.into(), len })
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Borrows none of the bytes, so that separate parts can be lent at once.
    pub fn as_ptr(&self) -> *mut u8 {
        self.map.as_mut_ptr()
    }
}

#[cfg(target_os = "linux")]
fn advise(map: &MmapMut, pages: Pages) {
    // A kernel built without huge pages refuses, which costs only speed.
    let _ = map.advise(match pages {
        Pages::Small => memmap2::Advice::NoHugePage,
        Pages::Huge => memmap2::Advice::HugePage,
    });
}

#[cfg(not(target_os = "linux"))]
fn advise(_: &MmapMut, _: Pages) {}

impl Deref for Region {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the mapping is private to this region, initialized, and at least `len` bytes long.
        unsafe { std::slice::from_raw_parts(self.as_ptr(), self.len) }
    }
}

impl AsRef<[u8]> for Region {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl DerefMut for Region {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`, and the region is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.as_ptr(), self.len) }
    }
}
