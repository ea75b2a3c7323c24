//! Puts what a template would refuse or drop in a way that it takes. Text stays near its place, so that a conversation
//! which grows keeps its beginning, and with that its cache.

use std::collections::HashMap;
use std::mem::take;

use super::habits::Habits;
use super::mend;
use crate::{Call, Conversation, Form, Message, Tool, json};

/// `habits` takes some renderings to find, so a lone question does without.
pub fn adapt<'a>(conversation: &mut Conversation, habits: impl FnOnce() -> &'a Habits) {
    let Conversation { messages, tools, .. } = conversation;
    if tools.is_empty() && matches!(&messages[..], [only] if only.role == "user") {
        return;
    }
    let habits = habits();
    if habits.drops_developer {
        mend::developers(messages);
    }
    if habits.drops_stray_results {
        mend::stray_results(messages);
    }
    let has_no_user = messages.iter().all(|message| message.role != "user");
    if habits.drops_lone_system && has_no_user || habits.puts_tools_in_question && !tools.is_empty() {
        mend::begin_with_user(messages);
    }
    if !habits.lists_tools && !tools.is_empty() {
        describe_tools(messages, &take(tools), habits.form);
    }
    if matches!(habits.form, Form::Mistral | Form::MistralList) {
        renumber_calls(messages);
    }
    if habits.takes_single_calls {
        *messages = one_call_a_turn(take(messages));
    }
    for message in take(messages) {
        add(messages, message, habits);
    }
    if habits.puts_system_in_last_turn && messages.last().is_some_and(|last| last.role != "user") {
        mend::system_into_last_question(messages);
    }
}

/// Adds `message` after the others, or to the last of them.
fn add(messages: &mut Vec<Message>, mut message: Message, habits: &Habits) {
    if !habits.writes_calls && !message.calls.is_empty() {
        let calls = spell(&take(&mut message.calls), habits.form);
        message.append(&calls);
    }
    let last_role = messages.last().map(|last| &*last.role);
    let mut joins_last = !habits.takes_repeated_roles && last_role == Some(&message.role);
    match &*message.role {
        "system" if last_role.map_or(habits.takes_system, |_| habits.takes_late_system) => joins_last = false,
        // A turn of its own after a tool's result would break the order of roles that some templates check.
        "system" if last_role.is_some_and(|role| role != "assistant") => joins_last = true,
        "system" => message.role = "user".into(),
        "tool" if !habits.writes_results => {
            joins_last = last_role == Some("user");
            message = as_users(&message);
        }
        "tool" if !habits.writes_calls => {
            message.role = habits.form.definition().result_role.unwrap_or("tool").into();
            joins_last = false;
        }
        "tool" => joins_last = false,
        // Where users and the assistant must take turns, one who has had none gets a few words.
        "user" if last_role == Some("tool") && !habits.takes_repeated_roles => {
            messages.push(Message::new("assistant", "I have the result."));
        }
        "assistant" if last_role.is_none_or(|role| role == "system") && !habits.takes_repeated_roles => {
            messages.push(Message::new("user", "Hello."));
        }
        _ => {}
    }
    match messages.last_mut().filter(|last| joins_last && last.calls.is_empty()) {
        Some(last) => {
            last.append_all(&message);
            last.reasoning += &message.reasoning;
            last.calls = message.calls;
        }
        None => messages.push(message),
    }
}

/// A tool's result as a message of the user's.
pub fn as_users(result: &Message) -> Message {
    let mut message = Message::new("user", format!("<tool_response>\n{}", result.content));
    message.images.clone_from(&result.images);
    *message.last_text() += "\n</tool_response>";
    message
}

fn describe_tools(messages: &mut Vec<Message>, tools: &[Tool], form: Form) {
    let list: String = tools.iter().map(|tool| json::to_string(&tool.to_json()["function"]) + "\n").collect();
    let example = Call { id: String::new(), name: "NAME".into(), arguments: serde_json::json!({"KEY": "VALUE"}) };
    let example = spell(&[example], form);
    if messages.first().is_none_or(|first| first.role != "system") {
        messages.insert(0, Message::new("system", ""));
    }
    messages[0]
        .append(&format!("You can call these tools:\n{list}\nTo call one, write this and then stop:\n{example}"));
}

/// Calls as a part of a message's text, which can have no headers in it.
fn spell(calls: &[Call], form: Form) -> String {
    let form = if form.headers().is_some() { Form::Hermes } else { form };
    form.definition().spelling.spell(calls)
}

/// Mistral's templates insist on nine letters or digits.
fn renumber_calls(messages: &mut [Message]) {
    let mut numbers = HashMap::new();
    for Message { role, calls, call_id, .. } in messages {
        for id in calls.iter_mut().map(|call| &mut call.id).chain((role == "tool").then_some(call_id)) {
            if id.len() != 9 || !id.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
                let next = numbers.len();
                *id = format!("call{:05x}", numbers.entry(take(id)).or_insert(next));
            }
        }
    }
}

/// Each call gets a turn, followed by its result.
fn one_call_a_turn(messages: Vec<Message>) -> Vec<Message> {
    let (mut turns, mut messages) = (Vec::new(), messages.into_iter().peekable());
    while let Some(mut message) = messages.next() {
        if message.calls.len() < 2 {
            turns.push(message);
            continue;
        }
        let calls = take(&mut message.calls);
        let places: HashMap<_, _> = calls.iter().map(|call| call.id.clone()).zip(0..).collect();
        let mut placed = Vec::new();
        for (place, call) in calls.into_iter().enumerate() {
            placed.push((place, Message { role: "assistant".into(), calls: vec![call], ..take(&mut message) }));
        }
        while let Some(result) = messages.next_if(|next| next.role == "tool") {
            placed.push((places.get(&result.call_id).copied().unwrap_or(usize::MAX), result));
        }
        placed.sort_by_key(|&(place, _)| place);
        turns.extend(placed.into_iter().map(|(_, message)| message));
    }
    turns
}
