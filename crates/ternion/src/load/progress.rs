//! Follows the loading of a plan's matrices, by what is read from their sources.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use ternion_plan::{ByteSource, Graph, Result, Weight};

struct Tally {
    done: AtomicU64,
    total: u64,
    listener: Arc<dyn Fn(u64, u64) + Send + Sync>,
}

struct Counted(Arc<dyn ByteSource>, Arc<Tally>);

impl ByteSource for Counted {
    fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let Self(source, tally) = self;
        source.read_at(offset, out)?;
        // A back end may read a part of a matrix twice.
        let done = tally.done.fetch_add(out.len() as u64, Relaxed) + out.len() as u64;
        (tally.listener)(done.min(tally.total), tally.total);
        Ok(())
    }
}

pub fn follow(graph: &mut Graph, listener: Arc<dyn Fn(u64, u64) + Send + Sync>) {
    let tally = Arc::new(Tally { done: AtomicU64::new(0), total: graph.weights().map(Weight::bytes).sum(), listener });
    graph.wrap_sources(|source| Arc::new(Counted(source, tally.clone())));
}
