//! Regular expressions, choices, Lark and GBNF, for answers and for custom tools.

use serde_json::json;
use ternion_text::{Constraint, CustomInput, Form, Format, Thinking, Tool};

use super::{TAGS, check, of_calls, of_format};

const PATCH: &str = r#"
start: "*** Begin" LF change+ "*** End" LF?
change: "*** File: " name LF line+ -> file
name: /(.+)/
line: ("+" | "-") /(.*)/ LF
%import common.LF
"#;

fn grammar(source: &str) -> Constraint {
    of_format(&Format::Lark(source.into()), Thinking::Unexpected).unwrap()
}

#[test]
fn a_regular_expression_or_a_choice_is_the_whole_answer_after_any_thinking() {
    let regex = of_format(&Format::Regex(r"\d+/\d+".into()), Thinking::Possible(TAGS)).unwrap();
    check(&regex, &["1/23", "<think>a</think>\n\n1/2"], &[" 1/2", "1/2 ", "1/", "<think>1/2"]);
    let choices = ["a.", "", "a\" | \"b"].map(String::from).into();
    check(&of_format(&Format::Choice(choices), Thinking::Unexpected).unwrap(), &["a.", "", "a\" | \"b"], &["ab", "b"]);
}

#[test]
fn lark_has_rules_terminals_and_directives() {
    let sums = "\u{feff}?start: sum // Why not.\r\nsum: atom\r\n  | sum \"+\" atom -> add\r\natom: INT | \"(\" sum \")\" | \"pi\"i\r\n\
                %import common (INT, WS)\r\n%ignore WS\r\n";
    check(&grammar(sums), &["1", "(1 + 23)+ Pi"], &["(1", "1 2", "1+"]);
    check(
        &grammar("start: A~2..3 [\"x\"] \"y\"{2}\nA.2: \"a\"..\"c\" & ~\"b\""),
        &["acyy", "aaaxyy"],
        &["ayy", "abyy"],
    );
    check(&grammar("start: /a+/ \"ab\""), &["aab"], &["ab"]);
    check(&grammar("start: \"=\" %json {\"items\": {}, \"uniqueItems\": true}"), &["=[true]"], &["=[true,true]"]);
}

#[test]
fn gbnf_has_no_lexer_to_take_too_much() {
    let source = "# Lists.\nroot ::= item\nitem ::= [a-c\\x41]+ \"ab\" |\n  \"(\" (\n item \",\"? ){1,2} \")\"\nunused ::= [^-] .";
    check(&grammar(source), &["Aab", "(aab,(cab))"], &["ab", "()", "(aab,aab,aab)"]);
}

#[test]
fn a_grammar_cannot_reach_the_one_around_it() {
    let link = |at| format!("A{at}: {}A{}{}\n", "(".repeat(99), at + 1, ")????".repeat(99));
    let deep: String = (0..300).map(link).collect();
    let own = "start: thought call\nthought: \"t\"\ncall: SPACE\nSPACE: \"s\"";
    let constraint = of_format(&Format::Lark(own.into()), Thinking::Open(TAGS)).unwrap();
    check(&constraint, &["any</think> ts"], &["ts", "any</think>t "]);
    for (source, reason) in [
        ("start: calls", "`calls` is not defined"),
        ("start: \"a\"\n}\nstart: \"b\"", "unexpected `}` (line 2)"),
        ("start: <[257]>", "unexpected"),
        ("start: @answer", "unexpected"),
        ("start[stop=\"x\"]: \"a\"", "attributes"),
        ("%llguidance {\"allow_invalid_utf8\": true}", "options"),
        ("%import os.path", "only `common`"),
        ("start: A\nA: A \"a\"", "names itself"),
        ("start: start \"a\"", "nothing fits"),
        (&format!("start: A0\n{deep}A300: \"a\""), "too deep"),
        ("", "`start` is not defined"),
        (&format!("start: {}", "(".repeat(10_000)), "too deep"),
    ] {
        let error = of_format(&Format::Lark(source.into()), Thinking::Unexpected).unwrap_err().to_string();
        assert!(error.starts_with("the grammar") && error.contains(reason), "{error}");
    }
}

#[test]
fn a_custom_tools_input_is_held_to_its_grammar_inside_its_string() {
    let call = |input: &str| {
        format!("<tool_call>\n{{\"name\": \"f\", \"arguments\": {}}}\n</tool_call>", json!({"input": input}))
    };
    let nested = "start: \"(\" start \")\" | /[^\\n()]+/ \"\\n\"";
    for (format, good, bad, unenforced) in [
        (Format::Lark(PATCH.into()), "*** Begin\n*** File: é\n+\"\\n\"\t\n-\n*** End", "*** Begin\n*** End", None),
        (Format::Lark(nested.into()), "((\"\\\n))", "((a))", None),
        (Format::Regex("[^\"]*".into()), "a\\\n", "\"", None),
        (Format::Lark("start: absent".into()), "anything\n", "", Some("grammar")),
    ] {
        let custom = Some(CustomInput { format: Some(format) });
        let tool =
            [Tool { name: "f".into(), description: String::new(), parameters: json!({}), is_strict: false, custom }];
        for is_forced in [true, false] {
            let constraint = of_calls(&tool, Form::Hermes, is_forced, Thinking::Unexpected);
            assert_eq!(constraint.unenforced(), unenforced.as_slice());
            let bad = if unenforced.is_some() { call("").replace("input", "other") } else { call(bad) };
            check(&constraint, &[&call(good)], &[&bad]);
            assert_eq!(super::takes(&constraint, "Prose."), !is_forced);
        }
    }
}
