//! The files of a checkpoint: their names, and the checks that every one of them needs.

use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::path::Path;

use bytesize::ByteSize;

use crate::{Error, Result};

/// The model's type and sizes.
pub const CONFIG: &str = "config.json";
/// The defaults for sampling and stopping.
pub const GENERATION_CONFIG: &str = "generation_config.json";
/// The tokenizer.
pub const TOKENIZER: &str = "tokenizer.json";
/// Kimi's vocabulary, which it has in place of [`TOKENIZER`].
pub const TIKTOKEN: &str = "tiktoken.model";
/// The special tokens, and in older checkpoints the chat template.
pub const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
/// The special tokens, in older checkpoints.
pub const SPECIAL_TOKENS_MAP: &str = "special_tokens_map.json";
/// The chat template.
pub const CHAT_TEMPLATE: &str = "chat_template.jinja";
/// The chat template of a model that also sees images.
pub const CHAT_TEMPLATE_JSON: &str = "chat_template.json";
/// The settings of a model's image processor: nested among others in newer checkpoints, and by themselves in older ones.
pub const PROCESSORS: [&str; 2] = ["processor_config.json", "preprocessor_config.json"];
/// The weights, if they are in one file.
pub const WEIGHTS: &str = "model.safetensors";
/// The shard of each tensor, if there are several.
pub const WEIGHTS_INDEX: &str = "model.safetensors.index.json";

/// The files that are read if they exist.
pub const OPTIONAL: [&str; 5] =
    [GENERATION_CONFIG, TOKENIZER_CONFIG, SPECIAL_TOKENS_MAP, CHAT_TEMPLATE, CHAT_TEMPLATE_JSON];

const LFS_SIGNATURE: &[u8] = b"version https://git-lfs";
const MAX_TEXT_BYTES: u64 = 64 << 20;

/// A dangling link counts, so that it is reported and not taken for an optional file that was left out.
pub fn is_listed(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// The name of the file that has the vocabulary in `folder`, or that is missing there.
pub fn tokenizer_in(folder: &Path) -> &'static str {
    let has = |name| is_listed(&folder.join(name));
    if !has(TOKENIZER) && has(TIKTOKEN) { TIKTOKEN } else { TOKENIZER }
}

/// Opens a regular file that holds its real contents, and gives its length.
pub fn open(path: &Path) -> Result<(File, u64)> {
    let metadata = match fs::metadata(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Err(Error::file(path, "the file is missing")),
        other => other.map_err(Error::io(path))?,
    };
    if !metadata.is_file() {
        return Err(Error::file(path, "this is not a file"));
    }
    let mut file = File::open(path).map_err(Error::io(path))?;
    let mut start = Vec::new();
    (&file).take(64).read_to_end(&mut start).and_then(|_| file.rewind()).map_err(Error::io(path))?;
    if start.starts_with(LFS_SIGNATURE) {
        return Err(Error::file(path, "this is a Git LFS pointer, not the file itself; run `git lfs pull`"));
    }
    Ok((file, metadata.len()))
}

/// Reads UTF-8, without a byte-order mark.
pub fn read_text(path: &Path) -> Result<String> {
    let (file, len) = open(path)?;
    if len > MAX_TEXT_BYTES {
        return Err(Error::file(path, format_args!("the file is larger than {} MiB", MAX_TEXT_BYTES >> 20)));
    }
    match io::read_to_string(file) {
        Ok(text) => Ok(text.trim_start_matches('\u{feff}').to_owned()),
        Err(error) if error.kind() == io::ErrorKind::InvalidData => {
            Err(Error::file(path, "this is not UTF-8 text; save it as UTF-8"))
        }
        Err(error) => Err(Error::io(path)(error)),
    }
}

/// Fills `out` from `offset` on. Threads may do so at once.
#[cfg(unix)]
pub fn read_exact_at(file: &File, offset: u64, out: &mut [u8]) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, out, offset)
}

/// Fills `out` from `offset` on. Threads may do so at once.
#[cfg(windows)]
pub fn read_exact_at(file: &File, offset: u64, out: &mut [u8]) -> io::Result<()> {
    let mut filled = 0;
    while filled < out.len() {
        match std::os::windows::fs::FileExt::seek_read(file, &mut out[filled..], offset + filled as u64)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            read => filled += read,
        }
    }
    Ok(())
}

/// The size of what `path` leads to, or 0 if that is nothing.
pub fn len(path: &Path) -> u64 {
    fs::metadata(path).map_or(0, |metadata| metadata.len())
}

/// Applies the rules of Unix and Windows alike, so that a relative path is accepted on both or on neither.
pub fn stays_inside(name: &str) -> bool {
    !name.contains(|c: char| c.is_control() || c == '\\' || c == ':')
        && name.split('/').all(|part| !matches!(part, "" | "." | ".."))
}

/// Refuses to start on `bytes` that `folder`, which need not exist yet, has no room for.
pub fn expect_space(folder: &Path, bytes: u64, remedy: &str) -> Result<()> {
    let absolute = std::path::absolute(folder).map_err(Error::io(folder))?;
    // Some network file systems report no size at all, and are then tried.
    let disk = absolute.ancestors().find_map(|path| fs4::statvfs(path).ok()).filter(|disk| disk.total_space() > 0);
    match disk.map(|disk| disk.available_space()) {
        Some(free) if free < bytes => {
            let [bytes, free] = [bytes, free].map(|bytes| ByteSize(bytes).display().si());
            Err(Error::file(folder, format_args!("this takes {bytes} more, but the disk has {free} free; {remedy}")))
        }
        Some(_) | None => Ok(()),
    }
}
