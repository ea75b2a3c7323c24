//! Templates that are malformed, or would take more than their share.

use std::collections::BTreeMap;

use ternion_text::{ChatTemplate, Error, Message, Result};

const LONG_TEXT: &str = "{% set long = 'a' * 500000 %}";

fn render(source: &str, messages: &[Message]) -> Result<String> {
    ChatTemplate::new(source, &BTreeMap::new())?.render(&messages.to_vec().into(), true)
}

#[track_caller]
fn refused(source: &str, cause: &str) {
    let result = render(source, &[]).map(|text| text.len());
    assert!(matches!(&result, Err(Error::Template(it)) if it.contains(cause)), "{source:.200}: {result:?}");
}

fn endlessly(body: &str) -> String {
    format!("{{% for i in range(9999) %}}{{% for j in range(9999) %}}{body}{{% endfor %}}{{% endfor %}}")
}

#[test]
fn a_fault_is_named_with_its_line() {
    refused("a\n{% if %}", "syntax error");
    refused("a\n\n{{ 2 * absent.b }}", "`absent` is undefined (line 3)");
    refused("a\n{{ 'a' | novel }}\n{{ 1 + 1 }}", "novel is unknown (line 2)");
    refused("\u{feff}\r\n", "empty");
    for (block, end) in [("with", "with"), ("generation", "generation"), ("set a", "set"), ("filter trim", "filter")] {
        let source = format!("{{% for i in [1] %}}{{% {block} %}}{{% break %}}{{% end{end} %}}{{% endfor %}}");
        refused(&source, &format!("not supported inside `{end}`"));
    }
}

#[test]
fn no_other_file_is_read() {
    for tag in ["include 'Cargo.toml' ignore missing", "import 'a' as b", "from 'a' import b", "extends 'a'"] {
        refused(&format!("{{%- {tag} %}}"), "may not read other files");
    }
}

#[test]
fn loops_and_recursion_end() {
    refused(&endlessly(""), "steps");
    refused(&(LONG_TEXT.to_owned() + &endlessly("{{ long }}")), "steps");
    refused("{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(50) }}", "steps");
    refused("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion");
    refused("{% for i in [1] recursive %}{{ loop([1]) }}{% endfor %}", "recursion");
}

#[test]
fn slow_steps_run_out_of_time() {
    let messages = [Message::new("user", "é".repeat(4_000_000))];
    let error = render(&endlessly("{{ messages[0].content[3999999] }}"), &messages).unwrap_err();
    assert!(error.to_string().contains("more than 5 seconds"), "{error}");
}

#[test]
fn no_filter_runs_for_long_between_two_checks() {
    let setup = format!("{LONG_TEXT}{{% set many = ['b'] * 50000 %}}{{% set path = '0.' * 200000 ~ '0' %}}");
    for expression in [
        "([long] + many) | min",
        "(many + [long] + many[:9]) | sort",
        "many | sort(attribute='0,' * 200000)",
        "many | groupby('absent', default=long)",
        "many | unique(attribute=path)",
        "many | join(attribute=path)",
        "([[1]] * 30000) | sum(start=[])",
    ] {
        refused(&format!("{setup}{{{{ {expression} }}}}"), "steps");
    }
    // The rendering's thread has ended when the error comes.
    refused(&format!("{setup}{{{{ many | selectattr(path) }}}}"), "more than 5 seconds");
}

#[test]
fn one_expression_cannot_fill_the_memory() {
    for (expression, cause) in [
        ("'a' * 10**10", "steps"),
        ("'a' * 10**7", "a text or a list"),
        ("range(10**10)", "too many"),
        ("['constant'] * 10**8 ~ ''", "a text or a list"),
        ("[long] * 10**5", "a text or a list"),
        ("dict(a=long, b=long, c=long)", "a text or a list"),
        ("'%9999999999d' % 1", "steps"),
        ("'{:9999999999}'.format(1)", "steps"),
        ("('%(a)s' * 10**5) | format(a=long)", "steps"),
        ("long.replace('a', long)", "steps"),
        ("long.join(long)", "steps"),
        ("'a\\nb' | indent(10**10)", "steps"),
        ("range(9999) | tojson(indent=long)", "steps"),
        ("long }}{{ long }}{{ long", "a text or a list"),
    ] {
        refused(&format!("{LONG_TEXT}{{{{ {expression} }}}}"), cause);
    }
    refused("{% block a %}{{ [1] * 10**8 }}{% endblock %}", "a text or a list");
}

#[test]
fn a_value_cannot_grow_without_end_or_hold_itself() {
    for (start, next, cause) in [
        ("'a'", "n.x + n.x", "a text or a list"),
        ("'a'", "n.x ~ n.x", "a text or a list"),
        ("[1]", "n.x + n.x", "a text or a list"),
        ("[1]", "[n.x, n.x]", "a text or a list"),
        ("[1]", "n.x[0:]", "steps"),
        ("1", "[n.x]", "deep"),
        ("1", "{'a': n.x}", "deep"),
        ("1", "n", "inside another"),
        ("1", "[n]", "inside another"),
        ("1", "namespace(a=n.x)", "inside another"),
        ("1", "loop", "inside another"),
        ("1", "loop.changed(loop)", "inside another"),
    ] {
        let growth = endlessly(&format!("{{% set n.x = {next} %}}"));
        refused(&format!("{{% set n = namespace(x={start}) %}}{growth}{{{{ n }}}}"), cause);
    }
}

#[test]
fn a_deep_source_is_refused_or_runs_whatever_the_caller_s_stack() {
    let chain = |link: &str, count| format!("{{{{ {}1 }}}}", link.repeat(count));
    let elifs = |count| format!("{{% if a %}}{}{{% else %}}1{{% endif %}}", "{% elif a %}".repeat(count));
    refused(&chain("a + ", 100_000), "a tag has more than");
    refused(&chain("(", 900), "recursion");
    refused(&elifs(50_000), "`elif`");
    refused(&"a".repeat(2 << 20), "larger than 1 MiB");
    for source in [chain("-", 990), chain("1 * ", 490), elifs(1000)] {
        let caller = std::thread::Builder::new().stack_size(64 << 10).spawn(move || render(&source, &[]));
        assert_eq!(caller.unwrap().join().unwrap().unwrap(), "1");
    }
}

#[test]
fn the_limits_grow_with_the_conversation() {
    let messages = vec![Message::new("user", "a".repeat(1000)); 4000];
    let source = "{% for m in messages %}{{ (m.content + '.') | trim }}{% endfor %}{{ messages[1:] | length }}";
    assert_eq!(render(source, &messages).unwrap().len(), 4000 * 1001 + 4);
}
