//! Runs a program's segments, and carries values from one device to another through the host.

use std::ops::Range;

use ternion_plan::{Result, Rows, Sizes, Value};

use super::{Executor, Timing};
use crate::step::Step;

/// The fewest tokens in a chunk. With fewer, a device is bound by reading its weights, which it does once for each.
const LEAST_CHUNK: usize = 128;
/// The first chunk and the last leave devices idle, so there are this many for each device if the step is long enough.
const CHUNKS_PER_DEVICE: usize = 3;

/// A value on its way from a device.
struct Parcel {
    value: Value,
    /// Which chunk of the step it is of.
    chunk: usize,
    /// The device and its ticket, until the bytes have been collected.
    read: Option<(usize, usize)>,
    bytes: Vec<u8>,
}

/// The parcels of the stage that is running. Their room is kept for the next, so that decode allocates nothing.
#[derive(Default)]
pub struct Parcels {
    under_way: Vec<Parcel>,
    spare: Vec<Vec<u8>>,
}

impl Parcels {
    fn discard(&mut self, is_done: impl Fn(&Parcel) -> bool) {
        self.spare.extend(self.under_way.extract_if(.., |parcel| is_done(parcel)).map(|parcel| parcel.bytes));
    }
}

impl Executor {
    /// Runs a program over the whole step.
    pub(super) fn run_program(&mut self, program: usize) -> Result<()> {
        for segment in 0..self.programs[program].segments.len() {
            self.run_segment(program, segment, 0, self.sizes)?;
        }
        self.parcels.discard(|_| true);
        Ok(())
    }

    /// The chunks that devices work on at the same time, if `tokens` are enough for that.
    pub(super) fn chunks(&self, tokens: usize) -> Option<Vec<Range<usize>>> {
        let count = (tokens / LEAST_CHUNK).min(CHUNKS_PER_DEVICE * self.devices.len());
        let length = tokens.div_ceil(count.max(1));
        (self.overlaps && count > 1)
            .then(|| (0..tokens).step_by(length).map(|at| at..tokens.min(at + length)).collect())
    }

    /// Runs the body in waves. In each, a segment takes the chunk that the one before it had in the last. A GPU's work is
    /// only queued, so the host is free to wait for an earlier chunk, or to work on that itself.
    pub(super) fn run_in_chunks(&mut self, program: usize, step: &Step, chunks: &[Range<usize>]) -> Result<()> {
        let parts = Vec::from_iter(chunks.iter().map(|tokens| step.part(tokens.clone())));
        let segments = self.programs[program].segments.len();
        // Each chunk overwrites what the body keeps for later stages, so that is put together on the host.
        let results = self.results_of_body(program);
        for wave in 0..parts.len() + segments - 1 {
            for segment in wave.saturating_sub(parts.len() - 1)..segments.min(wave + 1) {
                let (chunk, device) = (wave - segment, self.programs[program].segments[segment].device);
                let (ports, capacity, sizes) = (self.ports, self.capacity, parts[chunk].sizes(self.capacity));
                self.write_ngrams(device, &chunks[chunk])?;
                self.on(device, |it| it.write_inputs(&parts[chunk], ports, capacity))?;
                self.run_segment(program, segment, chunk, sizes)?;
                for &(_, result) in results.iter().filter(|&&(writer, _)| writer == segment) {
                    if !self.programs[program].segments[segment].sends.contains(&result) {
                        self.send(program, device, result, chunk, sizes)?;
                    }
                }
                if segment + 1 == segments {
                    let is_result = |value| results.iter().any(|&(_, result)| result == value);
                    self.parcels.discard(|parcel| parcel.chunk == chunk && !is_result(parcel.value));
                }
            }
        }
        for (writer, result) in results {
            let home = self.programs[program].segments[writer].device;
            for (chunk, tokens) in chunks.iter().enumerate() {
                self.deliver(program, home, result, chunk, tokens.start)?;
            }
        }
        self.parcels.discard(|_| true);
        Ok(())
    }

    /// The hidden states that last, each after the segment that writes it.
    fn results_of_body(&self, program: usize) -> Vec<(usize, Value)> {
        let body = &self.programs[program];
        let mut results = Vec::new();
        for (index, segment) in body.segments.iter().enumerate() {
            let written = body.steps[segment.steps.clone()].iter().flat_map(|step| step.op.operands().writes);
            let is_kept = |&it: &Value| it.rows == Rows::Tokens && self.devices[segment.device].address(it).is_some();
            results.extend(written.filter(is_kept).map(|value| (index, value)));
        }
        results
    }

    fn run_segment(&mut self, program: usize, segment: usize, chunk: usize, sizes: Sizes) -> Result<()> {
        let device = self.programs[program].segments[segment].device;
        self.lend_blocks(program, segment)?;
        if let Some(layer) = self.programs[program].segments[segment].brings {
            self.on(device, |it| it.backend.bring(layer))?;
        }
        for index in 0..self.programs[program].segments[segment].receives.len() {
            self.deliver(program, device, self.programs[program].segments[segment].receives[index], chunk, 0)?;
        }
        let handle = self.devices[device].handle(program, segment);
        if self.profile.is_some() {
            let times = self.on(device, |it| it.backend.run_timed(handle, sizes))?;
            let lowered = &self.programs[program];
            let steps = &lowered.steps[lowered.segments[segment].steps.clone()];
            self.profile.iter_mut().for_each(|profile| Timing::add_all(profile, lowered.class, steps, &times));
        } else {
            self.on(device, |it| it.backend.run(handle, sizes))?;
        }
        for index in 0..self.programs[program].segments[segment].sends.len() {
            self.send(program, device, self.programs[program].segments[segment].sends[index], chunk, sizes)?;
        }
        self.send_blocks_back(program, segment)?;
        // It must be at work while the host waits for another device, or is one.
        if segment + 1 < self.programs[program].segments.len() {
            self.on(device, |it| it.backend.submit())?;
        }
        self.return_blocks(program, |it| it.segment < segment)
    }

    fn send(&mut self, program: usize, device: usize, value: Value, chunk: usize, sizes: Sizes) -> Result<()> {
        let mut bytes = self.parcels.spare.pop().unwrap_or_default();
        bytes.resize(sizes.bytes(value) as usize, 0);
        let ticket = self.on(device, |it| it.backend.start_read(it.address_in(program, value), bytes.len()))?;
        self.parcels.under_way.push(Parcel { value, chunk, read: Some((device, ticket)), bytes });
        Ok(())
    }

    /// Waits for a parcel's bytes, and gives its index.
    fn collect_parcel(&mut self, value: Value, chunk: usize) -> Result<usize> {
        let index = self.parcels.under_way.iter().rposition(|parcel| (parcel.value, parcel.chunk) == (value, chunk));
        let index = index.expect("a value is sent before it is received");
        let Parcel { read, bytes, .. } = &mut self.parcels.under_way[index];
        if let Some((source, ticket)) = read.take() {
            let source = &mut self.devices[source];
            source.backend.finish_read(ticket, bytes).map_err(|error| source.blame(error))?;
        }
        Ok(index)
    }

    fn deliver(&mut self, program: usize, device: usize, value: Value, chunk: usize, first_row: usize) -> Result<()> {
        let index = self.collect_parcel(value, chunk)?;
        let device = &mut self.devices[device];
        let mut address = device.address_in(program, value);
        address.offset += (first_row * value.row_bytes()) as u64;
        device.backend.write(address, &self.parcels.under_way[index].bytes).map_err(|error| device.blame(error))
    }
}
