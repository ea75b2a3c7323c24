//! The GGUF models among some files, told apart by the quantizations in their names.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use bytesize::ByteSize;
use fancy_regex::Regex;
use ternion_formats::file;
use ternion_formats::gguf::SideFile;

use crate::cache;

const HEAD_PREFIX: &str = "mtp-";
const FLOATS: &str = "B?FP?16|FP?32";
/// How llama.cpp's tools begin the names of files that are no models. The last is macOS's, for a file's attributes.
const SIDE_PREFIXES: [&str; 7] = [HEAD_PREFIX, "eagle3-", "dflash-", "dspark-", "ple-", "ggml-vocab-", "._"];
/// Elsewhere in a name these only raise a doubt, since whole models are also named after what they include.
const SIDE_WORDS: [&str; 6] = ["mtp", "eagle3", "dflash", "dspark", "lora", "adapter"];
/// Those of them that mark a draft head which may run.
const HEAD_WORDS: [&str; 2] = ["mtp", "eagle3"];

static PART: LazyLock<Regex> = LazyLock::new(|| pattern(r"^(.+?)(?:-(\d{5})-of-(\d{5}))?\.gguf$"));
/// The greedy start makes this the last quantization that is named, unless that splits off Unsloth's `UD-`.
static QUANT: LazyLock<Regex> = LazyLock::new(|| {
    let quant = format!(r"[IPT]?Q\d(?:_[A-Z\d]+)*|I2_S|TL\d|(?:MX|NV)FP4(?:_MOE)?|{FLOATS}");
    pattern(&format!(r"^.*(?<![A-Z\d])(?<!\bUD-)((?:UD-)?(?:{quant}))(?![A-Z\d])"))
});
static FLOAT: LazyLock<Regex> = LazyLock::new(|| pattern(&format!("^(?:{FLOATS})$")));

fn pattern(source: &str) -> Regex {
    Regex::new(&format!("(?i){source}")).expect("the pattern is valid")
}

/// One model: a file, or the parts of a split one.
#[derive(Clone, Debug, Default)]
pub struct Choice {
    /// What picks it: its quantization, or its stem if that is not enough.
    pub tag: String,
    /// Relative paths, in order. There is at least one.
    pub files: Vec<String>,
    pub bytes: u64,
    /// Whether every part is there.
    pub is_whole: bool,
    /// The path without the part's number and the extension.
    stem: String,
    quant: Option<String>,
}

/// The models in a hub's listing, from the smallest. `files` gives relative paths and sizes.
pub fn choices(files: impl IntoIterator<Item = (String, u64)>) -> Vec<Choice> {
    let mut choices = candidates(files);
    let sure = choices.iter().filter(|choice| !choice.is_doubtful());
    let sure: Vec<_> = sure.map(|choice| (choice.quant.clone(), choice.bytes)).collect();
    // A head or an adapter is a small part of the model in the same quantization, or else of the smallest one.
    choices.retain(|choice| {
        let peer = sure.iter().min_by_key(|(quant, bytes)| (*quant != choice.quant, *bytes));
        !choice.is_doubtful() || peer.is_none_or(|(_, bytes)| choice.bytes >= bytes / 2)
    });
    tagged(choices)
}

/// The models in a snapshot of the cache, which other programs also fill. There a header settles a doubt.
pub fn cached_choices(snapshot: &Path) -> Vec<Choice> {
    let mut choices = candidates(cache::sizes(snapshot, usize::MAX));
    choices.retain(|choice| !choice.is_doubtful() || SideFile::at(&snapshot.join(&choice.files[0])).is_none());
    tagged(choices)
}

/// Those whose names allow that they are models, with no tags yet.
pub fn candidates(files: impl IntoIterator<Item = (String, u64)>) -> Vec<Choice> {
    Vec::from_iter(grouped(files).into_iter().filter(Choice::is_model))
}

/// The draft heads among `files`, of which `models` are the models. Each answers only to its own name, and never to its
/// quantization, which a model may share.
pub fn heads(files: impl IntoIterator<Item = (String, u64)>, models: &[Choice]) -> Vec<Choice> {
    let is_head = |it: &Choice| {
        let is_attributes = it.stem.rsplit('/').next().is_some_and(|name| name.starts_with("._"));
        it.has_any_of(&HEAD_WORDS)
            && !is_attributes
            && !it.is_projector_or_matrix()
            && models.iter().all(|model| model.files != it.files)
    };
    tagged(grouped(files).into_iter().filter(is_head).map(|head| Choice { quant: None, ..head }).collect())
}

/// That of the `models` in a snapshot of the cache which `tag` picks, or else the draft head that it names.
pub fn pick_cached(snapshot: &Path, models: &[Choice], tag: Option<&str>) -> Option<Choice> {
    let head = || pick(&heads(cache::sizes(snapshot, usize::MAX), models), Some(tag?)).cloned();
    pick(models, tag).cloned().or_else(head)
}

/// The file among `files` that llama.cpp's converter would have named as the draft head of the file `model`. One in the
/// same quantization goes first, and then the smallest.
pub fn draft_head(files: impl IntoIterator<Item = (String, u64)>, model: &str) -> Option<String> {
    let folders = head_folders(Path::new(model).parent()?);
    let files = files.into_iter().filter(|(path, _)| folders.iter().any(|it| Path::new(path).parent() == Some(it)));
    let model = grouped([(model.to_owned(), 0)]).pop()?;
    let name = format!("{HEAD_PREFIX}{}", model.base_name());
    let is_its_head = |it: &Choice| it.is_whole && it.base_name() == name;
    let heads = grouped(files).into_iter().filter(|it| it.files.len() == 1 && is_its_head(it));
    heads.min_by_key(|head| head.quant != model.quant)?.files.pop()
}

/// The mmproj file among `files` that goes with the file `model`: the one that is named for it, or else that of a release with no other
/// model. Floats of 16 bits go first, as they were trained, and then the largest.
pub fn mmproj(files: impl IntoIterator<Item = (String, u64)>, model: &str) -> Option<String> {
    let folders = Vec::from_iter(release_folders(Path::new(model).parent()?));
    let files = files.into_iter().filter(|(path, _)| folders.iter().any(|it| Path::new(path).parent() == Some(it)));
    let (mut found, others): (Vec<_>, Vec<_>) = grouped(files).into_iter().partition(Choice::is_mmproj);
    // Publishers differ in where they put the word, and in their hyphens.
    let bare = |it: &Choice| it.base_name().replace("mmproj", "").replace(|c: char| !c.is_alphanumeric(), "");
    let name = bare(&grouped([(model.to_owned(), 0)]).pop()?);
    let is_alone = others.iter().filter(|it| it.is_model() && !it.is_doubtful()).all(|it| bare(it) == name);
    let has_own = found.iter().any(|it| bare(it) == name);
    let is_unnamed = |it: &Choice| matches!(&*bare(it), "" | "model");
    let is_of_this_name = |it: &Choice| name.contains(&bare(it)) || bare(it).contains(&name);
    found.retain(|it| if has_own { bare(it) == name } else { is_alone && (is_unnamed(it) || is_of_this_name(it)) });
    let rank = |it: &Choice| {
        (it.quant.as_deref() == Some("BF16"), matches!(it.quant.as_deref(), Some("F16" | "FP16")), it.bytes)
    };
    found.into_iter().filter(|it| it.is_whole && it.files.len() == 1).max_by_key(rank)?.files.pop()
}

/// `folder`, and the one above it if it is that of one quantization.
pub fn release_folders(folder: &Path) -> impl Iterator<Item = &Path> {
    let is_of_one = folder.file_name().is_some_and(|name| QUANT.is_match(&name.to_string_lossy()).unwrap_or(false));
    [folder].into_iter().chain(folder.parent().filter(|_| is_of_one))
}

/// Where the heads of the models in `folder` may be: in those of their release, or in a folder for them.
pub fn head_folders(folder: &Path) -> Vec<PathBuf> {
    release_folders(folder).flat_map(|it| [it.to_owned(), it.join("MTP"), it.join("mtp")]).collect()
}

/// The GGUF files with their parts together, from the smallest.
fn grouped(files: impl IntoIterator<Item = (String, u64)>) -> Vec<Choice> {
    let mut models = BTreeMap::<_, BTreeMap<usize, _>>::new();
    for (path, bytes) in files.into_iter().filter(|(path, _)| file::stays_inside(path)) {
        let Ok(Some(found)) = PART.captures(&path) else { continue };
        let [part, count] = [2, 3].map(|group| found.get(group).and_then(|it| it.as_str().parse().ok()).unwrap_or(1));
        models.entry((found[1].to_owned(), count)).or_default().insert(part, (path, bytes));
    }
    let choice = |((stem, count), parts): ((String, usize), BTreeMap<usize, (String, u64)>)| Choice {
        quant: QUANT.captures(&stem).ok().flatten().map(|found| found[1].to_uppercase()),
        is_whole: parts.keys().copied().eq(1..=count),
        bytes: parts.values().fold(0, |sum, (_, bytes)| bytes.saturating_add(sum)),
        files: parts.into_values().map(|(path, _)| path).collect(),
        tag: String::new(),
        stem,
    };
    let mut choices: Vec<Choice> = models.into_iter().map(choice).collect();
    choices.sort_by_key(|choice| choice.bytes);
    choices
}

fn tagged(mut choices: Vec<Choice>) -> Vec<Choice> {
    for index in 0..choices.len() {
        let is_enough = |tag: &&String| choices.iter().filter(|choice| choice.answers_to(tag)).count() == 1;
        let Choice { quant, stem, files, .. } = &choices[index];
        let tag = quant.iter().chain([stem]).find(is_enough).unwrap_or(&files[0]).clone();
        choices[index].tag = tag;
    }
    choices
}

impl Choice {
    pub fn answers_to(&self, tag: &str) -> bool {
        self.quant.iter().chain([&self.stem, &self.files[0]]).any(|name| name.eq_ignore_ascii_case(tag))
    }

    /// Draft heads, projectors and importance matrices are GGUF too. But a model may be named after the matrix it used.
    fn is_model(&self) -> bool {
        let name = self.stem.rsplit('/').next().unwrap_or_default();
        !SIDE_PREFIXES.iter().any(|prefix| name.starts_with(prefix)) && !self.is_projector_or_matrix()
    }

    fn is_mmproj(&self) -> bool {
        let name = self.stem.rsplit('/').next().unwrap_or_default().to_lowercase();
        name.contains("mmproj") && !name.starts_with("._")
    }

    /// Whether it is a vision tower, or an importance matrix.
    fn is_projector_or_matrix(&self) -> bool {
        let name = self.stem.rsplit('/').next().unwrap_or_default().to_lowercase();
        let is_quantized = self.quant.as_ref().is_some_and(|quant| FLOAT.is_match(quant).is_ok_and(|float| !float));
        name.contains("mmproj") || name.find("imatrix").is_some_and(|start| start == 0 || !is_quantized)
    }

    /// Its file's name up to the quantization, in lower case.
    fn base_name(&self) -> String {
        let name = self.stem.rsplit('/').next().unwrap_or_default();
        let quant = QUANT.captures(name).ok().flatten().and_then(|found| found.get(1));
        name[..quant.map_or(name.len(), |it| it.start())].trim_end_matches(['-', '.', '_']).to_lowercase()
    }

    fn is_doubtful(&self) -> bool {
        self.has_any_of(&SIDE_WORDS)
    }

    fn has_any_of(&self, wanted: &[&str]) -> bool {
        let mut words = self.stem.split(|c: char| !c.is_ascii_alphanumeric());
        words.any(|word| wanted.iter().any(|it| it.eq_ignore_ascii_case(word)))
    }
}

/// The one that `tag` picks or, with no tag, the only one.
pub fn pick<'a>(choices: &'a [Choice], tag: Option<&str>) -> Option<&'a Choice> {
    let mut fitting = choices.iter().filter(|choice| tag.is_none_or(|tag| choice.answers_to(tag)));
    fitting.next().filter(|_| fitting.next().is_none())
}

/// A line for each, with what `name` calls it and its size. Each line starts with its line break.
pub fn menu(choices: &[Choice], name: impl Fn(&Choice) -> String) -> String {
    let width = choices.iter().map(|choice| name(choice).chars().count()).max().unwrap_or(0);
    let line = |choice: &Choice| match choice.bytes {
        0 => format!("\n  {}", name(choice)),
        bytes => format!("\n  {:width$}  {:>8}", name(choice), ByteSize(bytes).display().si().to_string()),
    };
    choices.iter().map(line).collect()
}
