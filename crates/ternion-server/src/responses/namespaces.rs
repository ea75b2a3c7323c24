//! Functions that come in groups, as an MCP server's do. The model sees each under one name that includes its group's.

use std::collections::HashMap;

use serde_json::Value;

/// The group and the own name of each function that has one.
pub struct Namespaces(HashMap<String, [String; 2]>);

impl Namespaces {
    /// Rewrites a request's `tools` and `input` to have no groups. Whatever is malformed is left for their readers.
    pub fn flatten(tools: &mut Value, input: &mut Value) -> Self {
        let mut names = HashMap::new();
        let mut rename = |group: &Value, function: &mut Value| {
            if let (Some(group), Some(name)) = (group.as_str(), function["name"].as_str()) {
                let joined = format!("{}__{name}", group.trim_end_matches('_'));
                names.insert(joined.clone(), [group.into(), name.into()]);
                function["name"] = joined.into();
            }
        };
        let mut all = tools.as_array_mut().map(std::mem::take).unwrap_or_default();
        if let Some(items) = input.as_array_mut() {
            let additions = items.extract_if(.., |item| item["type"] == "additional_tools");
            all.extend(additions.flat_map(|mut item| members(&mut item)));
            items.iter_mut().for_each(|item| rename(&item["namespace"].clone(), item));
        }
        let ungroup = |mut tool: Value| match tool["type"] == "namespace" {
            true => {
                let mut functions = members(&mut tool);
                functions.iter_mut().for_each(|function| rename(&tool["name"], function));
                functions
            }
            false => vec![tool],
        };
        if !all.is_empty() {
            *tools = all.into_iter().flat_map(ungroup).collect();
        }
        Self(names)
    }

    /// Names the function that the model knows as `joined`, in a call or an event.
    pub fn name(&self, joined: &str, json: &mut Value) {
        match self.0.get(joined) {
            Some([group, name]) => (json["namespace"], json["name"]) = (group.as_str().into(), name.as_str().into()),
            None => json["name"] = joined.into(),
        }
    }
}

fn members(group: &mut Value) -> Vec<Value> {
    group["tools"].as_array_mut().map(std::mem::take).unwrap_or_default()
}
