//! Hub names: `owner/name`, with an optional `@revision` and `:QUANT`.

use std::fmt;

/// The revision of a name that gives none.
pub const MAIN: &str = "main";

/// The model and the revision are safe in a path. The quantization is only ever compared.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Name<'a> {
    pub model: &'a str,
    /// A branch, a tag, a commit, or such as `refs/pr/1`.
    pub revision: Option<&'a str>,
    /// Picks a GGUF file.
    pub quant: Option<&'a str>,
}

impl<'a> Name<'a> {
    /// The suffixes may come in either order.
    pub fn parse(text: &'a str) -> Option<Self> {
        let (model, suffixes) = text.split_at(text.find(['@', ':']).unwrap_or(text.len()));
        let after = |mark, other| suffixes.split_once(mark).and_then(|(_, rest): (_, &str)| rest.split(other).next());
        let name = Self { model, revision: after('@', ':'), quant: after(':', '@') };
        let is_valid = ['@', ':'].into_iter().all(|mark| suffixes.matches(mark).count() <= 1)
            && is_model(model)
            && name.revision.is_none_or(is_revision)
            && name.quant != Some("");
        is_valid.then_some(name)
    }

    pub fn revision_or_main(&self) -> &'a str {
        self.revision.unwrap_or(MAIN)
    }

    /// The revision, if it is a whole commit hash, and so can never change.
    pub fn pinned(&self) -> Option<&'a str> {
        self.revision.filter(|revision| revision.len() == 40 && is_commit(revision))
    }
}

impl fmt::Display for Name<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.model)?;
        self.revision.iter().try_for_each(|revision| write!(f, "@{revision}"))?;
        self.quant.iter().try_for_each(|quant| write!(f, ":{quant}"))
    }
}

/// The hub's own rules, which also make the name safe in a path and in a URL.
fn is_model(model: &str) -> bool {
    let valid = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_') && part.bytes().all(is_unreserved)
    };
    !model.contains("..")
        && !model.contains("--")
        && model.split_once('/').is_some_and(|(owner, name)| valid(owner) && valid(name))
}

fn is_revision(revision: &str) -> bool {
    ternion_formats::file::stays_inside(revision) && !revision.contains(char::is_whitespace)
}

/// Whether `text` is a commit hash, and so safe as a folder's name.
pub fn is_commit(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// Whether `byte` means only itself, both in a path and in a URL.
pub fn is_unreserved(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"-_.".contains(&byte)
}
