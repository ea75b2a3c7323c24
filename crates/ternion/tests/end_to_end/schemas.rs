//! `ternion generate --json-schema`

use std::fs;

use serde_json::Value;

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
        ("{\"if\": {}}", "\"if\""),
        (r#"{"name": "a", "schema": {"type": "integer"}}"#, "wrapper"),
    ] {
        let ran = generate(schema.as_bytes(), &["-v"]);
        assert!(ran.status == 1 && ran.stdout.is_empty() && ran.stderr.contains(fault), "{}", ran.stderr);
        // Loading would have named the back end first.
        assert!(ran.stderr.starts_with("error: ") && ran.stderr.contains("schéma.json"), "{}", ran.stderr);
    }
}
