//! A hash of a checkpoint's contents, which tells one model from another wherever each is kept.

use std::fs::File;
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use sha2::{Digest, Sha256};

use crate::{Error, Result, file, shards};

/// Weights are hashed in pieces, so that all cores can work on one file. Stored digests depend on this size.
const PIECE_BYTES: u64 = 4 << 20;

/// The files that a checkpoint is read from.
pub struct Sources {
    pub(crate) texts: Vec<PathBuf>,
    pub(crate) weights: Vec<PathBuf>,
}

struct Piece<'a> {
    path: &'a Path,
    file: &'a File,
    offset: u64,
    len: usize,
}

impl Sources {
    /// Those of a folder of safetensors.
    pub fn of_folder(folder: &Path) -> Result<Self> {
        let texts =
            [file::CONFIG, file::tokenizer_in(folder)].into_iter().chain(file::OPTIONAL).map(|name| folder.join(name));
        Ok(Self { texts: texts.filter(|path| file::is_listed(path)).collect(), weights: shards::paths(folder)? })
    }

    /// The size of the files of weights.
    pub fn weight_bytes(&self) -> u64 {
        self.weights.iter().map(|path| file::len(path)).sum()
    }

    /// Every byte of the weights counts. A text counts as it reads, with any line ends and byte-order mark.
    pub fn digest(&self) -> Result<[u8; 32]> {
        let mut hasher = Sha256::new();
        for path in &self.texts {
            hasher.update(Sha256::digest(path.file_name().unwrap_or_default().as_encoded_bytes()));
            // A template that is no text fails only the requests that need it, so its length stands in for it.
            let text = file::read_text(path).unwrap_or_else(|_| file::len(path).to_string());
            hasher.update(Sha256::digest(text.replace("\r\n", "\n")));
        }
        for path in &self.weights {
            let (file, len) = file::open(path)?;
            let piece = |offset| Piece { path, file: &file, offset, len: PIECE_BYTES.min(len - offset) as usize };
            let pieces = Vec::from_iter((0..len).step_by(PIECE_BYTES as usize).map(piece));
            hash_all(&pieces)?.iter().for_each(|(_, hash)| hasher.update(hash));
        }
        Ok(hasher.finalize().into())
    }
}

/// The index and the hash of each piece, in order.
fn hash_all(pieces: &[Piece]) -> Result<Vec<(usize, [u8; 32])>> {
    let next = AtomicUsize::new(0);
    let work = || {
        let mut buffer = Vec::new();
        let indices = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        let hash = |index: usize| {
            let Piece { path, file, offset, len } = pieces[index];
            buffer.resize(len, 0);
            file::read_exact_at(file, offset, &mut buffer).map_err(Error::io(path))?;
            Ok((index, Sha256::digest(&buffer).into()))
        };
        indices.take_while(|&index| index < pieces.len()).map(hash).collect::<Result<Vec<_>>>()
    };
    let helpers = thread::available_parallelism().map_or(1, NonZero::get).min(pieces.len()).saturating_sub(1);
    let mut hashes = thread::scope(|scope| {
        // A thread that cannot be started leaves its share to the others.
        let helpers =
            Vec::from_iter((0..helpers).filter_map(|_| thread::Builder::new().spawn_scoped(scope, work).ok()));
        let own = work();
        let theirs = helpers.into_iter().map(|helper| helper.join().expect("hashing does not panic"));
        theirs.chain([own]).collect::<Result<Vec<_>>>()
    })?
    .concat();
    hashes.sort_unstable();
    Ok(hashes)
}
