//! What the user types: line editing, and the lines of earlier chats.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use rustyline::DefaultEditor;
use rustyline::config::{Behavior, Config};
use rustyline::error::ReadlineError;

use crate::cli::{Failure, Outcome};

const REMEMBERED_LINES: usize = 1000;

pub struct Keyboard {
    editor: DefaultEditor,
    history: Option<PathBuf>,
}

impl Keyboard {
    /// Lines that come from a pipe are never saved.
    pub fn open(keeps_history: bool) -> Outcome<Self> {
        let is_terminal = io::stdin().is_terminal();
        // The prompt and the editing stay on the terminal when the answers go to a file.
        let behavior = if is_terminal { Behavior::PreferTerm } else { Behavior::Stdio };
        let config = Config::builder().behavior(behavior).max_history_size(REMEMBERED_LINES).map_err(failure)?;
        let folder = dirs::state_dir().or_else(dirs::data_local_dir).filter(|_| keeps_history && is_terminal);
        let editor = DefaultEditor::with_config(config.build()).map_err(failure)?;
        let mut keyboard = Self { editor, history: folder.map(|folder| folder.join("ternion").join("history")) };
        keyboard.with_history(|editor, path| {
            path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
            if path.exists() { editor.load_history(path) } else { Ok(()) }
        });
        Ok(keyboard)
    }

    /// The next message, or `None` at the end of the input. Ctrl-C throws away what has been typed of it.
    pub fn read(&mut self) -> Outcome<Option<String>> {
        let mut text = String::new();
        loop {
            let line = match self.editor.readline(if text.is_empty() { "> " } else { ". " }) {
                Ok(line) => line,
                Err(ReadlineError::Interrupted) => return Ok(Some(String::new())),
                Err(ReadlineError::Eof) => return Ok(Some(text).filter(|text| !text.is_empty())),
                Err(cause) => return Err(failure(cause)),
            };
            text += line.trim_start_matches('\u{feff}');
            if !text.ends_with('\\') {
                break;
            }
            text.pop();
            text.push('\n');
        }
        self.editor.add_history_entry(&text).map_err(failure)?;
        self.with_history(|editor, path| editor.append_history(path));
        Ok(Some(text))
    }

    /// A chat goes on without its history file.
    fn with_history(&mut self, work: impl FnOnce(&mut DefaultEditor, &Path) -> rustyline::Result<()>) {
        if let Some(path) = &self.history
            && let Err(cause) = work(&mut self.editor, path)
        {
            tracing::warn!("typed lines are not saved: {}: {cause}", path.display());
            self.history = None;
        }
    }
}

fn failure(cause: ReadlineError) -> Failure {
    Failure::Failed(format!("cannot read standard input: {cause}"))
}
