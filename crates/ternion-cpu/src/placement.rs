//! Which threads run on which node, and so which part of each matrix lies there.
//!
//! Threads are numbered node by node. A node holds the same share of a matrix's rows, or of a stack's experts, as it has of the threads.

use std::ops::Range;

use ternion_host::Node;

/// With more, a node's part of a matrix would be smaller than a page.
pub const MAX_NODES: usize = 16;

#[derive(Debug)]
pub struct Placement {
    /// Each with its threads, of which it has at least one.
    nodes: Vec<(Node, Range<usize>)>,
    threads: usize,
}

impl Placement {
    /// Threads go to the nodes by their counts of cores. If they do not suit those, they run anywhere.
    pub fn new(nodes: &[Node], threads: usize) -> Self {
        let cores: usize = nodes.iter().map(|node| node.cores).sum();
        let (mut placed, mut passed) = (Vec::new(), 0);
        for node in nodes {
            placed.push((node.clone(), threads * passed / cores..threads * (passed + node.cores) / cores));
            passed += node.cores;
        }
        let suits = |(node, own): &(Node, Range<usize>)| (1..=node.cpus.len()).contains(&own.len());
        if !(1..=MAX_NODES).contains(&placed.len()) || !placed.iter().all(suits) {
            placed = vec![(Node::default(), 0..threads)];
        }
        Self { nodes: placed, threads }
    }

    pub fn threads(&self) -> usize {
        self.threads
    }

    pub fn nodes(&self) -> usize {
        self.nodes.len()
    }

    pub fn node_of(&self, thread: usize) -> usize {
        self.nodes.partition_point(|(_, threads)| threads.end <= thread)
    }

    pub fn threads_of(&self, node: usize) -> Range<usize> {
        self.nodes[node].1.clone()
    }

    /// A node's part of so many things.
    #[inline]
    pub fn part(&self, node: usize, count: usize) -> Range<usize> {
        if self.nodes.len() == 1 {
            return 0..count;
        }
        let Range { start, end } = self.threads_of(node);
        count * start / self.threads..count * end / self.threads
    }

    /// A thread's part of so many of its node's `tasks`.
    pub fn share(&self, thread: usize, tasks: Range<usize>) -> Range<usize> {
        let threads = self.threads_of(self.node_of(thread));
        let start_of = |thread: usize| tasks.start + (tasks.len() * (thread - threads.start)).div_ceil(threads.len());
        start_of(thread)..start_of(thread + 1)
    }

    /// The other threads, from those of its own node.
    pub fn neighbours(&self, thread: usize) -> impl Iterator<Item = usize> + use<> {
        let Range { start, end } = self.threads_of(self.node_of(thread));
        (thread + 1..end).chain(start..thread).chain(end..self.threads).chain(0..start)
    }

    /// Keeps the calling thread, which has this number, to its node.
    pub fn settle(&self, thread: usize) {
        ternion_host::confine_thread(&self.nodes[self.node_of(thread)].0.cpus);
    }

    /// Asks that each node hold its part of `memory`, which has not been touched yet.
    pub fn spread(&self, memory: &[u8]) {
        for (index, (node, _)) in self.nodes.iter().enumerate().filter(|_| self.nodes.len() > 1) {
            ternion_host::prefer_node(&memory[self.part(index, memory.len())], node.id);
        }
    }
}

/// Nodes with so many cores, whose numbers no machine has.
#[cfg(test)]
pub fn pretend_nodes(cores: &[usize]) -> Vec<Node> {
    cores.iter().map(|&cores| Node { id: 1000, cpus: vec![1000; cores], cores }).collect()
}

#[test]
fn threads_go_to_nodes_by_their_cores_and_help_their_own_first() {
    let threads =
        |placement: &Placement| Vec::from_iter((0..placement.nodes()).map(|node| placement.threads_of(node).len()));
    let nodes = pretend_nodes(&[8, 4]);
    let placement = Placement::new(&nodes, 6);
    assert_eq!(threads(&placement), [4, 2]);
    assert_eq!([0, 1].map(|node| placement.part(node, 30)), [0..20, 20..30]);
    assert_eq!(Vec::from_iter(placement.neighbours(2)), [3, 0, 1, 4, 5]);
    assert_eq!(Vec::from_iter(placement.neighbours(5)), [4, 0, 1, 2, 3]);
    assert_eq!([1, 13].map(|count| threads(&Placement::new(&nodes, count))), [[1], [13]]);
}
