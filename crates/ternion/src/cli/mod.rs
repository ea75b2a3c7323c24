//! The command line. This module is public only so that the binary can reach it, and is not part of the API.

mod answering;
mod batch;
mod bench;
mod bug_report;
mod cache;
mod chat;
mod convert;
mod devices;
mod embed;
mod escape;
mod generate;
mod habits;
mod options;
mod plan;
mod run;
mod runtime;
mod sampling;
mod score;
mod serve;
mod signals;
mod stderr;
mod stopwatch;
mod terminal;
mod verify;

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use self::escape::Escaped;

/// Runs language models on CPUs and GPUs, with float, quantized or ternary weights.
#[derive(Parser)]
#[command(
    name = "ternion",
    version,
    after_help = "Example:\n  ternion run HuggingFaceTB/SmolLM2-135M-Instruct \"Why is the sky blue?\""
)]
struct Cli {
    /// Print diagnostics, starting with the back end and device
    #[arg(short, long, global = true, display_order = 900)]
    verbose: bool,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Answer a prompt or piped input, or with neither hold a conversation
    Run(run::Args),
    /// Answer or continue a prompt
    Generate(generate::Args),
    /// Hold a conversation in the terminal
    Chat(chat::Args),
    /// Serve models to many users at once, with OpenAI's, Anthropic's and Ollama's protocols and a chat page
    Serve(serve::Args),
    /// Answer a file of requests, one on each line
    Batch(batch::Args),
    /// Turn each line of a file into a vector
    Embed(embed::Args),
    /// Measure how probable a model finds a text
    Score(score::Args),
    /// Measure prefill and decode speed
    Bench(bench::Args),
    /// Download a model from the hub
    Pull(cache::PullArgs),
    /// List the models that have been downloaded, by Ollama and LM Studio too
    #[command(alias = "ls")]
    List(cache::ListArgs),
    /// Delete a downloaded model
    Rm(cache::RemoveArgs),
    /// Write a quantized copy of a model, which mlx-lm also loads
    Convert(convert::Args),
    /// List each back end's devices, or why it is unavailable
    Devices(devices::Args),
    /// Print the memory that a model needs, and the kernel for each step
    Plan(plan::Args),
    /// Check every op on a device against the scalar reference
    Verify(verify::Args),
    /// Print a script that completes these commands in a shell
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

/// Why a command did not succeed.
enum Failure {
    /// The arguments are wrong, whatever the model.
    Usage(String),
    Failed(String),
    /// Nobody reads the output any more, as after `| head`.
    OutputClosed,
}

impl Failure {
    fn into_message(self) -> String {
        match self {
            Self::Usage(message) | Self::Failed(message) => message,
            Self::OutputClosed => "the output is closed".into(),
        }
    }
}

type Outcome<T = ()> = Result<T, Failure>;

impl From<crate::Error> for Failure {
    fn from(error: crate::Error) -> Self {
        let options = Vec::from_iter(error.remedies.iter().copied().map(options::option_for));
        let options = if options.is_empty() { String::new() } else { format!(" (see {})", options.join(" and ")) };
        let devices = error.devices.as_ref().map(|devices| format!("; with `--device {devices}` it runs as it is"));
        let message = format!("{error}{options}{}", devices.unwrap_or_default());
        if error.is_misuse { Self::Usage(message) } else { Self::Failed(message) }
    }
}

impl From<ternion_formats::Error> for Failure {
    fn from(error: ternion_formats::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

impl From<ternion_hub::Error> for Failure {
    fn from(error: ternion_hub::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

impl From<ternion_service::Error> for Failure {
    fn from(error: ternion_service::Error) -> Self {
        crate::Error::service(error).into()
    }
}

/// Commands read files with errors of their own, so a bare one comes from writing the results.
impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        match error.kind() == io::ErrorKind::BrokenPipe {
            true => Self::OutputClosed,
            false => Self::Failed(format!("cannot write to standard output: {error}")),
        }
    }
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    let words = Vec::from_iter(std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()));
    if let Some(refusal) = habits::refusal(&Cli::command(), &words) {
        return report(Err(Failure::Usage(refusal))).into();
    }
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(mistake) if mistake.use_stderr() => {
            let _ = print_usage(&mistake, io::stderr());
            return ExitCode::from(2);
        }
        // The parser's own way out would hide a failure to write.
        Err(help) => return report(print_usage(&help, io::stdout()).map_err(Failure::from)).into(),
    };
    terminal::escape_panics();
    signals::fail_on_interrupt();
    terminal::log_to_stderr(cli.verbose);
    let out = &mut Escaped::new(io::stdout().lock());
    let outcome = match cli.command {
        None => devices::welcome(out),
        Some(Command::Run(args)) => run::run(args, out),
        Some(Command::Generate(args)) => generate::run(args, out),
        Some(Command::Chat(args)) => chat::run(args, out),
        Some(Command::Serve(args)) => serve::run(args),
        Some(Command::Batch(args)) => batch::run(args),
        Some(Command::Embed(args)) => embed::run(args, out),
        Some(Command::Score(args)) => score::run(args, out),
        Some(Command::Bench(args)) => bench::run(args, out),
        Some(Command::Pull(args)) => cache::pull(args, out),
        Some(Command::List(args)) => cache::list(args, out),
        Some(Command::Rm(args)) => cache::remove(args, out),
        Some(Command::Convert(args)) => convert::run(args, out),
        Some(Command::Devices(args)) => devices::run(args, out),
        Some(Command::Plan(args)) => plan::run(args, out),
        Some(Command::Verify(args)) => verify::run(args, out),
        Some(Command::Completions { shell }) => print_completions(shell, out),
    };
    let flushed = out.flush().map_err(Failure::from);
    let status = report(outcome.and(flushed));
    stderr::finish();
    if ternion_gpu::any_gpu_hung() {
        _exit(status.into());
    }
    ExitCode::from(status)
}

/// The parser quotes arguments amid the escape sequences of its own styles, so those go if an argument has controls.
fn print_usage(message: &clap::Error, stream: impl Write + IsTerminal) -> io::Result<()> {
    let mut given = std::env::args_os().chain(std::env::var_os(options::DEVICE_VARIABLE));
    match stream.is_terminal() && given.any(|text| text.to_string_lossy().contains(char::is_control)) {
        true => write!(Escaped::new(stream), "{}", message.render()),
        false => message.print(),
    }
}

/// The generator panics if it cannot write, so it writes to memory.
fn print_completions(shell: clap_complete::Shell, out: &mut impl Write) -> Outcome {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "ternion", &mut script);
    Ok(out.write_all(&script)?)
}

// SAFETY: this is the C library's signature. It ends the process at once, with no exit handlers.
unsafe extern "C" {
    safe fn _exit(status: std::ffi::c_int) -> !;
}

/// Prints the error, if any, and gives the exit status.
fn report(outcome: Outcome) -> u8 {
    let (status, message) = match outcome {
        Ok(()) | Err(Failure::OutputClosed) => return 0,
        Err(Failure::Failed(message)) => (1, message),
        Err(Failure::Usage(message)) => (2, message),
    };
    terminal::note(format_args!("error: {message}"));
    status
}
