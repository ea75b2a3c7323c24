//! Carries the blocks of the CPU's caches to the GPU that has its layers on loan, and the new ones back.
//!
//! Every back end lays a cache out alike, and a block has the same index in its stand-in as at home.

use std::ops::Range;

use ternion_plan::{Address, BLOCK_TOKENS, CachePool, LentCache, Result, Rows, Value};

use super::Executor;
use super::device::Device;
use crate::step::Step;

/// The most that one copy carries, unless a block is larger. A back end keeps room for each read that is under way.
const RUN_BYTES: usize = 256 << 10;

/// A run of blocks on its way home.
pub struct Returning {
    pub segment: usize,
    home: Value,
    blocks: Range<usize>,
    ticket: usize,
}

/// The blocks of the streamed step that is running. Each list is of one pool, and sorted.
#[derive(Default)]
pub struct LentBlocks {
    /// Those that have tokens of earlier steps.
    old: [Vec<u32>; 2],
    /// Those that get the step's.
    new: [Vec<u32>; 2],
    returning: Vec<Returning>,
    bytes: Vec<u8>,
}

impl LentBlocks {
    pub fn begin(&mut self, step: &Step) {
        self.returning.clear();
        for pool in CachePool::ALL.map(|pool| pool as usize) {
            let (old, new) = (&mut self.old[pool], &mut self.new[pool]);
            old.clear();
            new.clear();
            for &[first, count] in step.spans.iter().filter(|_| !step.table_starts[pool].is_empty()) {
                let table = &step.tables[step.table_starts[pool][first as usize] as usize..];
                let start = step.positions[first as usize] as usize;
                old.extend(&table[..start.div_ceil(BLOCK_TOKENS)]);
                new.extend(&table[start / BLOCK_TOKENS..(start + count as usize).div_ceil(BLOCK_TOKENS)]);
            }
            for blocks in [old, new] {
                blocks.sort_unstable();
                blocks.dedup();
            }
        }
    }
}

/// The runs of neighbours among the `blocks` of the pool of `cache`.
fn runs(blocks: &[Vec<u32>; 2], cache: Value) -> Vec<Range<usize>> {
    let of_pool = CachePool::ALL.into_iter().zip(blocks).filter(|&(pool, _)| cache.rows == Rows::Blocks(pool));
    let neighbours = of_pool.flat_map(|(_, blocks)| blocks.chunk_by(|&a, &b| a + 1 == b));
    let runs = neighbours.flat_map(|run| run.chunks(RUN_BYTES.div_ceil(cache.row_bytes())));
    runs.map(|run| run[0] as usize..run[0] as usize + run.len()).collect()
}

fn address_of(device: &Device, cache: Value, block: usize) -> Address {
    let start = device.address(cache).expect("a cache lasts");
    Address { offset: start.offset + (block * cache.row_bytes()) as u64, ..start }
}

impl Executor {
    /// Comes before a segment runs.
    pub(super) fn lend_blocks(&mut self, program: usize, segment: usize) -> Result<()> {
        let Some([lender, borrower]) = self.parties(program) else { return Ok(()) };
        for LentCache { home, stand_in, is_written } in self.programs[program].segments[segment].lent_caches.clone() {
            self.return_blocks(program, |it| it.home == home)?;
            // A layer that uses another's cache finds the step's tokens there too.
            let new = if is_written { Vec::new() } else { runs(&self.lent_blocks.new, home) };
            let mut bytes = std::mem::take(&mut self.lent_blocks.bytes);
            for blocks in runs(&self.lent_blocks.old, home).into_iter().chain(new) {
                bytes.resize(blocks.len() * home.row_bytes(), 0);
                self.on(lender, |it| it.backend.read(address_of(it, home, blocks.start), &mut bytes))?;
                self.on(borrower, |it| it.backend.write(address_of(it, stand_in, blocks.start), &bytes))?;
            }
            self.lent_blocks.bytes = bytes;
        }
        Ok(())
    }

    /// Starts to read what a segment has appended.
    pub(super) fn send_blocks_back(&mut self, program: usize, segment: usize) -> Result<()> {
        let Some([_, borrower]) = self.parties(program) else { return Ok(()) };
        let lent = self.programs[program].segments[segment].lent_caches.clone();
        for LentCache { home, stand_in, .. } in lent.into_iter().filter(|it| it.is_written) {
            for blocks in runs(&self.lent_blocks.new, home) {
                let length = blocks.len() * home.row_bytes();
                let ticket =
                    self.on(borrower, |it| it.backend.start_read(address_of(it, stand_in, blocks.start), length))?;
                self.lent_blocks.returning.push(Returning { segment, home, blocks, ticket });
            }
        }
        Ok(())
    }

    /// Waits for the runs that are due, and puts them in their caches. The GPU is best at a later segment meanwhile.
    pub(super) fn return_blocks(&mut self, program: usize, is_due: impl Fn(&Returning) -> bool) -> Result<()> {
        let Some([lender, borrower]) = self.parties(program) else { return Ok(()) };
        let mut bytes = std::mem::take(&mut self.lent_blocks.bytes);
        for Returning { home, blocks, ticket, .. } in
            Vec::from_iter(self.lent_blocks.returning.extract_if(.., |it| is_due(it)))
        {
            bytes.resize(blocks.len() * home.row_bytes(), 0);
            self.on(borrower, |it| it.backend.finish_read(ticket, &mut bytes))?;
            self.on(lender, |it| it.backend.write(address_of(it, home, blocks.start), &bytes))?;
        }
        self.lent_blocks.bytes = bytes;
        Ok(())
    }

    /// The lender and the borrower, if the program is a streamed one.
    fn parties(&self, program: usize) -> Option<[usize; 2]> {
        self.programs[program].streaming.as_ref().map(|it| [it.lender, it.borrower])
    }
}
