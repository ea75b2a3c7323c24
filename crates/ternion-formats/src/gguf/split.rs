//! The files of a GGUF model: one, or those that `NAME-00001-of-0000N.gguf` starts.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::header::{Entry, Header};
use super::types::Type;
use crate::json::Object;
use crate::tensor::{Shard, Tensor};
use crate::{Error, Result, file};

/// Each is kept open, and systems commonly allow a process 1,024 files.
const MAX_PARTS: usize = 512;

pub type Stored = Tensor<Type>;
/// Tensors by their stored names.
pub type Tensors = HashMap<String, Arc<Stored>>;

/// The first part's metadata, the tensors of all parts, and the parts in order. `path` may be any of them.
pub fn read(path: &Path) -> Result<(Object, Tensors, Vec<PathBuf>)> {
    let mut tensors = Tensors::new();
    let given = read_part(path, &mut tensors)?;
    let (given_index, count) = place(&given)?;
    let mut first = None;
    let mut paths = vec![path.to_owned(); count];
    for index in (0..count).filter(|&index| index != given_index) {
        let sibling = sibling(path, [given_index, index], count)?;
        let metadata = read_part(&sibling, &mut tensors)?;
        if place(&metadata)? != (index, count) {
            return Err(Error::file(
                &sibling,
                format_args!("this is not part {} of {count}, as its name says", index + 1),
            ));
        }
        first = first.or((index == 0).then_some(metadata));
        paths[index] = sibling;
    }
    let metadata = first.unwrap_or(given);
    let key = "split.tensors.count";
    match metadata.integer(key, 0..=usize::MAX)?.filter(|&stated| count > 1 && stated != tensors.len()) {
        Some(stated) => Err(metadata.error(key, format_args!("is {stated}, but the parts have {}", tensors.len()))),
        None => Ok((metadata, tensors, paths)),
    }
}

fn read_part(path: &Path, tensors: &mut Tensors) -> Result<Object> {
    let (file, len) = file::open(path)?;
    let header = Header::read(path, &file, len)?;
    let shard = Arc::new(Shard { path: path.into(), file });
    for Entry { name, dtype, shape, start, len } in header.tensors {
        let tensor = Tensor { name: name.clone(), dtype, shape, shard: shard.clone(), start, len };
        if let Some(earlier) = tensors.insert(name, Arc::new(tensor)) {
            return Err(earlier.error("is also in another part"));
        }
    }
    Ok(header.metadata)
}

/// A part's index, and the number of parts. A merged file may keep the keys, with a count of zero.
fn place(metadata: &Object) -> Result<(usize, usize)> {
    let count = metadata.integer("split.count", 0..=MAX_PARTS)?.unwrap_or(1).max(1);
    Ok((metadata.integer("split.no", 0..=count - 1)?.unwrap_or(0), count))
}

fn sibling(path: &Path, indices: [usize; 2], count: usize) -> Result<PathBuf> {
    let [own, other] = indices.map(|index| format!("-{:05}-of-{count:05}", index + 1));
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let (start, end) = name.rsplit_once(&own).ok_or_else(|| {
        Error::file(
            path,
            format_args!("this is one of {count} parts, and needs `{own}` in its name to find the others"),
        )
    })?;
    Ok(path.with_file_name(format!("{start}{other}{end}")))
}
