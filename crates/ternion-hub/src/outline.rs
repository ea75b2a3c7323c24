//! Stand-ins for files of weights: each has the real one's header and length, and a hole for the rest.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;

use ternion_formats::gguf::Header;

use crate::client::{Client, RemoteFile};
use crate::{Error, Result, cache, fetch};

/// A longer header of safetensors is refused when it is read.
const MOST_HEADER_BYTES: u64 = 100 << 20;
const MOST_FACTOR_BYTES: u64 = 1 << 16;

/// Writes whatever is read through it.
struct Tee<'a, R>(R, &'a File);

impl<R: Read> Read for Tee<'_, R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(out)?;
        self.1.write_all(&out[..count]).map(|()| count)
    }
}

pub fn write(client: &Client, remote: &RemoteFile, path: &Path) -> Result<()> {
    let file = cache::create(path, |path| File::create(path))?;
    let mut start = Tee(client.read(remote, 0)?.1, &file);
    if fetch::is_gguf(&remote.name) {
        let header = Header::read(&Path::new(client.name.model).join(&remote.name), start, remote.len)?;
        // RoPE's factors are part of the configuration, though they are stored as tensors.
        for tensor in header.tensors.iter().filter(|it| it.name.starts_with("rope_") && it.len <= MOST_FACTOR_BYTES) {
            let (first, rest) = client.read(remote, tensor.start)?;
            (&file).seek(SeekFrom::Start(first)).map_err(Error::io(path))?;
            let copied = io::copy(&mut rest.take(tensor.start + tensor.len - first), &mut &file);
            copied.map_err(|cause| client.error(&remote.name, cause))?;
        }
    } else {
        let mut length = [0; 8];
        let read = start.read_exact(&mut length).and_then(|()| {
            io::copy(&mut start.take(u64::from_le_bytes(length).min(MOST_HEADER_BYTES)), &mut io::sink())
        });
        read.map_err(|cause| client.error(&remote.name, cause))?;
    }
    file.set_len(remote.len).map_err(Error::io(path))
}
