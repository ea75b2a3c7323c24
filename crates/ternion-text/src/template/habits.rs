//! What a template takes, found by giving it small conversations and looking for their words in what comes out.

use serde_json::json;

use super::ChatTemplate;
use crate::{Call, Conversation, Form, Message, Tool};

#[derive(Debug)]
pub struct Habits {
    /// Whether it laid out a plain question.
    pub works: bool,
    pub takes_system: bool,
    /// After the first message, and in its place.
    pub takes_late_system: bool,
    /// Whether the system message is lost where the user has no turn.
    pub drops_lone_system: bool,
    /// Whether it is lost where the last turn is not the user's.
    pub puts_system_in_last_turn: bool,
    /// Whether, with tools, anything is lost unless the user has the first turn.
    pub puts_tools_in_question: bool,
    pub drops_developer: bool,
    /// Whether a result is lost if no call comes before it.
    pub drops_stray_results: bool,
    pub takes_repeated_roles: bool,
    pub lists_tools: bool,
    pub writes_calls: bool,
    pub takes_single_calls: bool,
    pub writes_results: bool,
    pub form: Form,
}

impl Habits {
    /// A template that fails even the plainest trial gets conversations as they are, and so gives its own complaint.
    const UNKNOWN: Self = Self {
        works: false,
        takes_system: true,
        takes_late_system: true,
        drops_lone_system: false,
        puts_system_in_last_turn: false,
        puts_tools_in_question: false,
        drops_developer: false,
        drops_stray_results: false,
        takes_repeated_roles: true,
        lists_tools: true,
        writes_calls: true,
        takes_single_calls: false,
        writes_results: true,
        form: Form::Hermes,
    };

    /// Asks as little of the template as can be: tools, calls and results are all text.
    pub fn plainest(&self) -> Self {
        Self {
            takes_late_system: false,
            takes_repeated_roles: false,
            lists_tools: false,
            writes_calls: false,
            takes_single_calls: false,
            writes_results: false,
            ..*self
        }
    }

    pub fn probe(template: &ChatTemplate) -> Self {
        let render = |tools: &[Tool], messages: &[&Message]| {
            let messages = messages.iter().copied().cloned().collect();
            let trial = Conversation { messages, tools: tools.into(), ..Conversation::default() };
            template.render(&trial, true).unwrap_or_default()
        };
        let [rule, question, answer, another] = [
            ("system", "trial_rule"),
            ("user", "trial_question"),
            ("assistant", "trial_answer"),
            ("user", "trial_more"),
        ]
        .map(|(role, word)| Message::new(role, word));
        let properties = json!({"a": {"type": "string", "description": "A word."}});
        let parameters = json!({"type": "object", "properties": properties, "required": ["a"]});
        let tool = [Tool {
            name: "trial_tool".into(),
            description: "Tries.".into(),
            parameters,
            is_strict: false,
            custom: None,
        }];

        // Some templates fail without tools, and others with them.
        let listing = render(&tool, &[&question]);
        let lists_tools = listing.contains("trial_tool");
        if !lists_tools && !render(&[], &[&question]).contains("trial_question") {
            return Self::UNKNOWN;
        }
        let alone = render(&[], &[&rule]);
        let render = |messages: &[&Message]| render(if lists_tools { &tool } else { &[] }, messages);
        let keeps = |messages: &[&Message]| {
            let text = render(messages);
            let places: Option<Vec<_>> = messages.iter().map(|message| text.find(&message.content)).collect();
            places.is_some_and(|places| places.is_sorted())
        };

        let call = |id: &str| Call { id: id.into(), name: "trial_call".into(), arguments: json!({"a": id}) };
        let calling = |calls| Message { calls, ..Message::new("assistant", "") };
        let [first, second] = ["trialid01", "trialid02"].map(|id| Message::result(id, "trial_result"));
        let single = render(&[&question, &calling(vec![call("trialid01")]), &first]);
        let double = render(&[&question, &calling(vec![call("trialid01"), call("trialid02")]), &first, &second]);
        let writes_calls = single.contains("trial_call") && single.contains("trialid01");
        let takes_system = keeps(&[&rule, &question]);
        // A refusal is no loss, since it can be mended when it comes.
        let lacks = |text: &str, words: &[&str]| !text.is_empty() && words.iter().any(|word| !text.contains(word));
        let unasked = render(&[&rule, &calling(vec![call("trialid01")]), &first]);
        let shown: Vec<_> = ["trial_tool", "trial_rule", "trial_call"]
            .into_iter()
            .filter(|&it| it == "trial_rule" || single.contains(it))
            .collect();
        let answered = [
            render(&[&rule, &question, &answer]),
            render(&[&rule, &question, &calling(vec![call("trialid01")]), &first]),
        ];
        let developer = Message::new("developer", "trial_rule");
        Self {
            works: true,
            takes_system,
            drops_lone_system: takes_system && lacks(&alone, &["trial_rule"]),
            puts_system_in_last_turn: takes_system && answered.iter().any(|text| lacks(text, &["trial_rule"])),
            puts_tools_in_question: lists_tools && lacks(&unasked, &shown),
            drops_developer: lacks(&render(&[&developer, &question]), &["trial_rule"]),
            drops_stray_results: single.contains("trial_result")
                && lacks(&render(&[&question, &first]), &["trial_result"]),
            takes_late_system: keeps(&[&question, &answer, &rule, &another]),
            takes_repeated_roles: keeps(&[&question, &another]),
            lists_tools,
            writes_calls,
            takes_single_calls: writes_calls && !double.contains("trialid02"),
            writes_results: single.contains("trial_result") && (lists_tools || writes_calls),
            form: template
                .evident_form
                .unwrap_or_else(|| Form::of_trial(if writes_calls { &single } else { &listing })),
        }
    }
}
