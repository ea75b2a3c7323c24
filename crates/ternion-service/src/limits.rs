//! The limits on a request's stop strings, images, tools and JSON.

use std::collections::HashSet;

use serde_json::Value;
use ternion_text::Tool;

use crate::{Error, MAX_IMAGES, Result, ToolChoice};

const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 256;
const MAX_TOOLS: usize = 1024;
const MAX_NAME_BYTES: usize = 256;
/// It leaves room below a template's limit for what messages put around it.
const MAX_DEPTH: usize = 48;

pub fn check_stops(stops: &[String]) -> Result<()> {
    if stops.len() > MAX_STOPS {
        let message = format!("there are {} stop strings, and the limit is {MAX_STOPS}", stops.len());
        return Err(Error::request("stop", message));
    }
    let Some(stop) = stops.iter().find(|stop| !(1..=MAX_STOP_BYTES).contains(&stop.len())) else { return Ok(()) };
    Err(Error::request("stop", format!("a stop string has from 1 to {MAX_STOP_BYTES} bytes, not {}", stop.len())))
}

pub fn check_images(count: usize) -> Result<()> {
    if count <= MAX_IMAGES {
        return Ok(());
    }
    Err(Error::request("messages", format!("there are {count} images, and the limit is {MAX_IMAGES}")))
}

pub fn check_tools(tools: &[Tool], choice: &ToolChoice) -> Result<()> {
    let refuse = |setting, problem: String| Err(Error::request(setting, problem));
    if tools.len() > MAX_TOOLS {
        return refuse("tools", format!("there are {} tools, and the limit is {MAX_TOOLS}", tools.len()));
    }
    let mut names = HashSet::new();
    for Tool { name, .. } in tools {
        // Calls spell names with no escapes.
        let is_syntax = |it: char| it.is_whitespace() || it.is_control() || r#""\<>[]"#.contains(it);
        if !(1..=MAX_NAME_BYTES).contains(&name.len()) || name.contains(is_syntax) {
            let rule = format!(r#"from 1 to {MAX_NAME_BYTES} bytes, with no white space and none of "\<>[]"#);
            return refuse("tools", format!("a tool's name has {rule}, unlike `{name:.80}`"));
        }
        if !names.insert(name) {
            return refuse("tools", format!("two tools are named `{name}`"));
        }
    }
    check_depth("tools", tools.iter().map(|tool| &tool.parameters))?;
    match choice {
        ToolChoice::Required if tools.is_empty() => refuse("tool_choice", "a call is required, of no tool".into()),
        ToolChoice::Named(name) if !names.contains(name) => {
            refuse("tool_choice", format!("there is no tool named `{name:.80}`"))
        }
        ToolChoice::Auto | ToolChoice::Required | ToolChoice::Named(_) => Ok(()),
    }
}

pub fn check_depth<'a>(setting: &'static str, values: impl Iterator<Item = &'a Value>) -> Result<()> {
    if values.map(depth).max().unwrap_or(0) <= MAX_DEPTH {
        return Ok(());
    }
    Err(Error::request(setting, format!("JSON may be nested at most {MAX_DEPTH} deep")))
}

fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(entries) => 1 + entries.values().map(depth).max().unwrap_or(0),
        Value::Null | Value::Bool(_) | Value::Number(_) | Value::String(_) => 0,
    }
}
