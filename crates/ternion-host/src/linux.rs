//! Linux, through `/proc` and `/sys`.

use std::collections::HashSet;
use std::fs::read_to_string;
use std::path::Path;

use super::Memory;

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

/// The cores that have a hardware thread in this process's affinity mask.
pub fn physical_cores() -> Option<usize> {
    let mut cores = HashSet::new();
    for range in status("Cpus_allowed_list:")?.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let siblings =
            |cpu: usize| read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings"));
        cores.extend((first.parse().ok()?..=last.parse().ok()?).filter_map(|cpu| siblings(cpu).ok()));
    }
    (!cores.is_empty()).then_some(cores.len())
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
    fn a_group_may_have_no_limit() {
        assert_eq!(group("max\n"), None);
    }
}
