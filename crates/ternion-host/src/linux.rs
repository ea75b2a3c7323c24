//! Linux, through `/proc` and `/sys`.

use std::ffi::{c_int, c_ulong};
use std::fs::read_to_string;
use std::ops::Range;
use std::path::Path;

use super::{Memory, Node, topology};

/// Where one version of control groups keeps its memory figures.
struct Hierarchy {
    controller: &'static str,
    mount: &'static str,
    limit: &'static str,
    usage: &'static str,
    /// The entries of `memory.stat` that count the file cache, which gives way under pressure.
    reclaimable: [&'static str; 2],
}

const HIERARCHIES: [Hierarchy; 2] = [
    Hierarchy {
        controller: "",
        mount: "/sys/fs/cgroup",
        limit: "memory.max",
        usage: "memory.current",
        reclaimable: ["inactive_file", "active_file"],
    },
    Hierarchy {
        controller: "memory",
        mount: "/sys/fs/cgroup/memory",
        limit: "memory.limit_in_bytes",
        usage: "memory.usage_in_bytes",
        reclaimable: ["total_inactive_file", "total_active_file"],
    },
];

impl Hierarchy {
    /// `None` if the group has no limit.
    fn memory(&self, read: impl Fn(&str) -> Option<String>) -> Option<Memory> {
        let number = |file| read(file)?.trim().parse::<u64>().ok();
        let total = number(self.limit)?;
        let stat = read("memory.stat").unwrap_or_default();
        let cached: u64 = self.reclaimable.iter().filter_map(|name| field(&stat, name)?.parse::<u64>().ok()).sum();
        Some(Memory { total, available: total.saturating_sub(number(self.usage)?.saturating_sub(cached)) })
    }
}

/// The limits of this process's control groups and of their ancestors.
pub(super) fn memory_limits() -> Vec<Memory> {
    let mut limits = Vec::new();
    for line in read_to_string("/proc/self/cgroup").unwrap_or_default().lines() {
        let [_, controllers, group] = line.splitn(3, ':').collect::<Vec<_>>()[..] else { continue };
        for hierarchy in HIERARCHIES.iter().filter(|it| controllers.split(',').any(|name| name == it.controller)) {
            for group in Path::new(group.trim_start_matches('/')).ancestors() {
                let folder = Path::new(hierarchy.mount).join(group);
                limits.extend(hierarchy.memory(|file| read_to_string(folder.join(file)).ok()));
            }
        }
    }
    limits
}

/// Those that have a hardware thread in this process's affinity mask.
pub(super) fn nodes() -> Option<Vec<Node>> {
    topology::from_sysfs(&status("Cpus_allowed_list:")?, |path| {
        read_to_string(format!("/sys/devices/system/{path}")).ok()
    })
}

/// A set of numbers, as the kernel takes one.
fn mask(numbers: &[usize]) -> Vec<c_ulong> {
    const BITS: usize = c_ulong::BITS as usize;
    let mut words = vec![0; numbers.iter().max().map_or(0, |last| last / BITS + 1)];
    numbers.iter().for_each(|number| words[number / BITS] |= 1 << (number % BITS));
    words
}

/// Keeps the calling thread to these hardware threads, if any are given. A refusal costs only speed.
pub fn confine_thread(cpus: &[usize]) {
    let mask = mask(cpus);
    if !mask.is_empty() {
        // SAFETY: the kernel reads only so many bytes of the mask.
        unsafe { libc::syscall(libc::SYS_sched_setaffinity, 0, size_of_val(&mask[..]), mask.as_ptr()) };
    }
}

/// Has `node` give the huge pages that lie within `memory`, while it has any. A policy that the user has set, as with `numactl`, stands.
pub fn prefer_node(memory: &[u8], node: usize) {
    /// That of a huge page, which lies on one node as a whole.
    const GRAIN: usize = 2 << 20;
    const DEFAULT: c_int = 0;
    const PREFERRED: c_ulong = 1;
    let Range { start, end } = memory.as_ptr_range();
    let start = start.addr().next_multiple_of(GRAIN);
    let length = (end.addr() / GRAIN * GRAIN).saturating_sub(start);
    let (mask, mut policy) = (mask(&[node]), DEFAULT);
    // SAFETY: the first call writes only `policy`, and the second reads only the mask. A policy changes no byte of any memory.
    unsafe {
        libc::syscall(libc::SYS_get_mempolicy, &raw mut policy, 0usize, 0usize, 0usize, 0usize);
        if policy == DEFAULT {
            // The kernel takes one more than the mask's bits.
            libc::syscall(
                libc::SYS_mbind,
                start,
                length,
                PREFERRED,
                mask.as_ptr(),
                8 * size_of_val(&mask[..]) + 1,
                0usize,
            );
        }
    }
}

/// The most memory that this process has had resident. `getrusage` would count its parent's from before `exec`.
pub fn peak_resident_bytes() -> Option<u64> {
    Some(status("VmHWM:")?.parse::<u64>().ok()? * 1024)
}

fn status(name: &str) -> Option<String> {
    field(&read_to_string("/proc/self/status").ok()?, name).map(str::to_owned)
}

/// The second word of the line whose first is `name`.
fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.lines()
        .map(str::split_whitespace)
        .find_map(|mut words| words.next().filter(|&it| it == name).and(words.next()))
}

/// Has the calling thread give way to others from now on, without starving. A refusal costs only their speed.
pub fn lower_priority() {
    // SAFETY: it takes only a number. Linux keeps a nice value for each thread, and ten more leave a tenth of a core.
    unsafe { libc::nice(10) };
}

#[cfg(test)]
mod tests {
    use super::*;

    fn group(limit: &str) -> Option<Memory> {
        HIERARCHIES[0].memory(|file| {
            let stat = "anon 300\ninactive_file 400\nactive_file 200\n";
            let files = [("memory.max", limit), ("memory.current", "900\n"), ("memory.stat", stat)];
            files.iter().find(|(name, _)| *name == file).map(|(_, text)| text.to_string())
        })
    }

    #[test]
    fn the_file_cache_counts_as_available() {
        assert_eq!(group("1000\n"), Some(Memory { total: 1000, available: 700 }));
    }

    #[test]
    fn a_thread_keeps_to_the_cpus_that_it_is_given() {
        let allowed =
            || field(&read_to_string("/proc/thread-self/status").unwrap(), "Cpus_allowed_list:").unwrap().to_owned();
        let last = allowed().rsplit([',', '-']).next().unwrap().to_owned();
        let confined = || {
            confine_thread(&[last.parse().unwrap()]);
            allowed()
        };
        assert_eq!(std::thread::scope(|scope| scope.spawn(confined).join().unwrap()), last);
    }

    #[test]
    fn a_group_may_have_no_limit() {
        assert_eq!(group("max\n"), None);
    }
}
