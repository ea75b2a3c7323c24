//! The lines that start with a slash.

use std::path::{Path, PathBuf};

use clap::Parser;
use clap::error::ErrorKind;

use super::{Chat, transcript};
use crate::cli::options::token_limit;
use crate::cli::sampling::SamplingOptions;
use crate::cli::{Failure, Outcome, terminal};
use crate::{Error, Image};

const HELP: &str = "\
/system [TEXT]     shows or sets the system message; /system \"\" removes it
/set [NAME VALUE]  shows or changes the settings, as in /set temperature 0.7
/image FILE        adds an image to your next message
/save FILE         writes the conversation as JSON
/load FILE         goes on with a saved conversation, or one that the chat page exported
/clear             starts over
/exit or Ctrl-D    leaves
Ctrl-C stops an answer. End a line with \\ to go on in the next.";

const SETTINGS: &str = "temperature, top-k, top-p, min-p, seed, repetition-penalty, frequency-penalty, \
    presence-penalty, logit-bias, max-tokens and think";

/// A command's name and the rest of its line. A path such as `/etc/hosts`, or a comment in code, is none.
pub fn split(line: &str) -> Option<(&str, &str)> {
    let line = line.strip_prefix('/')?;
    let (name, rest) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
    name.chars().all(|it| it.is_alphanumeric() || "-_?".contains(it)).then_some((name, rest.trim()))
}

/// One sampling option, read as the command line reads it.
#[derive(Parser)]
#[command(no_binary_name = true, disable_help_flag = true)]
struct Setting {
    #[command(flatten)]
    sampling: SamplingOptions,
}

impl Chat {
    pub(super) fn obey(&mut self, command: &str, rest: &str) -> Outcome {
        let path = || match rest {
            "" => Err(Failure::Failed(format!("/{command} needs the path of a file"))),
            typed => Ok(typed_path(typed)),
        };
        match command {
            "help" | "?" => terminal::note(format_args!("{HELP}")),
            "clear" | "reset" => self.start_over(Vec::new()),
            "system" => self.set_system(rest)?,
            "set" => self.set(rest)?,
            "image" => self.add_image(&path()?)?,
            "save" => self.save(&path()?)?,
            "load" => self.load(&path()?)?,
            _ if rest.is_empty() => terminal::note(format_args!("/{command} is not a command; /help lists them")),
            // It may be a message, whose answer a script would wait for.
            _ => {
                let remedy = "/help lists them, and with a space before it the line goes to the model";
                return Err(Failure::Failed(format!("/{command} is not a command; {remedy}")));
            }
        }
        Ok(())
    }

    fn set_system(&mut self, text: &str) -> Outcome {
        if text.matches("\"\"\"").count() == 1 {
            return Err(Failure::Failed(
                "the quotes are not closed; to go on in the next line, end one with \\".into(),
            ));
        }
        if !text.is_empty() {
            let unquoted = ["\"\"\"", "\""]
                .iter()
                .find_map(|quote| text.strip_prefix(quote)?.strip_suffix(quote).filter(|inner| !inner.contains(quote)));
            self.system = Some(unquoted.unwrap_or(text).to_owned()).filter(|text| !text.is_empty());
        }
        match &self.system {
            Some(system) => terminal::note(format_args!("[system message: {system}]")),
            None => terminal::note(format_args!("[no system message]")),
        }
        Ok(())
    }

    /// Ollama's spellings work too, as in `parameter num_predict 100`.
    fn set(&mut self, setting: &str) -> Outcome {
        let setting = setting.strip_prefix("parameter ").unwrap_or(setting).trim_start();
        let (name, value) = setting.split_once([' ', '=']).unwrap_or((setting, ""));
        let name = name.trim_start_matches('-').replace('_', "-");
        let refusal = |why: &str| Failure::Failed(format!("cannot set {name}: {why}"));
        match (name.as_str(), value.trim()) {
            ("", _) => {}
            ("system", text) => return self.set_system(text),
            ("think", "" | "on" | "true") => self.thinking = Some(true),
            ("think", "off" | "false") | ("nothink" | "no-think", "") => self.thinking = Some(false),
            ("think", _) => return Err(refusal("give on or off")),
            ("max-tokens" | "num-predict", limit) => self.max_tokens = token_limit(limit).map_err(|it| refusal(&it))?,
            (name, value) => {
                let setting = Setting::try_parse_from([format!("--{name}={value}")]).map_err(|error| {
                    match error.kind() == ErrorKind::UnknownArgument {
                        true => refusal(&format!("the settings are {SETTINGS}")),
                        false => refusal(&format!("`{value}` is no value for it")),
                    }
                })?;
                let mut change = setting.sampling.read()?;
                change.logit_bias.take_if(|_| name != "logit-bias");
                // A seed of -1 is read as none.
                self.sampling.seed.take_if(|_| name == "seed");
                self.sampling = change.or(&self.sampling);
            }
        }
        self.show_settings();
        Ok(())
    }

    fn show_settings(&self) {
        let sampling = &self.sampling;
        let bias = sampling.logit_bias.iter().flatten().map(|(token, bias)| format!("{token}={bias}"));
        let settings = [
            sampling.temperature.map(|it| format!("temperature {it}")),
            sampling.top_k.map(|it| format!("top-k {it}")),
            sampling.top_p.map(|it| format!("top-p {it}")),
            sampling.min_p.map(|it| format!("min-p {it}")),
            sampling.seed.map(|it| format!("seed {it}")),
            sampling.repetition_penalty.map(|it| format!("repetition-penalty {it}")),
            sampling.frequency_penalty.map(|it| format!("frequency-penalty {it}")),
            sampling.presence_penalty.map(|it| format!("presence-penalty {it}")),
            bias.reduce(|all, next| format!("{all},{next}")).map(|it| format!("logit-bias {it}")),
            self.max_tokens.map(|it| format!("max-tokens {it}")),
            self.thinking.map(|it| format!("think {}", if it { "on" } else { "off" })),
        ];
        match &Vec::from_iter(settings.into_iter().flatten())[..] {
            [] => terminal::note(format_args!("[the model's defaults; you can set {SETTINGS}]")),
            given => terminal::note(format_args!("[{}]", given.join(", "))),
        }
    }

    fn add_image(&mut self, path: &Path) -> Outcome {
        self.model.service.prompter().vision().map_err(Error::invalid)?;
        let image = Image::open(path)?;
        terminal::note(format_args!(
            "[an image of {} x {} goes with your next message]",
            image.width(),
            image.height()
        ));
        self.images.push(image);
        Ok(())
    }

    fn save(&self, path: &Path) -> Outcome {
        transcript::write(path, self.system.as_deref(), &self.turns)?;
        terminal::note(format_args!("[saved {} messages in {}]", 2 * self.turns.len(), path.display()));
        Ok(())
    }

    fn load(&mut self, path: &Path) -> Outcome {
        let (system, turns) = transcript::read(path)?;
        terminal::note(format_args!("[loaded {} messages from {}]", 2 * turns.len(), path.display()));
        self.system = system.or(self.system.take());
        self.start_over(turns);
        Ok(())
    }
}

/// A terminal quotes or escapes the path of a file that is dropped on it, and no shell is there to expand a `~`.
fn typed_path(typed: &str) -> PathBuf {
    let is_quoted = cfg!(unix) && (typed.starts_with(['\'', '"']) || typed.contains('\\'));
    let words = shlex::split(typed).filter(|words| is_quoted && words.len() == 1 && !Path::new(typed).exists());
    let path = words.as_ref().map_or(typed.trim_matches('"'), |words| &words[0]);
    path.strip_prefix("~/").and_then(|rest| Some(dirs::home_dir()?.join(rest))).unwrap_or_else(|| path.into())
}
