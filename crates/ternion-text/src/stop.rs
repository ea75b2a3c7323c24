//! Ends streamed text at a stop string, which may begin and end anywhere within tokens.

/// Passes text on up to the first stop string, and holds back what may be the beginning of one.
#[derive(Clone, Debug)]
pub struct StopStrings {
    stops: Vec<String>,
    held: String,
}

impl StopStrings {
    /// None of `stops` is empty.
    pub fn new(stops: Vec<String>) -> Self {
        Self { stops, held: String::new() }
    }

    /// The text that `piece` releases, and the stop string that follows it, if one does.
    pub fn push(&mut self, piece: &str) -> (String, Option<String>) {
        self.held += piece;
        // The one that ends first wins, so the result does not depend on how the text is cut into pieces.
        let found = self.stops.iter().filter_map(|stop| self.held.find(stop).map(|start| (start + stop.len(), start)));
        if let Some((end, start)) = found.min() {
            let text = self.finish();
            return (text[..start].into(), Some(text[start..end].into()));
        }
        (self.release(), None)
    }

    /// Likewise, where the text may not end yet. A stop string that `piece` completes is text like any other.
    pub fn pass(&mut self, piece: &str) -> String {
        self.held += piece;
        let ends = self.stops.iter().filter_map(|stop| Some(self.held.rfind(stop)? + stop.len()));
        let passed: String = self.held.drain(..ends.max().unwrap_or(0)).collect();
        passed + &self.release()
    }

    fn release(&mut self) -> String {
        let begins_stop = |&at: &usize| self.stops.iter().any(|stop| stop.starts_with(&self.held[at..]));
        let safe = self.held.char_indices().map(|(at, _)| at).find(begins_stop).unwrap_or(self.held.len());
        self.held.drain(..safe).collect()
    }

    /// The text still held back, which no stop string came of.
    pub fn finish(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}
