//! The memory that the device may touch, and the kernels that were found in it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use super::topology::MEMORY_BYTES;
use crate::gpu::kernel::Kernel;
use crate::gpu::memory::MemoryMap;
use crate::settings::SETTINGS;

struct Allocation {
    /// What was asked for, where that is known. The driver itself is told only of whole pages.
    usable_bytes: u64,
    /// What it takes of the device's memory: nothing, if it is in the host's.
    device_bytes: u64,
    /// By the address of their descriptors. Their decoded code goes when the allocation does.
    kernels: BTreeMap<u64, Arc<Kernel>>,
}

pub struct Allocations {
    by_address: BTreeMap<u64, Allocation>,
    pinned: Vec<Range<u64>>,
    /// Kept until the next change.
    map: Option<Arc<MemoryMap>>,
}

pub fn allocations() -> MutexGuard<'static, Allocations> {
    static ALLOCATIONS: Mutex<Allocations> =
        Mutex::new(Allocations { by_address: BTreeMap::new(), pinned: Vec::new(), map: None });
    ALLOCATIONS.lock().unwrap()
}

impl Allocations {
    pub fn available_bytes(&self) -> u64 {
        MEMORY_BYTES - self.by_address.values().map(|allocation| allocation.device_bytes).sum::<u64>()
    }

    pub fn insert(&mut self, address: u64, bytes: u64, on_device: bool) {
        let device_bytes = if on_device { bytes } else { 0 };
        self.by_address.insert(address, Allocation { usable_bytes: bytes, device_bytes, kernels: BTreeMap::new() });
        self.map = None;
    }

    pub fn remove(&mut self, address: u64) {
        self.by_address.remove(&address);
        self.map = None;
    }

    /// Narrows an allocation to the size that was asked for, and says whether it is in the device's memory.
    pub fn narrow(&mut self, address: u64, bytes: u64) -> bool {
        self.map = None;
        self.by_address.get_mut(&address).is_some_and(|allocation| {
            allocation.usable_bytes = allocation.usable_bytes.min(bytes);
            allocation.device_bytes > 0
        })
    }

    pub fn pin(&mut self, range: Range<u64>) {
        self.pinned.push(range);
        self.map = None;
    }

    pub fn unpin(&mut self, address: u64) {
        if let Some(index) = self.pinned.iter().position(|range| range.start == address) {
            self.pinned.remove(index);
        }
        self.map = None;
    }

    pub fn map(&mut self) -> Arc<MemoryMap> {
        let ranges = self.by_address.iter().map(|(&start, allocation)| start..start + allocation.usable_bytes);
        // SAFETY: allocations are mapped from when they are inserted until they are removed, and the runtime frees
        // and unpins memory only after the dispatches that use it.
        self.map.get_or_insert_with(|| Arc::new(unsafe { MemoryMap::new(ranges, self.pinned.clone()) })).clone()
    }

    pub fn kernel(&mut self, descriptor: u64) -> Result<Arc<Kernel>, String> {
        let map = self.map();
        let Some((_, allocation)) = self.by_address.range_mut(..=descriptor).next_back() else {
            return Err(format!("the kernel at {descriptor:#x} is in no allocation"));
        };
        if let Some(kernel) = allocation.kernels.get(&descriptor) {
            return Ok(kernel.clone());
        }
        let kernel = Arc::new(Kernel::load(&map, descriptor, SETTINGS.target.generation)?);
        allocation.kernels.insert(descriptor, kernel.clone());
        Ok(kernel)
    }
}
