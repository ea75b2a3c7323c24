//! Reads tools, and the choice among them.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use ternion_service::ToolChoice;
use ternion_text::{Call, Format, Tool};

use super::{Allowance, Field, Fields};
use crate::Result;

/// How a protocol spells a function.
pub struct Dialect {
    /// Its `type`, which may be left out.
    pub kind: &'static str,
    pub schema_field: &'static str,
}

const OPENAI: Dialect = Dialect { kind: "function", schema_field: "parameters" };
/// OpenAI's type for a tool that takes plain text.
const CUSTOM: &str = "custom";

/// What a request offers the model.
#[derive(Default)]
pub struct Offer {
    pub tools: Vec<Tool>,
    pub choice: ToolChoice,
    pub is_parallel: bool,
}

/// Skips the tools that only their vendor can run, such as a web search. Clients offer them whatever the model.
pub fn functions(body: &mut Fields, dialect: &Dialect) -> Result<Vec<Tool>> {
    let mut skipped = 0;
    let read = |tool: Field| {
        let mut tool = tool.object()?;
        match tool.get("type", Field::string)?.filter(|kind| kind != dialect.kind) {
            Some(kind) if kind == CUSTOM => return custom(unwrapped(tool)?).map(Some),
            Some(_) => {
                skipped += 1;
                return Ok(None);
            }
            None => {}
        }
        let mut function = unwrapped(tool)?;
        let none = || json!({"type": "object", "properties": {}});
        Ok(Some(Tool {
            name: function.require("name")?.string()?,
            description: function.get("description", Field::string)?.unwrap_or_default(),
            parameters: function.get(dialect.schema_field, Field::json_object)?.unwrap_or_else(none),
            is_strict: function.flag("strict")?,
            custom: None,
        }))
    };
    let tools = body.get("tools", |tools| tools.list(read))?.into_iter().flatten().flatten().collect();
    if skipped > 0 {
        tracing::warn!("only functions and custom tools are offered to the model; skipped {skipped} of other types");
    }
    Ok(tools)
}

/// A model knows a format only from its prompt, so the description gains the grammar.
fn custom(mut tool: Fields) -> Result<Tool> {
    let name = tool.require("name")?.string()?;
    let mut description = tool.get("description", Field::string)?.unwrap_or_default();
    let mut format = None;
    if let Some(mut fields) = tool.get("format", Field::object)?
        && fields.require("type")?.one_of(&["text", "grammar"])? == "grammar"
    {
        let mut grammar = fields.get("grammar", Field::object)?.unwrap_or(fields);
        let is_lark = grammar.require("syntax")?.one_of(&["lark", "regex"])? == "lark";
        let definition = grammar.require("definition")?.string()?;
        let kind = if is_lark { "Lark grammar" } else { "regular expression" };
        description = format!("{description}\n\n`{}` must match this {kind}:\n{definition}", Tool::INPUT).trim().into();
        format = Some(if is_lark { Format::Lark(definition) } else { Format::Regex(definition) });
    }
    Ok(Tool::custom(name, description, format))
}

/// Chat completions put a tool's or a call's fields in an object of their own, and responses do not.
fn unwrapped(mut outer: Fields) -> Result<Fields> {
    outer.take("function").or_else(|| outer.take(CUSTOM)).map_or(Ok(outer), Field::object)
}

impl Offer {
    /// In either of OpenAI's protocols.
    pub fn of_openai(body: &mut Fields) -> Result<Self> {
        let choice = body.take("tool_choice");
        if choice.as_ref().is_some_and(|choice| choice.value == "none") {
            return Ok(Self::default());
        }
        let mut tools = functions(body, &OPENAI)?;
        let mode = |mode: Field| match mode.one_of(&["auto", "none", "required"])? {
            "required" => Result::<_>::Ok(ToolChoice::Required),
            _ => Ok(ToolChoice::Auto),
        };
        let name = |tool: Fields| unwrapped(tool)?.require("name")?.string();
        let choice = match choice {
            None => ToolChoice::Auto,
            Some(choice) if choice.value.is_string() => mode(choice)?,
            Some(choice) => {
                let mut choice = choice.object()?;
                if choice.require("type")?.one_of(&["function", CUSTOM, "allowed_tools"])? != "allowed_tools" {
                    ToolChoice::Named(name(choice)?)
                } else {
                    let mut allowed = choice.get("allowed_tools", Field::object)?.unwrap_or(choice);
                    let names = allowed.require("tools")?.list(|tool| Ok(name(tool.object()?).ok()))?;
                    let names: BTreeSet<_> = names.into_iter().flatten().collect();
                    tools.retain(|tool| names.contains(&tool.name));
                    mode(allowed.require("mode")?)?
                }
            }
        };
        Ok(Self { tools, choice, is_parallel: body.get("parallel_tool_calls", Field::boolean)?.unwrap_or(true) })
    }
}

/// A past call in either of OpenAI's protocols. Its arguments are a string of JSON, or from some clients an object.
/// A custom tool's has its `input` in their place.
pub fn past_call(mut call: Fields, id_field: &str, allowance: &mut Allowance) -> Result<Call> {
    let id = call.get(id_field, Field::string)?.unwrap_or_default();
    let mut function = unwrapped(call)?;
    let name = function.require("name")?.string()?;
    let arguments = match function.take("arguments") {
        Some(Field { value: object @ Value::Object(_), .. }) => object,
        Some(text) => {
            let text = text.string()?;
            Call::arguments_of(&text, allowance.parse(text.as_bytes())?.ok())
        }
        None => function.get("input", Field::string)?.map_or(json!({}), |input| json!({Tool::INPUT: input})),
    };
    Ok(Call { id, name, arguments })
}
