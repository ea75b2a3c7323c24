//! GGUF's numbers, strings and arrays. Every length is held against the file's size and a limit before it is used.

use std::fmt::Display;
use std::io::{self, BufReader, Read};
use std::path::Path;

use serde_json::{Value, json};

use crate::{Error, Result};

/// Real headers reach 15 MB and a million values, nearly all of them the vocabulary's.
const MAX_HEADER_BYTES: u64 = 128 << 20;
const MAX_VALUES: u64 = 1 << 22;
const MAX_NESTING: usize = 4;

const STRING: u32 = 8;
const ARRAY: u32 = 9;

pub struct Reader<'a, R> {
    path: &'a Path,
    source: BufReader<R>,
    file_len: u64,
    /// The bytes that have been read.
    pub position: u64,
    /// The elements of the arrays so far.
    values: u64,
}

impl<'a, R: Read> Reader<'a, R> {
    pub fn new(path: &'a Path, source: R, file_len: u64) -> Self {
        Self { path, source: BufReader::with_capacity(64 << 10, source), file_len, position: 0, values: 0 }
    }

    pub fn malformed(&self, problem: impl Display) -> Error {
        Error::damaged(self.path, format_args!("the GGUF header is malformed: {problem}"))
    }

    /// Checks that the header can go on for `bytes` more.
    fn expect(&self, bytes: u64) -> Result<()> {
        match self.position.saturating_add(bytes) {
            end if end > self.file_len => {
                let problem = format_args!("its header needs {end} bytes or more, but it has {}", self.file_len);
                Err(Error::damaged(self.path, format_args!("the file is truncated or damaged: {problem}")))
            }
            end if end > MAX_HEADER_BYTES => Err(self.malformed(format!("it is over {} MiB", MAX_HEADER_BYTES >> 20))),
            _ => Ok(()),
        }
    }

    fn fill(&mut self, out: &mut [u8]) -> Result<()> {
        self.position += out.len() as u64;
        self.source.read_exact(out).map_err(|cause| match cause.kind() == io::ErrorKind::UnexpectedEof {
            true => Error::damaged(self.path, "the file ends within its header; download it again"),
            false => Error::io(self.path)(cause),
        })
    }

    pub fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.expect(N as u64)?;
        self.fill(&mut bytes).map(|()| bytes)
    }

    pub fn u32(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    pub fn u64(&mut self) -> Result<u64> {
        self.bytes().map(u64::from_le_bytes)
    }

    /// A count of things that take at least `least_bytes` each.
    pub fn count(&mut self, what: &str, least_bytes: u64, most: u64) -> Result<usize> {
        let count = self.u64()?;
        if count > most {
            return Err(self.malformed(format_args!("it declares {count} {what}, and the limit is {most}")));
        }
        self.expect(count * least_bytes).map(|()| count as usize)
    }

    pub fn string(&mut self) -> Result<String> {
        let mut bytes = vec![0; self.count("bytes in a string", 1, MAX_HEADER_BYTES)?];
        self.fill(&mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// A type, and a value of that type.
    pub fn value(&mut self) -> Result<Value> {
        let kind = self.u32()?;
        self.value_of(kind, 0)
    }

    fn value_of(&mut self, kind: u32, depth: usize) -> Result<Value> {
        // JSON has no infinities, so they take transformers' spelling.
        let float =
            |number: f64| if number.is_finite() { json!(number) } else { json!({"__float__": number.to_string()}) };
        Ok(match kind {
            0 => u8::from_le_bytes(self.bytes()?).into(),
            1 => i8::from_le_bytes(self.bytes()?).into(),
            2 => u16::from_le_bytes(self.bytes()?).into(),
            3 => i16::from_le_bytes(self.bytes()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.bytes()?).into(),
            6 => float(f32::from_le_bytes(self.bytes()?).into()),
            7 => (self.bytes()? != [0]).into(),
            STRING => self.string()?.into(),
            ARRAY => self.array(depth)?,
            10 => self.u64()?.into(),
            11 => i64::from_le_bytes(self.bytes()?).into(),
            12 => float(f64::from_le_bytes(self.bytes()?)),
            _ => return Err(self.malformed(format_args!("a value has the unknown type {kind}"))),
        })
    }

    fn array(&mut self, depth: usize) -> Result<Value> {
        if depth == MAX_NESTING {
            return Err(self.malformed(format_args!("its arrays are nested more than {MAX_NESTING} deep")));
        }
        let kind = self.u32()?;
        let len = self.count("elements in an array", if matches!(kind, STRING | ARRAY) { 8 } else { 1 }, MAX_VALUES)?;
        self.values += len as u64;
        if self.values > MAX_VALUES {
            return Err(self.malformed(format_args!("its arrays have more than {MAX_VALUES} elements in all")));
        }
        (0..len).map(|_| self.value_of(kind, depth + 1)).collect()
    }
}
