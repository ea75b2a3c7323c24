//! Copies between host and device. All go through pinned memory, so that none makes the host wait for the stream.

use std::collections::VecDeque;
use std::sync::Arc;

use ternion_plan::{Error, Result};

use crate::driver::{Context, Copier, DeviceMemory, PinnedMemory};

const UPLOAD_SLOTS: usize = 4;
const UPLOAD_SLOT_BYTES: usize = 1 << 20;
/// Enough for the tokens of any step, so that decode never has to grow one.
const LEAST_DOWNLOAD_BYTES: usize = 1 << 12;

struct Download {
    memory: PinnedMemory,
    awaited: bool,
}

pub struct Transfers {
    context: Arc<Context>,
    copier: Option<Copier>,
    /// The one used longest ago is first.
    uploads: VecDeque<PinnedMemory>,
    /// By ticket.
    downloads: Vec<Download>,
}

impl Transfers {
    pub fn new(context: &Arc<Context>, copier: Option<Copier>) -> Result<Self> {
        let uploads =
            (0..UPLOAD_SLOTS).map(|_| PinnedMemory::new(context, UPLOAD_SLOT_BYTES)).collect::<Result<_>>()?;
        Ok(Self { context: context.clone(), copier, uploads, downloads: Vec::new() })
    }

    pub fn write(&mut self, to: &DeviceMemory, offset: u64, bytes: &[u8]) -> Result<()> {
        for (piece, offset) in bytes.chunks(UPLOAD_SLOT_BYTES).zip((offset..).step_by(UPLOAD_SLOT_BYTES)) {
            let slot = &mut self.uploads[0];
            slot.contents()?[..piece.len()].copy_from_slice(piece);
            slot.upload(to, offset, piece.len(), self.copier.as_ref())?;
            self.uploads.rotate_left(1);
        }
        Ok(())
    }

    pub fn start_read(&mut self, from: &DeviceMemory, offset: u64, bytes: usize) -> Result<usize> {
        let fresh = || PinnedMemory::new(&self.context, bytes.next_power_of_two().max(LEAST_DOWNLOAD_BYTES));
        let ticket = self.downloads.iter().position(|download| !download.awaited).unwrap_or(self.downloads.len());
        match self.downloads.get_mut(ticket) {
            None => self.downloads.push(Download { memory: fresh()?, awaited: false }),
            Some(download) if download.memory.bytes < bytes => download.memory = fresh()?,
            Some(_) => {}
        }
        self.downloads[ticket].memory.download(from, offset, bytes, self.copier.as_ref())?;
        self.downloads[ticket].awaited = true;
        Ok(ticket)
    }

    pub fn finish_read(&mut self, ticket: usize, out: &mut [u8]) -> Result<()> {
        let download = self.downloads.get_mut(ticket).filter(|download| download.awaited);
        let download = download.ok_or_else(|| Error::Invalid(format!("no read has ticket {ticket}")))?;
        download.awaited = false;
        out.copy_from_slice(&download.memory.contents()?[..out.len()]);
        Ok(())
    }
}
