//! Work on its way to the device, and results on their way back. Commands gather until something must follow them, so
//! a decode step is one submission, unless that would take too long.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use ternion_plan::Result;
use wgpu::{Buffer, BufferUsages, COPY_BUFFER_ALIGNMENT as WORD, CommandEncoder, MapMode};

use crate::device::Gpu;
use crate::watchdog::Load;

/// The most that waits in host memory to be copied to the device.
const STAGED_BYTES: usize = 64 << 20;
/// A larger buffer for reading back is freed after use.
const SPARE_BYTES: u64 = 16 << 20;
const STAMPS: usize = 1024;

struct Read {
    staging: Buffer,
    /// Where the wanted bytes start in it.
    skip: usize,
    submission: Option<u64>,
}

pub struct Queue {
    encoder: Option<CommandEncoder>,
    /// Of the commands in `encoder`.
    pub load: Load,
    staged: usize,
    reads: HashMap<usize, Read>,
    tickets: usize,
    spare: Vec<Buffer>,
    /// wgpu does not report a command that Metal abandons. So a read ends with its ticket's stamp, copied from here.
    stamps: Buffer,
    device: Arc<Gpu>,
}

impl Queue {
    pub fn new(device: Arc<Gpu>) -> Result<Self> {
        let stamps = device.buffer(WORD * STAMPS as u64, BufferUsages::COPY_SRC | BufferUsages::COPY_DST)?;
        device.queue.write_buffer(&stamps, 0, bytemuck::cast_slice(&Vec::from_iter((0..STAMPS).map(stamp))));
        Ok(Self {
            device,
            encoder: None,
            load: Load::default(),
            staged: 0,
            reads: HashMap::new(),
            tickets: 0,
            spare: Vec::new(),
            stamps,
        })
    }

    pub fn encoder(&mut self) -> &mut CommandEncoder {
        self.encoder.get_or_insert_with(|| self.device.raw.create_command_encoder(&Default::default()))
    }

    /// Submits any commands that have gathered.
    pub fn flush(&mut self) -> Result<()> {
        if self.encoder.is_some() { self.submit().map(drop) } else { Ok(()) }
    }

    fn submit(&mut self) -> Result<u64> {
        self.staged = 0;
        self.load = Load::default();
        let submission = self.device.submit(self.encoder.take())?;
        for read in self.reads.values_mut().filter(|read| read.submission.is_none()) {
            // A failure shows when the range is asked for.
            read.staging.map_async(MapMode::Read, .., drop);
            read.submission = Some(submission);
        }
        Ok(submission)
    }

    /// Waits until all is done.
    pub fn drain(&mut self) -> Result<()> {
        let submission = self.submit()?;
        self.device.wait(submission)
    }

    pub fn write(&mut self, to: &Buffer, offset: u64, bytes: &[u8]) -> Result<()> {
        let words = whole_words(offset, bytes.len());
        if words != (offset..offset + bytes.len() as u64) {
            let mut merged = vec![0; (words.end - words.start) as usize];
            let ticket = self.start_read(to, words.start, merged.len())?;
            self.finish_read(ticket, &mut merged)?;
            merged[(offset - words.start) as usize..][..bytes.len()].copy_from_slice(bytes);
            return self.write(to, words.start, &merged);
        }
        // wgpu puts writes ahead of the commands that are submitted with them.
        self.flush()?;
        for (part, offset) in bytes.chunks(STAGED_BYTES).zip((offset..).step_by(STAGED_BYTES)) {
            if self.staged + part.len() > STAGED_BYTES {
                self.drain()?;
            }
            self.device.queue.write_buffer(to, offset, part);
            self.staged += part.len();
        }
        self.device.check()
    }

    pub fn start_read(&mut self, from: &Buffer, offset: u64, bytes: usize) -> Result<usize> {
        let words = whole_words(offset, bytes);
        let length = words.end - words.start;
        let size = if length > SPARE_BYTES { length } else { length.next_power_of_two().max(256) } + WORD;
        let staging = match self.spare.iter().position(|buffer| buffer.size() == size) {
            Some(at) => self.spare.swap_remove(at),
            None => self.device.buffer(size, BufferUsages::MAP_READ | BufferUsages::COPY_DST)?,
        };
        self.tickets += 1;
        let stamps = self.stamps.clone();
        let place = WORD * (self.tickets % STAMPS) as u64;
        self.encoder().copy_buffer_to_buffer(from, words.start, &staging, 0, length);
        self.encoder().copy_buffer_to_buffer(&stamps, place, &staging, size - WORD, WORD);
        self.reads.insert(self.tickets, Read { staging, skip: (offset - words.start) as usize, submission: None });
        Ok(self.tickets)
    }

    pub fn finish_read(&mut self, ticket: usize, out: &mut [u8]) -> Result<()> {
        // A step that was queued ahead starts now, too.
        let flushed = self.flush();
        let read = self.reads.remove(&ticket);
        flushed?;
        let Some(Read { staging, skip, submission: Some(submission) }) = read else {
            return Err(self.device.lost("a result was never sent"));
        };
        self.device.wait(submission)?;
        let view = staging.get_mapped_range(..).map_err(|why| self.device.lost(why))?;
        if !view.ends_with(&stamp(ticket).to_ne_bytes()) {
            return Err(self.device.lost("it abandoned its work"));
        }
        out.copy_from_slice(&view[skip..][..out.len()]);
        drop(view);
        staging.unmap();
        if staging.size() <= SPARE_BYTES {
            self.spare.push(staging);
        }
        Ok(())
    }
}

/// Never zero, which a new buffer holds.
fn stamp(ticket: usize) -> u32 {
    (ticket % STAMPS) as u32 + 1
}

/// Copies move nothing smaller.
fn whole_words(offset: u64, bytes: usize) -> Range<u64> {
    offset - offset % WORD..(offset + bytes as u64).next_multiple_of(WORD)
}
