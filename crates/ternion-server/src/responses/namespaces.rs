//! Tools that come in groups, as an MCP server's do. The model sees each under one name that includes its group's.

use std::collections::HashMap;
use std::mem::take;

use serde_json::Value;

/// A little more than a tool's name may have.
const MAX_GROUP_BYTES: usize = 260;

/// The group and the own name of each tool that has one.
#[derive(Default)]
pub struct Namespaces(HashMap<String, [String; 2]>);

impl Namespaces {
    /// Rewrites a request's `tools`, with the `added` ones, and its `choice` to have no groups. Whatever is malformed is
    /// left for their readers.
    pub fn flatten(tools: &mut Value, added: Vec<Value>, choice: &mut Value) -> Self {
        let mut namespaces = Self::default();
        if tools.is_array() || tools.is_null() {
            let all = tools.as_array_mut().map(take).unwrap_or_default().into_iter().chain(added);
            *tools = all.flat_map(|tool| namespaces.ungroup(tool)).collect();
        }
        // A choice may leave the group out, unless a tool outside any group has that name.
        let names = namespaces.0.iter().map(|(joined, [_, name])| (&**name, &**joined));
        let mut names: HashMap<_, _> = names.collect();
        for name in tools.as_array().into_iter().flatten().filter_map(|tool| tool["name"].as_str()) {
            names.remove(name);
        }
        let rename = |chosen: &mut Value| {
            if let Some(&joined) = chosen["name"].as_str().and_then(|name| names.get(name))
                && chosen["namespace"].is_null()
            {
                chosen["name"] = joined.into();
            }
            join_name(chosen);
        };
        rename(choice);
        choice.get_mut("tools").and_then(Value::as_array_mut).into_iter().flatten().for_each(rename);
        namespaces
    }

    fn ungroup(&mut self, mut tool: Value) -> Vec<Value> {
        if tool["type"] != "namespace" {
            return vec![tool];
        }
        let mut members = members(&mut tool);
        // The model reads what the group is for once, with its first member.
        let mut purpose = tool["description"].as_str();
        for member in &mut members {
            let (Some(group), Some(name)) = (tool["name"].as_str(), member["name"].as_str()) else { continue };
            // Each member gets a copy. A longer one makes names that are refused just the same.
            let group = &group[..group.floor_char_boundary(MAX_GROUP_BYTES)];
            let joined = joined(group, name);
            self.0.insert(joined.clone(), [group.into(), name.into()]);
            member["name"] = joined.into();
            if let Some(purpose) = purpose.take() {
                let own = member["description"].as_str().unwrap_or_default();
                member["description"] = format!("{purpose}\n\n{own}").trim().into();
            }
        }
        members
    }

    /// Names the tool that the model knows as `joined`, in a call or an event.
    pub fn name(&self, joined: &str, json: &mut Value) {
        match self.0.get(joined) {
            Some([group, name]) => (json["namespace"], json["name"]) = (group.as_str().into(), name.as_str().into()),
            None => json["name"] = joined.into(),
        }
    }
}

/// Gives a past call, or a chosen tool, the name that the model knows.
pub fn join_name(json: &mut Value) {
    if let (Some(group), Some(name)) = (json["namespace"].as_str(), json["name"].as_str()) {
        json["name"] = joined(group, name).into();
    }
}

fn joined(group: &str, name: &str) -> String {
    format!("{}__{name}", group.trim_end_matches('_'))
}

/// Takes the `tools` out of an object.
pub fn members(group: &mut Value) -> Vec<Value> {
    group["tools"].as_array_mut().map(take).unwrap_or_default()
}
