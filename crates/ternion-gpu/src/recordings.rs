//! Which steps are replayed as graphs. Recording one costs several plain runs, so it is for decode, whose sizes recur.

use std::collections::HashMap;

use ternion_plan::{Result, Sizes};

/// Every batch up to this size is recorded when it is first met, and kept.
const ALWAYS_RECORDED: usize = 64;
/// A larger batch takes long enough to hide most of its launches. It is recorded once it has been met this often, so a
/// batch that only passes through a size pays nothing.
const PLAIN_RUNS: usize = 3;
/// Beyond so many graphs of large batches, the one that was used longest ago gives way.
const MOST_LARGE_GRAPHS: usize = 32;

/// The programs that go as one graph, by their handles.
type Step = Vec<(usize, Sizes)>;

/// The graphs of one device.
pub struct Recordings<Graph> {
    small: HashMap<Step, Graph>,
    /// From the one that was used longest ago.
    large: Vec<(Step, Graph)>,
    /// The last large step that had no graph, and how often it has been met since another such.
    candidate: (Step, usize),
}

impl<Graph> Default for Recordings<Graph> {
    fn default() -> Self {
        Self { small: HashMap::new(), large: Vec::new(), candidate: (Vec::new(), 0) }
    }
}

impl<Graph> Recordings<Graph> {
    /// The graph of `step`, which `record` may be asked for, or `None` if it is to be launched plainly.
    pub fn of(&mut self, step: &[(usize, Sizes)], record: impl FnOnce() -> Result<Graph>) -> Result<Option<&Graph>> {
        if !step.iter().all(|(_, it)| it.tokens == it.sequences && [0, it.tokens].contains(&it.outputs)) {
            return Ok(None);
        }
        if step.iter().all(|(_, sizes)| sizes.tokens <= ALWAYS_RECORDED) {
            if !self.small.contains_key(step) {
                self.small.insert(step.to_vec(), record()?);
            }
            return Ok(self.small.get(step));
        }
        if let Some(at) = self.large.iter().position(|(recorded, _)| recorded == step) {
            self.large[at..].rotate_left(1);
        } else {
            if self.candidate.0 != step {
                self.candidate = (step.to_vec(), 0);
            }
            self.candidate.1 += 1;
            if self.candidate.1 <= PLAIN_RUNS {
                return Ok(None);
            }
            if self.large.len() == MOST_LARGE_GRAPHS {
                self.large.remove(0);
            }
            self.large.push((step.to_vec(), record()?));
        }
        Ok(self.large.last().map(|(_, graph)| graph))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether a decode step of so many sequences is replayed, and whether it had to be recorded first.
    fn run(graphs: &mut Recordings<usize>, tokens: usize) -> (bool, bool) {
        let step = vec![(0, Sizes { tokens, sequences: tokens, outputs: tokens, ..Sizes::default() })];
        let mut recorded = false;
        let record = || {
            recorded = true;
            Ok(tokens)
        };
        let graph = graphs.of(&step, record).unwrap().copied();
        assert!(graph.is_none_or(|graph| graph == tokens));
        (graph.is_some(), recorded)
    }

    #[test]
    fn a_batch_that_grows_through_large_sizes_records_only_the_one_that_it_keeps() {
        let graphs = &mut Recordings::default();
        assert_eq!([run(graphs, 64), run(graphs, 64)], [(true, true), (true, false)]);
        assert!((65..200).all(|tokens| run(graphs, tokens) == (false, false)));
        let settled = Vec::from_iter((0..PLAIN_RUNS + 2).map(|_| run(graphs, 200)));
        assert_eq!(settled[PLAIN_RUNS - 1..], [(false, false), (true, true), (true, false)]);
    }

    #[test]
    fn the_large_graph_that_was_used_longest_ago_gives_way() {
        let graphs = &mut Recordings::default();
        for tokens in 100..100 + 2 * MOST_LARGE_GRAPHS {
            assert_eq!((0..=PLAIN_RUNS).filter(|_| run(graphs, tokens).1).count(), 1);
            assert_eq!(run(graphs, 100), (true, false));
        }
        assert_eq!((graphs.large.len(), run(graphs, 101)), (MOST_LARGE_GRAPHS, (false, false)));
    }
}
