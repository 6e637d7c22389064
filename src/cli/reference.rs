//! Writes the manual's reference pages from the program and the schema, and fails where the committed ones differ.

use std::path::Path;

use clap::CommandFactory;
use serde_json::Value;

use super::Cli;
use crate::documents::manifest::SCHEMA;
use crate::text;

const UPDATE: &str = "`UPDATE_REFERENCE=1 cargo test --lib reference`";

fn compare(name: &str, page: &str) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("docs/reference").join(name);
    let page = format!("<!-- Written by {UPDATE}. -->\n{page}");
    if std::env::var_os("UPDATE_REFERENCE").is_some() {
        std::fs::write(&path, &page).unwrap();
    }
    assert!(text::read(&path).unwrap() == page, "{name} is stale; run {UPDATE}");
}

fn row(name: &str, meaning: &str) -> String {
    format!("| `{}` | {} |\n", name.replace('|', r"\|"), meaning.replace('|', r"\|").replace('\n', " "))
}

fn flags(arguments: Vec<&clap::Arg>) -> String {
    let line = |argument: &clap::Arg| {
        let mut meaning = argument.get_help().map(ToString::to_string).unwrap_or_default();
        let values = argument.get_possible_values();
        if argument.get_action().takes_values() && !values.is_empty() {
            meaning += &format!(" [one of: {}]", text::join(values.iter().map(|value| value.get_name()), ", "));
        }
        for default in argument.get_default_values().iter().filter(|_| argument.get_action().takes_values()) {
            meaning += &format!(" [default: {}]", default.display());
        }
        let short = argument.get_short().map(|letter| format!("-{letter}, ")).unwrap_or_default();
        row(&format!("{short}{argument}"), &meaning)
    };
    let shown =
        arguments.into_iter().filter(|it| !it.is_hide_set() && !["help", "version"].contains(&it.get_id().as_str()));
    let rows = String::from_iter(shown.map(line));
    if rows.is_empty() { rows } else { format!("\n| Argument | Meaning |\n| --- | --- |\n{rows}") }
}

fn commands_below(parent: &clap::Command, path: &str) -> String {
    let section = |command: &clap::Command| {
        let path = format!("{path} {}", command.get_name());
        let is_inherited =
            |own: &clap::Arg| own.is_global_set() && parent.get_arguments().any(|it| it.get_id() == own.get_id());
        let own = flags(command.get_arguments().filter(|argument| !is_inherited(argument)).collect());
        format!("\n## `{path}`\n\n{}.\n{own}{}", command.get_about().unwrap(), commands_below(command, &path))
    };
    parent
        .get_subcommands()
        .filter(|command| !command.is_hide_set() && command.get_name() != "help")
        .map(section)
        .collect()
}

#[test]
fn the_page_of_commands_is_fresh() {
    let mut program = Cli::command();
    program.build();
    let start = "# Commands\n\n[Results and names](../commands.md) has the exit codes, the JSON and what an image may be called. \
                 Every command takes these:\n";
    compare(
        "commands.md",
        &format!("{start}{}{}", flags(program.get_arguments().collect()), commands_below(&program, "mlimg")),
    );
}

/// The definition that `property` leads to, through any list, table or alternative.
fn definition_of<'s>(schema: &'s Value, property: &'s Value) -> &'s Value {
    if let Some(name) = property["$ref"].as_str().and_then(|place| place.strip_prefix("#/definitions/")) {
        return &schema["definitions"][name];
    }
    let inner = [&property["allOf"][0], &property["anyOf"][0], &property["items"], &property["additionalProperties"]];
    inner.into_iter().find(|it| it.is_object()).map_or(property, |inner| definition_of(schema, inner))
}

fn keys_of(schema: &Value, table: &Value, path: &str) -> String {
    let mut rows = String::from("\n| Key | Meaning |\n| --- | --- |\n");
    let mut below = String::new();
    for (key, property) in table["properties"].as_object().unwrap() {
        let (definition, description) = (definition_of(schema, property), property["description"].as_str().unwrap());
        let is_required = table["required"].as_array().is_some_and(|keys| keys.contains(&key.as_str().into()));
        let values = definition["enum"].as_array().map(|values| format!(" One of {}.", text::join(values, ", ")));
        rows += &row(
            key,
            &format!("{}{description}{}", if is_required { "Required. " } else { "" }, values.unwrap_or_default()),
        );
        if definition["properties"].is_object() {
            let name =
                format!("{path}{key}{}", if property["additionalProperties"].is_object() { ".NAME" } else { "" });
            let title = if property["items"].is_object() { format!("[[{name}]]") } else { format!("[{name}]") };
            below += &format!("\n## `{title}`\n{}", keys_of(schema, definition, &format!("{name}.")));
        }
    }
    rows + &below
}

#[test]
fn the_page_of_keys_is_fresh() {
    let schema: Value = serde_json::from_str(SCHEMA).unwrap();
    let start = "# Manifest keys\n\n[Manifests](../manifest.md) has the rules that these follow.\n";
    compare("manifest.md", &format!("{start}{}", keys_of(&schema, &schema, "")));
}
