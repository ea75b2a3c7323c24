//! Reading a file of results, which a crash or a power cut may have left unfinished.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::ops::Range;

use serde_json::Value;
use ternion_server::without_mark;

use super::settings::Settings;

/// How every result begins.
const START: &[u8] = br#"{"id":"#;

/// A result that is in the file.
pub struct Earlier {
    pub id: Value,
    pub is_error: bool,
}

/// What made an answer.
#[derive(PartialEq)]
pub struct Origin {
    /// The model's name, as it was given.
    pub model: String,
    /// Version 0.1.0 recorded none.
    pub settings: Option<Settings>,
}

/// What a file holds.
#[derive(Default)]
pub struct Results {
    /// The last one for each digest.
    pub by_digest: HashMap<String, Earlier>,
    /// Each way in which answers were made, once.
    pub origins: Vec<Origin>,
    /// The end of the last line that is worth keeping.
    end: u64,
    lacks_line_feed: bool,
    /// Lines with NULs in them: a power cut can leave a file its length, and not every block that was written.
    holes: Vec<Range<u64>>,
}

impl Results {
    /// Refuses a file that has anything but results.
    pub fn read(mut file: &File) -> io::Result<Self> {
        file.rewind()?;
        let mut reader = BufReader::new(file);
        let mut results = Self::default();
        let mut bytes = Vec::new();
        let mut start = 0;
        let mut first_hole = None;
        for number in 1.. {
            bytes.clear();
            let len = reader.read_until(b'\n', &mut bytes)? as u64;
            let is_whole = bytes.ends_with(b"\n");
            bytes.truncate(bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1));
            let text = without_mark(&bytes).trim_ascii();
            // An id may be a number that no float holds.
            let json = serde_json::from_slice::<Value>(&ternion_text::json::wrap(text));
            let is_cut = !is_whole && json.as_ref().is_err_and(serde_json::Error::is_eof);
            let begins_right = text.iter().take_while(|&&byte| byte != 0).zip(START).all(|(a, b)| a == b);
            match json.ok().as_ref().and_then(earlier) {
                Some((digest, result, origin)) => {
                    if let Some(origin) = origin.filter(|origin| !results.origins.contains(origin)) {
                        results.origins.push(origin);
                    }
                    results.by_digest.insert(digest, result);
                    results.end = start + bytes.len() as u64;
                    results.lacks_line_feed = !is_whole;
                }
                None if is_cut && begins_right => break,
                None if text.is_empty() => results.end = start + len,
                None if text.contains(&0) && begins_right => {
                    results.holes.push(start..start + len);
                    first_hole.get_or_insert(number);
                }
                None => return Err(not_a_result(number)),
            }
            start += len;
        }
        // Many a binary file starts with NULs too.
        match first_hole.filter(|_| results.by_digest.is_empty()) {
            Some(number) => Err(not_a_result(number)),
            None => Ok(results),
        }
    }

    /// Leaves `file` with whole lines only, and gives its length.
    pub fn mend(&self, mut file: &File) -> io::Result<u64> {
        if file.metadata()?.len() > self.end {
            file.set_len(self.end)?;
        }
        // Spaces before the next result are valid JSON, and so nothing has to move.
        for hole in self.holes.iter().filter(|hole| hole.end <= self.end) {
            file.seek(SeekFrom::Start(hole.start))?;
            io::copy(&mut io::repeat(b' ').take(hole.end - hole.start), &mut file)?;
        }
        file.seek(SeekFrom::End(0))?;
        if self.lacks_line_feed {
            file.write_all(b"\n")?;
        }
        file.stream_position()
    }
}

fn earlier(result: &Value) -> Option<(String, Earlier, Option<Origin>)> {
    let model = result.get("response")?["body"]["model"].as_str();
    let settings = result["settings"].as_object().cloned().map(Settings);
    let earlier = Earlier { id: result.get("id")?.clone(), is_error: model.is_none() };
    Some((result["digest"].as_str()?.into(), earlier, model.map(|model| Origin { model: model.into(), settings })))
}

fn not_a_result(number: usize) -> io::Error {
    io::Error::other(format!("its line {number} is not a result; choose another file"))
}
