//! Standard input and standard error: text coming in, and notices and progress going out.

use std::backtrace::{Backtrace, BacktraceStatus};
use std::fmt;
use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::path::Path;
use std::sync::OnceLock;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

use super::stderr::Line;
use super::{Failure, Outcome, escape};
use crate::Download;

const MAX_TEXT_BYTES: u64 = 32 << 20;

/// Reads UTF-8 text from a file, or from standard input if `path` is `-`. A byte-order mark and Windows line ends
/// are how an editor saved the text, not part of it.
pub fn read_text(path: &Path) -> Outcome<String> {
    read_text_up_to(path, MAX_TEXT_BYTES)
}

pub fn read_text_up_to(path: &Path, max_bytes: u64) -> Outcome<String> {
    let from_stdin = path == Path::new("-");
    let name = if from_stdin { "standard input".into() } else { path.display().to_string() };
    let unreadable = |why: &dyn fmt::Display| Failure::Failed(format!("cannot read {name}: {why}"));
    let source: Box<dyn Read> = match from_stdin {
        true => Box::new(io::stdin()),
        false => Box::new(File::open(path).map_err(|why| unreadable(&why))?),
    };
    let mut bytes = Vec::new();
    source.take(max_bytes + 1).read_to_end(&mut bytes).map_err(|why| unreadable(&why))?;
    if bytes.len() as u64 > max_bytes {
        return Err(unreadable(&format_args!("it is over the limit of {} MiB", max_bytes >> 20)));
    }
    // UTF-16 with no mark is valid UTF-8, full of NULs.
    let text = str::from_utf8(&bytes).ok().filter(|text| !text.contains('\0'));
    let text = text.ok_or_else(|| unreadable(&"it is not UTF-8 text; save it as UTF-8"))?;
    Ok(text.strip_prefix('\u{feff}').unwrap_or(text).replace("\r\n", "\n"))
}

/// Writes a line to standard error.
pub fn note(line: fmt::Arguments<'_>) {
    let _ = writeln!(Line::default(), "{line}");
}

/// A panic's message may quote a model's files, and the usual hook would write it as it is.
pub fn escape_panics() {
    if io::stderr().is_terminal() {
        std::panic::set_hook(Box::new(|panic| {
            note(format_args!("thread '{}' {panic}", std::thread::current().name().unwrap_or("<unnamed>")));
            let backtrace = Backtrace::capture();
            if backtrace.status() == BacktraceStatus::Captured {
                note(format_args!("{backtrace}"));
            }
        }));
    }
}

/// A bar that counts bytes, and is hidden where standard error is no terminal.
pub fn byte_bar(label: &str, total: u64) -> ProgressBar {
    let template = "{msg} {wide_bar} {decimal_bytes}/{decimal_total_bytes} {decimal_bytes_per_sec} {eta}";
    bar(template, total).with_message(escape::label(label))
}

/// Likewise for tokens, whose number is set later.
pub fn token_bar() -> ProgressBar {
    bar("{wide_bar} {human_pos}/{human_len} tokens {eta}", 0)
}

fn bar(template: &str, total: u64) -> ProgressBar {
    ProgressBar::new(total).with_style(ProgressStyle::with_template(template).expect("the template is well formed"))
}

/// Draws a bar for each file, or prints a line where standard error is no terminal.
pub fn download_bars() -> impl FnMut(&Download) + Send {
    let mut bar = ProgressBar::hidden();
    move |download| {
        if bar.message() != escape::label(&download.file) {
            bar = byte_bar(&download.file, download.total).with_position(download.done);
            // What an earlier run left does not count towards the speed.
            bar.reset_eta();
            if bar.is_hidden() {
                note(format_args!("downloading {} ({})", download.file, indicatif::DecimalBytes(download.total)));
            }
        }
        bar.set_position(download.done);
        if download.done >= download.total {
            bar.finish_and_clear();
        }
    }
}

/// Draws a bar on a terminal, for a model that is large enough to keep its user waiting.
pub fn load_bar() -> impl Fn(u64, u64) + Send + Sync {
    const LEAST_BYTES: u64 = 1 << 30;
    let bar = OnceLock::new();
    move |done, total| {
        if total >= LEAST_BYTES {
            let bar = bar.get_or_init(|| byte_bar("loading", total).with_finish(ProgressFinish::AndClear));
            if done < total { bar.set_position(done) } else { bar.finish_and_clear() }
        }
    }
}

/// Prints the library's warnings, the server's line for each request and, if `verbose`, its diagnostics.
pub fn log_to_stderr(verbose: bool) {
    let filter = Targets::new().with_target("ternion", if verbose { Level::DEBUG } else { Level::WARN });
    let filter = filter.with_target("ternion::requests", if verbose { Level::DEBUG } else { Level::INFO });
    let lines =
        tracing_subscriber::fmt::layer().with_writer(Line::default).log_internal_errors(false).event_format(Plain);
    tracing_subscriber::registry().with(lines).with(filter).init();
}

struct Plain;

impl<S: Subscriber + for<'a> LookupSpan<'a>, N: for<'a> FormatFields<'a> + 'static> FormatEvent<S, N> for Plain {
    fn format_event(&self, context: &FmtContext<'_, S, N>, mut line: Writer<'_>, event: &Event<'_>) -> fmt::Result {
        match *event.metadata().level() {
            Level::ERROR => line.write_str("error: ")?,
            Level::WARN => line.write_str("warning: ")?,
            _ => {}
        }
        context.format_fields(line.by_ref(), event)?;
        writeln!(line)
    }
}
