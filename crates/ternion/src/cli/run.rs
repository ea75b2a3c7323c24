//! `ternion run`

use std::io::{self, IsTerminal, Write};
use std::path::Path;

use super::answering::AnswerOptions;
use super::generate::OutputOptions;
use super::{Failure, Outcome, chat, generate, terminal};

#[derive(clap::Args)]
pub struct Args {
    /// A folder, a GGUF file, or a hub name such as owner/name or owner/name:Q4_K_M
    model: String,
    /// What to answer, after any piped input [default: with neither, a chat]
    prompt: Vec<String>,
    #[command(flatten)]
    output: OutputOptions,
    /// In a chat, neither read nor save the lines typed in others
    #[arg(long)]
    no_history: bool,
    #[command(flatten)]
    answer: AnswerOptions,
}

pub fn run(args: Args, out: &mut impl Write) -> Outcome {
    if args.output.reads_standard_input() {
        return Err(Failure::Usage("`run` takes standard input as the prompt, so give the schema in a file".into()));
    }
    let piped = if io::stdin().is_terminal() { String::new() } else { terminal::read_text(Path::new("-"))? };
    let words = if args.prompt == ["-"] { String::new() } else { args.prompt.join(" ") };
    let prompt = match (piped.trim().is_empty(), words.is_empty()) {
        (true, true) if args.output.is_given() => {
            return Err(Failure::Usage("--raw, --stop, --json and --json-schema need a prompt".into()));
        }
        (true, true) => return chat::converse(&args.model, &args.answer, !args.no_history, out),
        (true, false) => words,
        (false, true) => piped,
        (false, false) => format!("{}\n\n{words}", piped.trim_end_matches('\n')),
    };
    generate::answer(&args.model, prompt, &args.answer, &args.output, out)
}
