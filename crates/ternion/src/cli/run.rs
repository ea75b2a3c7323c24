//! `ternion run`

use std::io::{self, IsTerminal, Write};
use std::path::Path;

use super::answering::AnswerOptions;
use super::generate::OutputOptions;
use super::{Failure, Outcome, chat, generate, terminal};

#[derive(clap::Args)]
pub struct Args {
    /// A folder, a GGUF file, or a hub name such as owner/name or owner/name:Q4_K_M
    #[arg(required_unless_present = "named_model")]
    model: Option<String>,
    /// What to answer, after any piped input [default: with neither, a chat]
    prompt: Vec<String>,
    /// The model, as an option
    #[arg(short = 'm', long = "model", value_name = "MODEL")]
    named_model: Option<String>,
    /// The prompt, as an option
    #[arg(short = 'p', long = "prompt", value_name = "TEXT", allow_hyphen_values = true)]
    named_prompt: Option<String>,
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
    let mut words = args.named_model.into_iter().chain(args.model).chain(args.prompt).chain(args.named_prompt);
    let model = words.next().unwrap_or_default();
    let words = Vec::from_iter(words);
    let wants_one_answer = !words.is_empty() || args.output.is_given();
    let words = if words == ["-"] { String::new() } else { words.join(" ") };
    let prompt = match (piped.trim().is_empty(), words.is_empty()) {
        (true, true) if wants_one_answer => {
            return Err(Failure::Usage("the prompt is empty; give one after the model, or pipe it in".into()));
        }
        (true, true) => return chat::converse(&model, &args.answer, !args.no_history, out),
        (true, false) => words,
        (false, true) => piped,
        (false, false) => format!("{}\n\n{words}", piped.trim_end_matches('\n')),
    };
    generate::answer(&model, prompt, &args.answer, &args.output, out)
}
