//! Which cores to compute on, and which memory lies near them.

#[cfg(any(target_os = "linux", test))]
use std::collections::BTreeSet;

/// The cores that share a memory controller: a socket, or a part of one.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Node {
    /// The system's number for it.
    pub id: usize,
    /// The hardware threads of those cores. It is empty where a thread may run on any.
    pub cpus: Vec<usize>,
    /// Physical ones.
    pub cores: usize,
}

/// A core with less of the fastest one's capacity makes a step wait longer for its last task than its help saves. That leaves out
/// Arm's little cores and Intel's low-power island, but not Intel's other efficient cores or AMD's dense ones.
#[cfg(any(target_os = "linux", test))]
const LEAST_CAPACITY: f64 = 0.55;

/// The nodes that have any of the `allowed` hardware threads. `read` takes a path under Linux's `/sys/devices/system`.
#[cfg(any(target_os = "linux", test))]
pub(crate) fn from_sysfs(allowed: &str, read: impl Fn(&str) -> Option<String>) -> Option<Vec<Node>> {
    let allowed = numbers(allowed)?;
    let of_each = |file: &str| -> Option<Vec<f64>> {
        allowed.iter().map(|cpu| read(&format!("cpu/cpu{cpu}/{file}"))?.trim().parse().ok()).collect()
    };
    // Older kernels give every x86 core the same capacity, or none.
    let is_uneven = |all: &Vec<f64>| all.iter().any(|&it| it != all[0]);
    let capacities = of_each("cpu_capacity").filter(is_uneven).or_else(|| of_each("cpufreq/cpuinfo_max_freq"));
    let capacities = capacities.unwrap_or(vec![1.0; allowed.len()]);
    let least = LEAST_CAPACITY * capacities.iter().copied().fold(0.0, f64::max);
    let fast = BTreeSet::from_iter(allowed.iter().zip(capacities).filter(|&(_, it)| it >= least).map(|(&cpu, _)| cpu));

    let node = |id: usize, cpus: Vec<usize>| {
        let cores =
            BTreeSet::from_iter(cpus.iter().filter_map(|cpu| read(&format!("cpu/cpu{cpu}/topology/thread_siblings"))));
        let cpus = if cpus.len() == allowed.len() { Vec::new() } else { cpus };
        (!cores.is_empty()).then_some(Node { id, cpus, cores: cores.len() })
    };
    let of_id = |id: usize| {
        let cpus = numbers(&read(&format!("node/node{id}/cpulist"))?)?;
        node(id, cpus.into_iter().filter(|cpu| fast.contains(cpu)).collect())
    };
    let ids = read("node/online").and_then(|list| numbers(&list)).unwrap_or_default();
    let nodes = Vec::from_iter(ids.into_iter().filter_map(of_id));
    // A kernel that is built without NUMA lists no nodes.
    if nodes.is_empty() { node(0, Vec::from_iter(fast)).map(|node| vec![node]) } else { Some(nodes) }
}

/// Reads a list such as `0-3,8`.
#[cfg(any(target_os = "linux", test))]
fn numbers(list: &str) -> Option<Vec<usize>> {
    let mut all = Vec::new();
    for range in list.trim().split_terminator(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        all.extend(first.parse::<usize>().ok()?..=last.parse().ok()?);
    }
    Some(all)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Eight hardware threads, of which `n` and `n + 4` share a core.
    fn machine(allowed: &str, nodes: &[&str], file: &str, speeds: [u32; 4]) -> Vec<(usize, Vec<usize>, usize)> {
        let mut files = std::collections::HashMap::new();
        for cpu in 0..8 {
            files.insert(format!("cpu/cpu{cpu}/topology/thread_siblings"), format!("{:x}\n", 0x11 << (cpu % 4)));
            files.insert(format!("cpu/cpu{cpu}/cpu_capacity"), "1024\n".into());
            files.insert(format!("cpu/cpu{cpu}/{file}"), format!("{}\n", speeds[cpu % 4]));
        }
        for (id, cpus) in nodes.iter().enumerate() {
            files.insert("node/online".into(), format!("0-{id}\n"));
            files.insert(format!("node/node{id}/cpulist"), format!("{cpus}\n"));
        }
        let nodes = from_sysfs(allowed, |path| files.get(path).cloned()).unwrap();
        nodes.into_iter().map(|node| (node.id, node.cpus, node.cores)).collect()
    }

    #[test]
    fn only_nodes_with_allowed_cores_count() {
        let sockets = |allowed| machine(allowed, &["0-1,4-5", "", "2-3,6-7"], "cpu_capacity", [1024; 4]);
        assert_eq!(sockets("0-7"), [(0, vec![0, 1, 4, 5], 2), (2, vec![2, 3, 6, 7], 2)]);
        assert_eq!(sockets("0,2-3"), [(0, vec![0], 1), (2, vec![2, 3], 2)]);
        assert_eq!(sockets("2,6"), [(2, vec![], 1)]);
    }

    #[test]
    fn far_slower_cores_are_left_out_unless_they_are_all_that_is_allowed() {
        let little = |allowed| machine(allowed, &[], "cpu_capacity", [414, 414, 1024, 1002]);
        assert_eq!(little("0-7"), [(0, vec![2, 3, 6, 7], 2)]);
        assert_eq!(little("0-1"), [(0, vec![], 2)]);
        let hybrid = machine("0-7", &["0-7"], "cpufreq/cpuinfo_max_freq", [4800, 4500, 3800, 2500]);
        assert_eq!(hybrid, [(0, vec![0, 1, 2, 4, 5, 6], 3)]);
    }
}
