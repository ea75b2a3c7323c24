//! `ternion verify --report`: one file that says how a device fares, with nothing in it about its owner.
//!
//! Each part is a command in a process of its own, so a driver that crashes ends only that part, and the file says so.

use std::env;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::Value;

use super::devices::BUNDLED_MODEL;
use super::{Failure, Outcome, terminal};

const PROMPT: &str = "Tell me a story about a brave fox.";
/// The first `STORY_TOKENS` of the reference's answer. None of them is a near tie.
const STORY: &str = "Once upon a time, there was a brave fox named Max who lived in a";
const STORY_TOKENS: &str = "16";
/// Long enough for prefill's kernels.
const SCORED: &str = "Once upon a time, there was a little owl named Pip who lived in a tall tree. Every night, Pip looked at the moon and \
    wished that she could fly there. One day, she met a kind old rabbit in the garden. \"The moon is very far away,\" said the rabbit, \
    \"but I know a pond where it comes to swim.\" So they walked through the forest together, and they found the pond. The moon was \
    shining in the water, big and round. Pip was very happy. She thanked her new friend, and they played until the sun came up.";
/// Of the mean difference in log-probability. Each device may be half of this from the reference.
const TOLERANCE: f64 = 0.16;
/// They need no download, and at most 2 GB.
const BENCHMARKS: [&str; 3] = [
    "--random bitnet-2b --profile",
    "--random llama-1b --weights 4bit --head 4bit --profile",
    "--random llama-1b --weights 4bit --head 4bit --batch 4",
];

/// `device` is the options that choose one. The file grows part by part, so an interrupted run leaves what it had.
pub fn write(path: &Path, device: &[String], out: &mut impl Write) -> Outcome {
    let program =
        env::current_exe().map_err(|why| Failure::Failed(format!("cannot find this program's file: {why}")))?;
    let mut file = File::create_new(path).map_err(|why| {
        Failure::Failed(format!("cannot create {}: {why}; name another file after --report", path.display()))
    })?;
    let commands = Commands { program, device };
    let mut failed = Vec::new();
    let mut part = |title: &str, run: &dyn Fn() -> Finding| {
        terminal::note(format_args!("{title} ..."));
        let (verdict, text) = match run() {
            Finding::Passed(text) => ("", text),
            Finding::Skipped(text) => (": SKIPPED", text),
            Finding::Failed(text) => {
                failed.push(title.to_owned());
                (": FAILED", text)
            }
        };
        let written = writeln!(file, "## {title}{verdict}\n\n{}\n", without_paths(text.trim_end(), &own_folders()));
        written.map_err(|why| Failure::Failed(format!("cannot write to {}: {why}", path.display())))
    };
    part("versions", &|| Finding::Passed(versions()))?;
    part("devices", &|| transcript(Command::new(&commands.program).arg("devices")))?;
    part("verify --quick", &|| transcript(&mut commands.on_device("verify --quick")))?;
    part("the bundled model", &|| commands.bundled_model())?;
    for options in BENCHMARKS {
        let line = format!("bench {options} --prompt 256 --tokens 32 --runs 1");
        part(&line, &|| transcript(&mut commands.on_device(&line)))?;
    }
    writeln!(out, "Wrote {}, to attach to a bug report. Nothing was sent.", path.display())?;
    if failed.is_empty() { Ok(()) } else { Err(Failure::Failed(format!("these parts failed: {}", failed.join("; ")))) }
}

enum Finding {
    Passed(String),
    Skipped(String),
    Failed(String),
}

struct Commands<'a> {
    program: PathBuf,
    device: &'a [String],
}

impl Commands<'_> {
    fn on_device(&self, line: &str) -> Command {
        let mut command = Command::new(&self.program);
        command.args(line.split(' ')).args(self.device);
        command
    }

    fn bundled_model(&self) -> Finding {
        // An archive has it beside the program, and a checkout two folders further up.
        let folders = self.program.ancestors().skip(1).take(3).chain([Path::new(".")]);
        match folders.map(|folder| folder.join(BUNDLED_MODEL)).find(|model| model.is_dir()) {
            Some(model) => self.results_of(&model).unwrap_or_else(Finding::Failed),
            None => {
                Finding::Skipped(format!("{BUNDLED_MODEL} comes with the archive and the source, and is not here."))
            }
        }
    }

    fn results_of(&self, model: &Path) -> Result<Finding, String> {
        let mut generate = self.on_device("generate --json --temp 0");
        let answer = json(generate.args(["-n", STORY_TOKENS, "-p", PROMPT, "-m"]).arg(model))?;
        let story = answer["text"].as_str().unwrap_or_default();
        let mut is_right = story == STORY;
        let mut text = format!("it wrote       {story}\nthe reference  {STORY}\n");

        let scored = tempfile::NamedTempFile::new().and_then(|file| std::fs::write(&file, SCORED).map(|()| file));
        let scored = scored.map_err(|why| format!("cannot write a text to score: {why}"))?;
        let log_probs = |command: &mut Command| -> Result<Vec<f64>, String> {
            let mut score = json(command.arg("-m").arg(model).arg("-f").arg(scored.path()))?;
            serde_json::from_value(score["logprobs"].take()).map_err(|why| why.to_string())
        };
        let on_cpu = log_probs(Command::new(&self.program).args(["score", "--json", "--device", "cpu"]))?;
        for chunk in [1, 4, 512] {
            let here = log_probs(&mut self.on_device(&format!("score --json --chunk {chunk}")))?;
            let error = here.iter().zip(&on_cpu).map(|(a, b)| (a - b).abs()).sum::<f64>() / on_cpu.len() as f64;
            is_right &= here.len() == on_cpu.len() && error <= TOLERANCE;
            text += &format!(
                "in steps of {chunk:3}, log-probabilities are {error:.4} from the CPU's, of {TOLERANCE} allowed\n"
            );
        }
        Ok(if is_right { Finding::Passed(text) } else { Finding::Failed(text) })
    }
}

/// All that it prints, since a warning may name a kernel that gave way.
fn transcript(command: &mut Command) -> Finding {
    output(command).map_or_else(Finding::Failed, |output| Finding::Passed(printed(&output)))
}

/// The error has what it printed, and how it ended.
fn output(command: &mut Command) -> Result<Output, String> {
    let output = command.output().map_err(|why| format!("it did not start: {why}"))?;
    if output.status.success() { Ok(output) } else { Err(format!("{}{}", printed(&output), output.status)) }
}

fn printed(output: &Output) -> String {
    [&output.stderr, &output.stdout].map(|bytes| String::from_utf8_lossy(bytes)).concat()
}

fn json(command: &mut Command) -> Result<Value, String> {
    serde_json::from_slice(&output(command)?.stdout).map_err(|why| why.to_string())
}

fn versions() -> String {
    let kernel = output(Command::new("uname").arg("-sr")).map_or(env::consts::OS.into(), |it| printed(&it));
    // A value may be a key or a path, so only the names are given.
    let names = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    let is_setting =
        |name: &String| ["TERNION_", "HSA_", "HIP_", "CUDA_", "VK_", "RADV_"].iter().any(|it| name.starts_with(it));
    let mut settings = Vec::from_iter(names.filter(is_setting));
    settings.sort();
    let (version, architecture) = (env!("CARGO_PKG_VERSION"), env::consts::ARCH);
    format!("ternion   {version}\nsystem    {} on {architecture}\nsettings  {}", kernel.trim(), settings.join(" "))
}

/// Those whose names may have spaces in them, and so must be known to be found.
fn own_folders() -> Vec<PathBuf> {
    let known = [dirs::home_dir(), env::current_dir().ok(), env::current_exe().ok(), Some(env::temp_dir())];
    let settings = env::vars_os().flat_map(|(_, value)| Vec::from_iter(env::split_paths(&value)));
    known.into_iter().flatten().chain(settings).filter(|path| path.is_absolute() && path.parent().is_some()).collect()
}

/// Puts `<path>` for each absolute path, which may hold its owner's name. That of a library keeps its last part.
fn without_paths(text: &str, folders: &[PathBuf]) -> String {
    let mut spaced = Vec::from_iter(folders.iter().map(|it| it.to_string_lossy()).filter(|it| it.contains(' ')));
    spaced.sort_by_key(|folder| std::cmp::Reverse(folder.len()));
    let text = spaced.iter().fold(text.to_owned(), |text, folder| text.replace(&**folder, "/folder"));
    let is_edge = |c: char| c.is_whitespace() || "`'\"()[]=,".contains(c);
    let hidden = |piece: &str| {
        let word = piece.trim_end_matches(|c| is_edge(c) || ":;.".contains(c));
        if !(word.len() > 1 && word.starts_with('/') || word.contains(":\\") || word.starts_with("\\\\")) {
            return piece.to_owned();
        }
        let is_library =
            |name: &&str| name.contains(".so.") || [".so", ".dll", ".dylib"].iter().any(|it| name.ends_with(it));
        let library = word.rsplit(['/', '\\']).next().filter(is_library);
        format!("<path>{}{}", library.map_or(String::new(), |name| format!("/{name}")), &piece[word.len()..])
    };
    text.split_inclusive(is_edge).map(hidden).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_are_hidden_and_figures_are_not() {
        let folders = ["/home/a b", "/home/a b/c d"].map(PathBuf::from);
        for (text, shown) in [
            ("cannot read /home/a b/c d/model: gone", "cannot read <path>: gone"),
            ("no `/home/a b/lib/libhiprtc.so.7` (/srv/x.some).", "no `<path>/libhiprtc.so.7` (<path>)."),
            (r"tried C:\Users\ab\nvrtc.dll, \\host\ab", "tried <path>/nvrtc.dll, <path>"),
            ("decode 3.5 tokens/s, 1 / 2 on rocm:0\n", "decode 3.5 tokens/s, 1 / 2 on rocm:0\n"),
        ] {
            assert_eq!(without_paths(text, &folders), shown);
        }
    }
}
