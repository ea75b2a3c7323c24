//! Follows Markdown's code spans and fences, in which a call is only being shown.

/// Backticks or tildes in a row.
#[derive(Clone, Copy, Debug)]
struct Run {
    mark: char,
    length: usize,
    starts_line: bool,
}

impl Run {
    fn is_fence(self) -> bool {
        self.starts_line && self.length >= 3
    }
}

#[derive(Clone, Debug, Default)]
pub struct Code {
    /// What opened the code that the text is in.
    opener: Option<Run>,
    /// What has just been read.
    run: Option<Run>,
}

impl Code {
    /// Whether `character`, which comes next, lies in code. It `starts_line` if only white space is before it there.
    pub fn takes(&mut self, character: char, starts_line: bool) -> bool {
        if let Some(run) = self.run.take_if(|run| run.mark != character) {
            self.opener = match self.opener {
                None => Some(run).filter(|run| run.mark == '`' || run.is_fence()),
                Some(opener) => Some(opener).filter(|_| run.mark != opener.mark || run.length < opener.length),
            };
        }
        match character {
            '`' | '~' => self.run.get_or_insert(Run { mark: character, length: 0, starts_line }).length += 1,
            // A stray backtick hides no more than its line.
            '\n' => self.opener = self.opener.filter(|opener| opener.is_fence()),
            _ => {}
        }
        self.opener.is_some()
    }
}
