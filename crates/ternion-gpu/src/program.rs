//! A compiled program: its launches with their pointers filled in, and the graphs recorded from them.

use std::ops::Range;
use std::slice;
use std::sync::Arc;
use std::time::Duration;

use ternion_plan::{Error, Result, Sizes};

use crate::driver::{Context, Event, Function, Geometry, Graph, Parameters, TensorMap};
use crate::launch::{Arg, Launch};
use crate::recordings::Recordings;

/// A launch whose pointers are all [`Arg::Pointer`], and its loaded kernel.
pub struct Bound {
    pub launch: Launch,
    pub function: Function,
}

#[derive(Default)]
pub struct Compiled {
    /// The launches of each op.
    pub ops: Vec<Vec<Bound>>,
    /// Launches that stand for a run of ops in the steps that they have a grid for. They are in the order of their first ops.
    pub chains: Vec<(Range<usize>, Bound)>,
}

/// Programs by their handles, and those that are waiting to be launched. A step's stages follow one another with no
/// copy between them, so they go as one graph, in which each kernel may start before the last has finished.
#[derive(Default)]
pub struct Programs {
    pub compiled: Vec<Compiled>,
    queued: Vec<(usize, Sizes)>,
    graphs: Recordings<Graph>,
}

impl Programs {
    pub fn queue(&mut self, context: &Arc<Context>, program: usize, sizes: Sizes) -> Result<()> {
        // A kernel may read what its own program wrote last time before it waits for anything.
        if self.queued.iter().any(|&(queued, _)| queued == program) {
            self.flush(context)?;
        }
        self.queued.push((program, sizes));
        Ok(())
    }

    /// Comes before anything else is put on the stream.
    pub fn flush(&mut self, context: &Arc<Context>) -> Result<()> {
        let launched = if self.queued.is_empty() { Ok(()) } else { self.launch_queued(context) };
        self.queued.clear();
        launched
    }

    /// Records the graph that `step` will have, if it is one that gets one.
    pub fn rehearse(&mut self, context: &Arc<Context>, step: &[(usize, Sizes)]) -> Result<()> {
        self.flush(context)?;
        self.graphs.of(step, || Graph::record(context, || launch_step(context, &self.compiled, step))).map(drop)
    }

    fn launch_queued(&mut self, context: &Arc<Context>) -> Result<()> {
        let launch_all = || launch_step(context, &self.compiled, &self.queued);
        match self.graphs.of(&self.queued, || Graph::record(context, launch_all))? {
            Some(graph) => graph.replay(),
            None => launch_all(),
        }
    }
}

fn launch_step(context: &Context, compiled: &[Compiled], step: &[(usize, Sizes)]) -> Result<()> {
    launch(context, step.iter().flat_map(|&(program, sizes)| compiled[program].launches(sizes)))
}

impl Compiled {
    fn launches(&self, sizes: Sizes) -> impl Iterator<Item = (&Bound, Sizes)> {
        let mut chains = self.chains.iter().filter(move |(_, it)| it.launch.runs_in(&sizes)).peekable();
        let mut covered = 0;
        let of_op = move |(index, own)| match chains.next_if(|(ops, _)| ops.start == index) {
            Some((ops, chain)) => {
                covered = ops.end;
                slice::from_ref(chain)
            }
            None if index < covered => &[],
            None => Vec::as_slice(own),
        };
        self.ops.iter().enumerate().flat_map(of_op).map(move |bound| (bound, sizes))
    }

    /// Queues it at once, and as no graph.
    pub fn launch(&self, context: &Context, sizes: Sizes) -> Result<()> {
        launch(context, self.launches(sizes))
    }

    /// Times each op by itself, and so takes no chains.
    pub fn run_timed(&self, context: &Arc<Context>, sizes: Sizes) -> Result<Vec<Duration>> {
        let marks = (0..=self.ops.len()).map(|_| Event::new(context, true)).collect::<Result<Vec<_>>>()?;
        marks[0].record()?;
        for (launches, mark) in self.ops.iter().zip(&marks[1..]) {
            launch(context, launches.iter().map(|bound| (bound, sizes)))?;
            mark.record()?;
        }
        marks.windows(2).map(|pair| pair[1].since(&pair[0])).collect()
    }
}

/// The one place where kernels are launched. The first waits for all earlier work, and kernels rely on that to read
/// what earlier steps wrote before they call `wait_for_inputs`.
fn launch<'a>(context: &Context, launches: impl Iterator<Item = (&'a Bound, Sizes)>) -> Result<()> {
    let mut parameters = Vec::new();
    let mut starts = Vec::new();
    let mut overlaps = false;
    for (Bound { launch, function }, sizes) in launches {
        let Some(grid) = launch.grid(&sizes)? else { continue };
        parameters.clear();
        starts.clear();
        let mut parent = None;
        for argument in &launch.args {
            let bytes: &[u8] = match argument.arg {
                Arg::Encoded(ref map) => &map.0,
                Arg::Counted => &row_count(launch.count(&sizes))?.to_le_bytes(),
                Arg::Pointer(number) | Arg::Wide(number) => &number.to_le_bytes(),
                Arg::Word(word) => &word.to_le_bytes(),
                Arg::Float(number) => &number.to_le_bytes(),
                Arg::RowsOf(value) => &row_count(sizes.rows(value))?.to_le_bytes(),
                Arg::Sequences => &row_count(sizes.sequences)?.to_le_bytes(),
                Arg::Singles => &row_count(sizes.singles)?.to_le_bytes(),
                Arg::Value(_) | Arg::Weight(_) | Arg::Workspace(_) | Arg::Counters | Arg::Map(..) => {
                    unreachable!("pointers are bound")
                }
            };
            parameters.resize(parameters.len().next_multiple_of(bytes.len().min(TensorMap::ALIGNMENT)), 0);
            if argument.parent.is_none() || argument.parent != parent {
                starts.push(parameters.len());
            }
            parent = argument.parent;
            parameters.extend_from_slice(bytes);
        }
        let geometry = Geometry {
            grid,
            threads: launch.threads as u32,
            shared_bytes: launch.shared_bytes as u32,
            overlaps,
            is_cooperative: launch.is_cooperative,
            is_clustered: launch.is_clustered,
        };
        // SAFETY: `signature::check` has held the arguments to the kernel's declaration, and the back end keeps its
        // modules for as long as its programs.
        unsafe { context.launch(*function, &geometry, Parameters { bytes: &parameters, starts: &starts }) }?;
        overlaps = context.target.has_dependent_launch();
    }
    Ok(())
}

/// Kernels take it as a word, and compute offsets from it in 64 bits.
fn row_count(rows: usize) -> Result<u32> {
    rows.try_into().map_err(|_| Error::Invalid(format!("a GPU takes fewer than 2^32 rows at once, not {rows}")))
}
