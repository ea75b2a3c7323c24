//! Internal to Ternion, with no stable interface: use the `ternion` crate.
//!
//! What the operating system says about the processor and its memory.

#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(all(unix, not(target_os = "linux")), path = "unix.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod os;
mod topology;

use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};

#[cfg(target_os = "linux")]
pub use os::{confine_thread, prefer_node};
pub use os::{lower_priority, peak_resident_bytes};
pub use topology::Node;

/// Memory in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Memory {
    /// All that this process is allowed.
    pub total: u64,
    /// What could be touched now without swapping or passing a container's limit.
    pub available: u64,
}

/// Its maker's name for it, or else its architecture.
pub fn processor_name() -> String {
    let system = System::new_with_specifics(RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing()));
    let brand = system.cpus().first().map(|cpu| cpu.brand().trim()).filter(|brand| !brand.is_empty());
    brand.map_or_else(|| format!("{} processor", std::env::consts::ARCH), str::to_owned)
}

/// Those that have cores worth computing on. Only Linux tells them apart.
pub fn nodes() -> Vec<Node> {
    #[cfg(target_os = "linux")]
    let nodes = os::nodes();
    #[cfg(not(target_os = "linux"))]
    let nodes = System::physical_core_count().map(|cores| vec![Node { cores, ..Node::default() }]);
    nodes.unwrap_or_default()
}

/// Only Linux is asked to keep a thread to some cores.
#[cfg(not(target_os = "linux"))]
pub fn confine_thread(_cpus: &[usize]) {}

/// Only Linux is asked to place memory.
#[cfg(not(target_os = "linux"))]
pub fn prefer_node(_memory: &[u8], _node: usize) {}

/// One thread for each core of those `nodes`. Two on one core would share its vector units and its caches.
pub fn default_threads(nodes: &[Node]) -> usize {
    // This heeds the affinity mask and a container's quota.
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    if nodes.is_empty() { allowed } else { nodes.iter().map(|node| node.cores).sum::<usize>().clamp(1, allowed) }
}

/// The machine's, or a container's where that is less.
pub fn memory() -> Memory {
    let system =
        System::new_with_specifics(RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram()));
    let machine = Memory { total: system.total_memory(), available: system.available_memory() };
    // For macOS that figure takes off the compressed pages a second time, and is often zero.
    #[cfg(target_vendor = "apple")]
    let machine = Memory { available: machine.total.saturating_sub(system.used_memory()), ..machine };
    #[cfg(target_os = "linux")]
    let machine = os::memory_limits().into_iter().fold(machine, |least, limit| Memory {
        total: least.total.min(limit.total),
        available: least.available.min(limit.available),
    });
    machine
}
