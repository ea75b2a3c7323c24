//! The speeds that are printed after an answer.

use std::time::Instant;

pub struct Stopwatch {
    started: Instant,
    /// When the first piece came, and the latest.
    pieces: Option<[Instant; 2]>,
}

impl Stopwatch {
    pub fn start() -> Self {
        Self { started: Instant::now(), pieces: None }
    }

    pub fn note_piece(&mut self) {
        let now = Instant::now();
        self.pieces.get_or_insert([now; 2])[1] = now;
    }

    /// `prompt` is the tokens that were computed before the first piece.
    pub fn speeds(&self, prompt: usize, generated: usize) -> String {
        let [first, last] = self.pieces.unwrap_or([Instant::now(); 2]);
        let prefill =
            format!("{prompt} prompt tokens at {:.0}/s", prompt as f64 / (first - self.started).as_secs_f64());
        // Prefill yields the first token.
        match generated {
            0 | 1 => prefill,
            _ => format!(
                "{prefill}, {generated} generated at {:.1}/s",
                (generated - 1) as f64 / (last - first).as_secs_f64()
            ),
        }
    }
}
