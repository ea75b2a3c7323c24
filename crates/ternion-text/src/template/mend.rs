//! Changes to a conversation that a template refuses or drops part of, although its meaning is clear. Each keeps all that was said.

use std::collections::HashSet;

use serde_json::json;

use super::adapt::as_users;
use crate::{Conversation, Message};

/// Gives the user the first turn after the system's, if the user does not have it.
pub fn begin_with_user(messages: &mut Vec<Message>) {
    let first = messages.iter().take_while(|message| message.role == "system").count();
    // Qwen's templates take such a text for a tool's.
    let is_question =
        |message: &Message| message.role == "user" && !message.content.trim().starts_with("<tool_response>");
    if !messages.get(first).is_some_and(is_question) {
        messages.insert(first, Message::new("user", "Begin."));
    }
}

/// Puts the system message before the user's last words, where Mistral's templates had it when those ended the conversation.
pub fn system_into_last_question(messages: &mut Vec<Message>) {
    let Some(last) = messages.iter().rposition(|message| message.role == "user") else { return };
    if messages[0].role == "system" {
        let mut system = messages.remove(0);
        let question = &mut messages[last - 1];
        system.append_all(question);
        (question.content, question.images) = (system.content, system.images);
    }
}

/// Leaves only the usual roles, no empty turn of the assistant's, and no result without its call.
pub fn turns(conversation: &mut Conversation) {
    let messages = &mut conversation.messages;
    messages.retain(|it| {
        let is_empty = it.content.is_empty() && it.images.is_empty() && it.reasoning.is_empty() && it.calls.is_empty();
        it.role != "assistant" || !is_empty
    });
    developers(messages);
    stray_results(messages);
    begin_with_user(messages);
}

pub fn developers(messages: &mut [Message]) {
    messages
        .iter_mut()
        .filter(|message| message.role == "developer")
        .for_each(|message| message.role = "system".into());
}

/// A result whose call is not in the assistant's last turn becomes the user's.
pub fn stray_results(messages: &mut [Message]) {
    let mut open_calls = HashSet::new();
    for message in messages {
        match &*message.role {
            "function" => *message = as_users(message),
            "tool" if !open_calls.contains(&message.call_id) => *message = as_users(message),
            "assistant" => open_calls = message.calls.iter().map(|call| call.id.clone()).collect(),
            _ => {}
        }
    }
}

/// Spells out what a tool's schema may leave unsaid, and what templates read without looking.
pub fn tools(conversation: &mut Conversation) {
    for parameters in conversation.tools.iter_mut().filter_map(|tool| tool.parameters.as_object_mut()) {
        parameters.entry("type").or_insert("object".into());
        parameters.entry("required").or_insert(json!([]));
        let properties = parameters.entry("properties").or_insert(json!({})).as_object_mut();
        for property in properties.into_iter().flat_map(|it| it.values_mut()).filter_map(|it| it.as_object_mut()) {
            property.entry("description").or_insert("".into());
        }
    }
}
