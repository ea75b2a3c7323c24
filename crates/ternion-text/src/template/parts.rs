//! A message's content as a template takes it: a text, or a list of texts and images.

use serde_json::{Value, json};

use super::ChatTemplate;
use crate::{Call, Conversation, Message};

/// How a model's template shows an image.
#[derive(Clone, Debug, Default)]
pub struct ImageTokens {
    /// What it writes for one.
    pub placeholder: String,
    /// What stands for one within a text, in a role where the template takes no images. It has the placeholder in it.
    pub inline: String,
    /// The other tokens that only an image may bring.
    pub reserved: Vec<String>,
}

/// What a template takes, found by trying it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Parts {
    /// Whether it loses a content that is a plain text, as SmolVLM's first one does.
    needs_lists: bool,
    images_from_users: bool,
    images_from_tools: bool,
}

impl Parts {
    pub fn probe(template: &ChatTemplate) -> Self {
        // No other template has a reason to take lists, and trying one takes time at every start.
        if !template.source.contains("image") {
            return Self::default();
        }
        let shows = |messages: Vec<Message>, as_list: &dyn Fn(&str) -> Value, wanted: &[&str]| {
            let content =
                |it: &Message| if it.content == "trial_text" { as_list(&it.content) } else { json!(it.content) };
            let text = template.render_with(&Conversation::from(messages), true, &content).unwrap_or_default();
            wanted.iter().all(|word| text.contains(word))
        };
        let question = || vec![Message::new("user", "trial_text")];
        let call = Call { id: "trialid01".into(), name: "trial_call".into(), arguments: json!({}) };
        let calling = Message { calls: vec![call], ..Message::new("assistant", "") };
        let result = vec![Message::new("user", "Look."), calling, Message::result("trialid01", "trial_text")];
        let with_image = |text: &str| json!([{"type": "image"}, text_part(text)]);
        let takes_image = |messages| {
            template.images.as_ref().is_some_and(|it| shows(messages, &with_image, &["trial_text", &it.placeholder]))
        };
        Self {
            needs_lists: !shows(question(), &|text| json!(text), &["trial_text"])
                && shows(question(), &|text| json!([text_part(text)]), &["trial_text"]),
            images_from_users: takes_image(question()),
            images_from_tools: takes_image(result),
        }
    }

    /// That of `message`. `inline` stands for an image where none may be a part.
    pub fn content(self, message: &Message, inline: &str) -> Value {
        let takes_images =
            message.role == "user" && self.images_from_users || message.role == "tool" && self.images_from_tools;
        if takes_images && !message.images.is_empty() {
            let parts = message.texts().enumerate().flat_map(|(index, text)| {
                [(index > 0).then(|| json!({"type": "image"})), (!text.is_empty()).then(|| text_part(text))]
            });
            return parts.flatten().collect();
        }
        let text = Vec::from_iter(message.texts()).join(inline);
        if self.needs_lists { json!([text_part(&text)]) } else { text.into() }
    }
}

fn text_part(text: &str) -> Value {
    json!({"type": "text", "text": text})
}
