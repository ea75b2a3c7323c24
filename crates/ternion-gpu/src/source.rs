//! Kernel source: files from `kernels/`, specialized by definitions.

use std::fmt::{Display, Write};
use std::slice;

/// A file's name and text.
pub type File = (&'static str, &'static str);

/// The [`File`] of this name in `kernels/`.
macro_rules! kernel_file {
    ($name:literal) => {
        ($name, include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/", $name)))
    };
}
pub(crate) use kernel_file;

/// One translation unit. Equal sources share a compiled module.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Source {
    /// Headers first. The types, the vendor's header and the prelude are implied.
    files: Vec<File>,
    definitions: String,
    /// They come before the last file. Part n has the namespace `part_n`, and its own definitions hold only there.
    parts: Vec<Source>,
}

impl Source {
    pub fn new(files: &[File]) -> Self {
        Self { files: files.to_vec(), definitions: String::new(), parts: Vec::new() }
    }

    /// Puts `header` before the other files.
    #[must_use]
    pub fn after(mut self, header: File) -> Self {
        self.files.insert(0, header);
        self
    }

    #[must_use]
    pub fn with_parts(self, parts: Vec<Self>) -> Self {
        Self { parts, ..self }
    }

    #[must_use]
    pub fn define(mut self, name: &str, value: impl Display) -> Self {
        writeln!(self.definitions, "#define {name} {value}").expect("a string takes any text");
        self
    }

    /// What `name` is defined as.
    pub fn definition(&self, name: &str) -> Option<&str> {
        self.definitions.lines().find_map(|line| line["#define ".len()..].strip_prefix(name)?.strip_prefix(' '))
    }

    /// The text of each file that is not implied.
    pub fn files(&self) -> impl Iterator<Item = &'static str> {
        self.files.iter().map(|&(_, text)| text)
    }

    /// The name of the last file.
    pub fn name(&self) -> &'static str {
        self.files.last().map_or("", |(name, _)| name)
    }

    /// Such as `COLS=2560 NORM=true`.
    #[cfg(test)]
    pub fn definitions(&self) -> String {
        let assignments = self.definitions.lines().map(|line| line["#define ".len()..].replace(' ', "="));
        assignments
            .chain(self.parts.iter().map(|part| format!("| {}", part.definitions())))
            .collect::<Vec<_>>()
            .join(" ")
    }

    /// All that the compiler sees.
    pub fn text(&self, platform: File) -> String {
        let implied = [kernel_file!("types.cuh"), platform, kernel_file!("prelude.cuh")];
        let (last, headers) =
            self.files.split_last().map_or((&[][..], &[][..]), |(last, rest)| (slice::from_ref(last), rest));
        let mut text = self.definitions.clone() + &joined(&implied) + &joined(headers);
        for (index, Self { definitions, files, .. }) in self.parts.iter().enumerate() {
            let names = definitions.lines().filter_map(|line| line.split(' ').nth(1));
            let forget: String = names.flat_map(|name| ["#undef ", name, "\n"]).collect();
            text += &format!("{forget}{definitions}namespace part_{index} {{\n{}}}\n{forget}", joined(files));
        }
        text + &joined(last)
    }
}

fn joined(files: &[File]) -> String {
    files.iter().flat_map(|&(name, file)| ["#line 1 \"", name, "\"\n", file]).collect()
}
