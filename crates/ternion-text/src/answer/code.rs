//! Follows Markdown's code spans and fences, in which a call is only being shown.

#[derive(Clone, Debug, Default)]
pub struct Code {
    /// The backticks that opened the span that the text is in, or zero.
    opened_by: usize,
    /// Those just read.
    run: usize,
}

impl Code {
    const FENCE: usize = 3;

    /// Whether `character`, which comes next, lies in code.
    pub fn takes(&mut self, character: char) -> bool {
        if character == '`' {
            self.run += 1;
            return true;
        }
        match std::mem::take(&mut self.run) {
            run if self.opened_by == 0 => self.opened_by = run,
            run if run >= self.opened_by => self.opened_by = 0,
            _ => {}
        }
        // A stray backtick hides no more than its line.
        if character == '\n' && self.opened_by < Self::FENCE {
            self.opened_by = 0;
        }
        self.opened_by > 0
    }
}
