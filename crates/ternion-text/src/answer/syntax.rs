//! The syntax of calls. A call is well formed, and names a tool that was offered; anything else is prose.

use serde_json::{Value, json};

use super::may_become;
use crate::form::{FUNCTION, GRANITE, LLAMA, MISTRAL, MISTRAL_ARGUMENTS, MISTRAL_ID, OPENERS, TAG, TAG_END};
use crate::{Call, Tool};

/// An object with any other key is not a call. It may be a tool's definition.
const KEYS: [&str; 5] = ["name", "arguments", "parameters", "id", "type"];

/// Why text is not a call.
#[derive(Clone, Copy, Debug)]
pub enum Miss {
    /// More of it may make it one.
    Unfinished,
    Prose,
}

pub type Parsed<T> = Result<T, Miss>;

/// Lets the search for the end of long arguments go on where it stopped.
#[derive(Clone, Debug, Default)]
pub struct Progress {
    pub searched: usize,
    depth: usize,
    in_string: bool,
    is_escaped: bool,
    /// Where strings have line ends and tabs that are not escaped.
    raw_breaks: Vec<usize>,
}

pub struct Parser<'a> {
    /// What is left to read.
    pub text: &'a str,
    /// Whether the answer ends with it.
    pub is_last: bool,
    pub tools: &'a [Tool],
    pub progress: &'a mut Progress,
}

impl<'a> Parser<'a> {
    /// The calls that the text starts with, after one of `openers` or if it `takes_bare` none, and their length.
    pub fn calls(mut self, openers: &[&str], takes_bare: bool, starts_line: bool) -> Parsed<(Vec<Call>, usize)> {
        let length = self.text.len();
        let mut found = openers.iter().map(|&opener| Ok(self.skip(opener)?.then_some(opener)));
        let calls = match found.find_map(Result::transpose).transpose()? {
            Some(TAG) => self.tagged()?,
            // With no tag around it, one within a sentence is an example.
            Some(FUNCTION) if starts_line => {
                let call = self.function()?;
                self.skip(TAG_END)?;
                vec![call]
            }
            Some(MISTRAL) if self.peek()? != '[' => vec![self.named_call()?],
            Some(MISTRAL | GRANITE) => self.json_calls(true)?,
            Some(LLAMA) => self.bare(true)?,
            None if takes_bare => self.bare(false)?,
            Some(_) | None => return Err(Miss::Prose),
        };
        Ok((calls, length - self.text.len()))
    }

    /// Models forget the closing tag before another call and at the end, and Granite's lists have none.
    fn tagged(&mut self) -> Parsed<Vec<Call>> {
        let is_list = self.peek()? == '[';
        let calls = if self.skip(FUNCTION)? { vec![self.function()?] } else { self.json_calls(true)? };
        if self.skip(TAG_END)? || is_list || self.ends_calls()? { Ok(calls) } else { Err(Miss::Prose) }
    }

    /// JSON that text follows is an example.
    fn bare(&mut self, is_marked: bool) -> Parsed<Vec<Call>> {
        let calls = self.json_calls(is_marked)?;
        self.skip(";")?;
        if self.ends_calls()? || self.peek()? == '{' { Ok(calls) } else { Err(Miss::Prose) }
    }

    /// Whether the answer ends here, or goes on with another call.
    fn ends_calls(&self) -> Parsed<bool> {
        let rest = self.text.trim_start();
        if !self.is_last && OPENERS.iter().any(|opener| may_become(rest, opener)) {
            return Err(Miss::Unfinished);
        }
        Ok(rest.is_empty() || OPENERS.iter().any(|opener| rest.starts_with(opener)))
    }

    fn named_call(&mut self) -> Parsed<Call> {
        let tool = self.tool('[')?;
        if self.skip(MISTRAL_ID)? {
            self.text = self.text.trim_start_matches(|it: char| it.is_ascii_alphanumeric());
        }
        self.expect(MISTRAL_ARGUMENTS)?;
        call(tool, self.json()?)
    }

    /// An object, or a list of them. Only after an opener is a name alone a call.
    fn json_calls(&mut self, is_marked: bool) -> Parsed<Vec<Call>> {
        let objects = match self.json()? {
            Value::Array(objects) if !objects.is_empty() => objects,
            other @ (Value::Array(_) | Value::Object(_)) => vec![other],
            Value::Null | Value::Bool(_) | Value::Number(_) | Value::String(_) => return Err(Miss::Prose),
        };
        let read = |mut object: Value| {
            let fields = object.as_object_mut().filter(|it| it.keys().all(|key| KEYS.contains(&&**key)));
            let fields = fields.ok_or(Miss::Prose)?;
            let arguments = fields.remove("arguments").or_else(|| fields.remove("parameters"));
            let arguments = arguments.or(is_marked.then(|| json!({}))).ok_or(Miss::Prose)?;
            call(self.tools.iter().find(|tool| object["name"] == tool.name).ok_or(Miss::Prose)?, arguments)
        };
        objects.into_iter().map(read).collect()
    }

    /// The tool whose name comes next, before `end`.
    pub fn tool(&mut self, end: char) -> Parsed<&'a Tool> {
        let text = self.text.trim_start();
        let is_named = |tool: &&Tool| text.strip_prefix(&tool.name).is_some_and(|rest| rest.starts_with(end));
        let Some(tool) = self.tools.iter().find(is_named) else {
            let is_begun = self.tools.iter().any(|tool| tool.name.starts_with(text));
            return Err(if is_begun { Miss::Unfinished } else { Miss::Prose });
        };
        self.text = &text[tool.name.len()..];
        Ok(tool)
    }

    /// An object or a list.
    pub fn json(&mut self) -> Parsed<Value> {
        if !matches!(self.peek()?, '{' | '[') {
            return Err(Miss::Prose);
        }
        let (text, scan) = (self.text.trim_start(), &mut *self.progress);
        while scan.searched == 0 || scan.depth > 0 {
            match *text.as_bytes().get(scan.searched).ok_or(Miss::Unfinished)? {
                _ if scan.is_escaped => scan.is_escaped = false,
                b'"' => scan.in_string = !scan.in_string,
                b'\n' | b'\t' if scan.in_string => scan.raw_breaks.push(scan.searched),
                byte if scan.in_string => scan.is_escaped = byte == b'\\',
                b'{' | b'[' => scan.depth += 1,
                b'}' | b']' => scan.depth -= 1,
                _ => {}
            }
            scan.searched += 1;
        }
        self.text = &text[scan.searched..];
        // Small models write a file's lines into a string as they are.
        let (mut json, mut copied) = (String::new(), 0);
        for &at in &scan.raw_breaks {
            json.extend([&text[copied..at], if text[at..].starts_with('\n') { "\\n" } else { "\\t" }]);
            copied = at + 1;
        }
        serde_json::from_str(&(json + &text[copied..scan.searched])).map_err(|_| Miss::Prose)
    }

    /// The next character that is not white space.
    pub fn peek(&self) -> Parsed<char> {
        self.text.trim_start().chars().next().ok_or(Miss::Unfinished)
    }

    /// Passes white space and `marker`, if that comes next.
    pub fn skip(&mut self, marker: &str) -> Parsed<bool> {
        let text = self.text.trim_start();
        if !self.is_last && may_become(text, marker) {
            return Err(Miss::Unfinished);
        }
        Ok(text.strip_prefix(marker).map(|rest| self.text = rest).is_some())
    }

    pub fn expect(&mut self, marker: &str) -> Parsed<()> {
        if self.skip(marker)? { Ok(()) } else { Err(Miss::Prose) }
    }
}

/// Some models write the arguments as a string of JSON, as OpenAI's protocol does.
pub fn call(tool: &Tool, arguments: Value) -> Parsed<Call> {
    let arguments = arguments.as_str().and_then(|json| json.parse().ok()).unwrap_or(arguments);
    arguments.is_object().then(|| Call { id: String::new(), name: tool.name.clone(), arguments }).ok_or(Miss::Prose)
}
