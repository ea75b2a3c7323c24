//! `ternion generate --json-schema`

use std::fs;

use serde_json::{Value, json};

use crate::commands::{Ran, ternion};
use crate::support::{FOX, STORY};

fn generate(schema: &[u8], more: &[&str]) -> Ran {
    let file = tempfile::Builder::new().suffix("schéma.json").tempfile().unwrap();
    fs::write(&file, schema).unwrap();
    ternion(
        &[&["generate", "-m", STORY, "-p", FOX, "--json-schema", file.path().to_str().unwrap()], more].concat(),
        b"",
    )
}

#[test]
fn the_output_fits_the_schema_however_that_was_saved() {
    let schema = "{\n\"properties\": {\"héros\": {\"type\": \"string\", \"maxLength\": 9}},\n\
                  \"required\": [\"héros\"], \"type\": \"object\"}\n";
    let ran = generate(schema.as_bytes(), &[]);
    let hero = ran.stdout.parse::<Value>().expect(&ran.stdout)["héros"].take();
    assert!(ran.status == 0 && hero.as_str().unwrap().chars().count() <= 9);
    assert_eq!(generate(format!("\u{feff}{}", schema.replace('\n', "\r\n")).as_bytes(), &[]).stdout, ran.stdout);
    assert!(generate(schema.as_bytes(), &["-n", "2"]).stderr.contains("the JSON is unfinished"));
}

#[test]
fn a_bad_schema_is_refused_with_its_fault() {
    for (schema, fault) in [
        ("{\"type\": ", "schéma.json: the schema is not valid JSON"),
        (r#"{"pattern": "(a)\\1"}"#, "`pattern`"),
        (r#"{"name": "string"}"#, "`name` is no keyword"),
        (r#"{"name": "a", "schema": {"type": "integer"}}"#, "wrapper"),
    ] {
        let ran = generate(schema.as_bytes(), &["-v"]);
        assert!(ran.status == 1 && ran.stdout.is_empty() && ran.stderr.contains(fault), "{}", ran.stderr);
        // Loading would have named the back end first.
        assert!(ran.stderr.starts_with("error: ") && ran.stderr.contains("schéma.json"), "{}", ran.stderr);
    }
}

#[test]
fn an_answer_to_a_schema_with_many_optional_properties_finishes() {
    let properties: serde_json::Map<_, _> = (0..501).map(|at| (format!("p{at}"), json!({"type": "null"}))).collect();
    let schema = json!({"type": "object", "properties": properties, "minProperties": 2, "maxProperties": 3});
    let ran = generate(schema.to_string().as_bytes(), &["-n", "200"]);
    let answer: Value = ran.stdout.parse().expect(&ran.stderr);
    assert!((2..=3).contains(&answer.as_object().unwrap().len()), "{answer}");
}
