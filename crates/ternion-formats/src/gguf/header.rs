//! The header of one GGUF file: its metadata, and where each tensor lies.

use std::collections::HashSet;
use std::io::Read;
use std::path::Path;

use serde_json::Map;

use super::reader::Reader;
use super::types::Type;
use crate::json::Object;
use crate::{Error, Result};

pub const MAGIC: [u8; 4] = *b"GGUF";
const MAX_KEYS: u64 = 1 << 16;
const MAX_TENSORS: u64 = 1 << 18;
const MAX_AXES: u32 = 4;
const MAX_ALIGNMENT: usize = 1 << 20;

/// All of a file that comes before its data.
pub struct Header {
    /// The keys and their values.
    pub metadata: Object,
    /// In the order of their data.
    pub tensors: Vec<Entry>,
}

/// Where a tensor lies.
pub struct Entry {
    /// Its whole name.
    pub name: String,
    /// How its weights are stored.
    pub dtype: Type,
    /// From the outermost axis, which the file lists last.
    pub shape: Vec<usize>,
    /// From the start of the file.
    pub start: u64,
    /// In bytes.
    pub len: u64,
}

impl Header {
    /// Reads no further than a buffer past the header. Errors call the file `path`.
    pub fn read(path: &Path, source: impl Read, file_len: u64) -> Result<Self> {
        let reader = &mut Reader::new(path, source, file_len);
        if file_len < MAGIC.len() as u64 || reader.bytes()? != MAGIC {
            return Err(Error::damaged(
                path,
                "this is not a GGUF file; give one, or the folder that holds config.json",
            ));
        }
        match reader.u32()? {
            2 | 3 => {}
            version if version.swap_bytes() <= 3 => return Err(Error::file(path, "big-endian GGUF is not supported")),
            version => return Err(Error::file(path, format_args!("this is GGUF version {version}, and not 2 or 3"))),
        }
        let tensors = reader.count("tensors", 24, MAX_TENSORS)?;
        let keys = reader.count("keys", 13, MAX_KEYS)?;

        let mut entries = Map::new();
        for _ in 0..keys {
            let key = reader.string()?;
            if entries.insert(key.clone(), reader.value()?).is_some() {
                return Err(reader.malformed(format_args!("`{key:.100}` is there twice")));
            }
        }
        let metadata = Object::new(path, entries);
        let alignment = metadata.typed("general.alignment", "a power of two, up to 2^20", |value| {
            value.as_u64().filter(|&it| it.is_power_of_two() && it <= MAX_ALIGNMENT as u64)
        })?;
        let in_bitnet = metadata.string("general.architecture")?.is_some_and(|name| name.starts_with("bitnet"));

        let mut tensors = (0..tensors).map(|_| entry(path, reader, in_bitnet)).collect::<Result<Vec<_>>>()?;
        let mut names = HashSet::new();
        if let Some(twice) = tensors.iter().find(|tensor| !names.insert(&tensor.name)) {
            return Err(reader.malformed(format_args!("tensor `{:.100}` is there twice", twice.name)));
        }
        let alignment = alignment.unwrap_or(32);
        let data_start = reader.position.next_multiple_of(alignment);
        tensors.iter_mut().for_each(|tensor| tensor.start = tensor.start.saturating_add(data_start));
        tensors.sort_by_key(|tensor| tensor.start);
        measure(path, &mut tensors, file_len, alignment)?;
        Ok(Self { metadata, tensors })
    }
}

/// Its start is still from that of the data, and its length is not known yet.
fn entry(path: &Path, reader: &mut Reader<impl Read>, in_bitnet: bool) -> Result<Entry> {
    let name = reader.string()?;
    let axes = reader.u32()?;
    if !(1..=MAX_AXES).contains(&axes) {
        return Err(reader.malformed(format_args!("tensor `{name:.100}` has {axes} axes")));
    }
    let size = |_| reader.u64().map(|size| usize::try_from(size).unwrap_or(usize::MAX));
    let mut shape = (0..axes).map(size).collect::<Result<Vec<_>>>()?;
    shape.reverse();
    let dtype = Type::of(reader.u32()?, in_bitnet).map_err(|kind| {
        let remedy = "use another quantization of the model, such as Q4_K_M";
        Error::file(path, format_args!("tensor `{name:.100}` is {kind}, which is not supported; {remedy}"))
    })?;
    Ok(Entry { name, dtype, shape, start: reader.u64()?, len: 0 })
}

/// Works out each tensor's length, and checks that it ends before the next one, or the file, does.
fn measure(path: &Path, tensors: &mut [Entry], file_len: u64, alignment: u64) -> Result<()> {
    let limits: Vec<u64> = tensors.iter().skip(1).map(|next| next.start).chain([file_len]).collect();
    // Nothing but the room that they take tells the two forms of Q2_0 apart.
    let fills_rooms = |dtype: Type| {
        tensors.iter().zip(&limits).filter(|(tensor, _)| tensor.dtype == Type::Q2_0).all(|(tensor, limit)| {
            let spare = dtype.bytes(&tensor.shape).and_then(|len| limit.checked_sub(tensor.start)?.checked_sub(len));
            spare.is_some_and(|spare| spare < alignment)
        })
    };
    let two_bits = [Type::Q2_0, Type::Q2_0_G128].into_iter().find(|&dtype| fills_rooms(dtype));

    // Of a truncated file, this is the first thing to say.
    if let Some(last) = tensors.last().filter(|last| last.start > file_len) {
        return Err(truncated(path, file_len, last.start));
    }
    for (tensor, &limit) in tensors.iter_mut().zip(&limits) {
        let refuse = |problem: &str| Error::file(path, format_args!("tensor `{:.100}` {problem}", tensor.name));
        if tensor.dtype == Type::Q2_0 {
            let neither = "is Q2_0, but takes the room of neither 64- nor 128-weight blocks; is the file whole?";
            tensor.dtype = two_bits
                .ok_or_else(|| Error::damaged(path, format_args!("tensor `{:.100}` {neither}", tensor.name)))?;
        }
        let dtype = tensor.dtype;
        let shape = &tensor.shape;
        let len = dtype.bytes(shape).ok_or_else(|| refuse(&format!("cannot be {dtype} with the shape {shape:?}")))?;
        match tensor.start.saturating_add(len) {
            end if end > file_len => return Err(truncated(path, file_len, end)),
            end if end > limit => return Err(refuse("overlaps the next one")),
            _ => tensor.len = len,
        }
    }
    Ok(())
}

fn truncated(path: &Path, has: u64, needs: u64) -> Error {
    Error::damaged(
        path,
        format_args!("the file is truncated: it has {has} bytes but needs {needs} or more; download it again"),
    )
}
