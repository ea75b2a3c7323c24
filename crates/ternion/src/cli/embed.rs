//! `ternion embed`

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Instant;

use ternion_service::{Input, Wording};

use super::options::{ModelOptions, count_up_to};
use super::{Failure, Outcome, terminal};

/// The texts of one request. Two are under way at a time, so the device works while vectors are written.
const TEXTS_AT_ONCE: usize = 256;

#[derive(clap::Args)]
pub struct Args {
    /// A folder, a GGUF file, or a hub name such as sentence-transformers/all-MiniLM-L6-v2
    #[arg(short, long)]
    model: String,
    /// A file of UTF-8 text, with one text on each line; - reads standard input
    #[arg(short, long)]
    file: PathBuf,
    /// Put the checkpoint's prompt of this name before each text; every model takes query and document
    #[arg(long, value_name = "NAME")]
    prompt_name: Option<String>,
    /// Put this before each text
    #[arg(long, value_name = "TEXT", conflicts_with = "prompt_name", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Keep only this many leading numbers of each vector
    #[arg(long, value_name = "N", value_parser = count_up_to(u32::MAX))]
    dimensions: Option<usize>,
    /// Cut the end off a text that is longer than the model takes, in place of refusing it
    #[arg(long)]
    truncate: bool,
    /// Print one JSON object, in place of a list of numbers on each line
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    load: ModelOptions,
}

pub fn run(args: Args, out: &mut impl Write) -> Outcome {
    let inputs = lines(&terminal::read_text(&args.file)?);
    let embedder = args.load.builder(&args.model).load_embedder()?;
    let service = &embedder.service;
    let started = Instant::now();
    let wording =
        Wording { prompt: args.prompt, prompt_name: args.prompt_name, truncates: args.truncate, ..Wording::default() };
    // All lines are checked before the first vector is written.
    let mut sequences = service.frame(&inputs, &wording).map_err(by_line)?.into_iter();
    let mut queue_more = || service.embed(sequences.by_ref().take(TEXTS_AT_ONCE).collect(), args.dimensions);
    let mut pending = queue_more()?;

    if args.json {
        write!(out, r#"{{"device":"{}","embeddings":["#, embedder.device())?;
    }
    let (mut written, mut tokens, mut truncated) = (0, 0, 0);
    while written < inputs.len() {
        let embeddings = pollster::block_on(std::mem::replace(&mut pending, queue_more()?))?;
        let mut text = Vec::new();
        for vector in &embeddings.results {
            text.extend((args.json && written > 0).then_some(b','));
            serde_json::to_writer(&mut text, vector).map_err(io::Error::from)?;
            text.extend((!args.json).then_some(b'\n'));
            written += 1;
        }
        out.write_all(&text)?;
        tokens += embeddings.tokens;
        truncated += embeddings.truncated;
    }
    if args.json {
        writeln!(
            out,
            r#"],"tokens":{tokens},"truncated":{truncated},"seconds":{}}}"#,
            started.elapsed().as_secs_f64()
        )?;
    }
    if truncated > 0 {
        tracing::warn!("{truncated} of the texts were cut to {} tokens", embedder.context_size());
    }
    Ok(())
}

/// A blank line counts, so that each vector has its line's number. Those at the end are only an editor's doing.
fn lines(text: &str) -> Vec<Input> {
    let mut lines = Vec::from_iter(text.lines().flat_map(|line| line.split('\r')));
    while lines.pop_if(|line| line.trim().is_empty()).is_some() {}
    lines.into_iter().map(|line| Input::Text(line.into())).collect()
}

fn by_line(error: ternion_service::Error) -> Failure {
    let ternion_service::Error::InputTooLong { index, size, context } = error else { return error.into() };
    let line = index + 1;
    Failure::Failed(format!(
        "line {line} has {size}, and the model takes at most {context} tokens; shorten it, or pass --truncate"
    ))
}
