//! A cached config or template that a repair is about to replace, and that a user may have edited.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use crate::integrity::MAX_HASHED_BYTES;
use crate::{Result, cache};

pub struct Edit {
    /// The file's place in its snapshot.
    path: PathBuf,
    bytes: Vec<u8>,
}

impl Edit {
    /// What `source` holds for the snapshot's file `path`, if that is a kind that people edit, and is text.
    pub fn read(source: &Path, path: &Path) -> Option<Self> {
        let is_text = path.extension().is_some_and(|extension| extension == "json" || extension == "jinja");
        if !is_text || fs::metadata(source).ok()?.len() > MAX_HASHED_BYTES {
            return None;
        }
        let bytes = fs::read(source).ok().filter(|bytes| !bytes.contains(&0))?;
        Some(Self { path: path.into(), bytes })
    }

    /// Saves it beside its place, unless it is the hub's file `original` or was cut from that.
    pub fn keep_unless_part_of(self, original: &Path) -> Result<()> {
        if fs::read(original).is_ok_and(|original| original.starts_with(&self.bytes)) {
            return Ok(());
        }
        let mut copies = (1..).map(|number| self.path.with_added_extension(format!("edited-{number}")));
        let copy = copies.find(|copy| !copy.exists()).expect("the numbers have no end");
        cache::create(&copy, |copy| File::create_new(copy)?.write_all(&self.bytes))?;
        tracing::warn!("the changed file is kept as {}", copy.display());
        Ok(())
    }
}
