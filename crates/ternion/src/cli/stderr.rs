//! Standard error. A server writes it through a queue, so that a reader that stalls holds up no request.

use std::io::{self, Write};
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use super::escape::Escaped;

const QUEUED_LINES: usize = 4096;
/// How long the process waits at its end for the queue to be written.
const PATIENCE: Duration = Duration::from_secs(1);

static QUEUE: OnceLock<SyncSender<Vec<u8>>> = OnceLock::new();
/// The lines that are in the queue, or being written.
static UNWRITTEN: AtomicUsize = AtomicUsize::new(0);
/// Those that found the queue full, and have not been reported.
static DROPPED: AtomicUsize = AtomicUsize::new(0);

/// Collects a line, and writes it whole when it is dropped.
#[derive(Default)]
pub struct Line(Vec<u8>);

impl Write for Line {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        let Some(queue) = QUEUE.get() else { return write(&self.0) };
        UNWRITTEN.fetch_add(1, Relaxed);
        if queue.try_send(std::mem::take(&mut self.0)).is_err() {
            UNWRITTEN.fetch_sub(1, Relaxed);
            DROPPED.fetch_add(1, Relaxed);
        }
    }
}

/// From now on a thread of their own writes the lines.
pub fn never_block() -> io::Result<()> {
    let (queue, lines) = mpsc::sync_channel::<Vec<u8>>(QUEUED_LINES);
    let write_lines = move || {
        for line in lines {
            write(&line);
            if let dropped @ 1.. = DROPPED.swap(0, Relaxed) {
                write(format!("warning: {dropped} lines were dropped while standard error was not read\n").as_bytes());
            }
            UNWRITTEN.fetch_sub(1, Relaxed);
        }
    };
    thread::Builder::new().name("ternion-log".into()).spawn(write_lines)?;
    QUEUE.get_or_init(|| queue);
    Ok(())
}

/// Waits a little for any lines in the queue.
pub fn finish() {
    let start = Instant::now();
    while UNWRITTEN.load(Relaxed) > 0 && start.elapsed() < PATIENCE {
        thread::sleep(PATIENCE / 1000);
    }
}

/// If standard error is closed, there is nowhere left to say so.
fn write(line: &[u8]) {
    let _ = Escaped::new(io::stderr().lock()).write_all(line);
}
