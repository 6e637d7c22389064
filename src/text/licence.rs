//! The licences that packages state of themselves, in their own words.

use std::collections::BTreeSet;

use serde::Deserialize;

use crate::text::fields;

/// How to read the file at `path` in an image, if it is one in which a package states its licences.
pub fn reader(path: &str) -> Option<fn(&str) -> Vec<String>> {
    if [".dist-info/METADATA", ".egg-info/PKG-INFO", ".egg-info", "/EGG-INFO/PKG-INFO"]
        .iter()
        .any(|it| path.ends_with(it))
    {
        Some(of_python)
    } else if path.starts_with("usr/share/doc/") && path.ends_with("/copyright") {
        Some(of_debian)
    } else if path.contains("conda-meta/") && path.ends_with(".json") {
        Some(of_conda)
    } else {
        None
    }
}

/// `License` often holds the whole text, which names nothing for certain.
fn is_name(text: &str) -> bool {
    (1..=100).contains(&text.len()) && !text.contains(char::is_control) && !text.eq_ignore_ascii_case("unknown")
}

pub fn of_python(metadata: &str) -> Vec<String> {
    let classifiers = fields(metadata, "Classifier");
    let classified =
        classifiers.iter().filter(|it| it.starts_with("License ::")).filter_map(|it| it.rsplit(" :: ").next());
    let classified = classified.filter(|name| *name != "OSI Approved").map(str::to_owned).collect();
    let named = fields(metadata, "License").into_iter().filter(|text| is_name(text)).collect();
    [fields(metadata, "License-Expression"), named, classified]
        .into_iter()
        .find(|all| !all.is_empty())
        .unwrap_or_default()
}

/// Only from the machine-readable format. Its paragraphs without `Files` give the texts of the others' licences.
fn of_debian(copyright: &str) -> Vec<String> {
    let paragraphs = copyright.split("\n\n").filter(|_| copyright.starts_with("Format:"));
    let of_files = paragraphs.filter(|paragraph| paragraph.lines().any(|line| line.starts_with("Files:")));
    let names = of_files.flat_map(str::lines).filter_map(|line| line.strip_prefix("License:")).map(str::trim);
    BTreeSet::from_iter(names.filter(|name| is_name(name))).into_iter().map(str::to_owned).collect()
}

fn of_conda(record: &str) -> Vec<String> {
    #[derive(Deserialize)]
    struct Record {
        license: String,
    }
    serde_json::from_str(record).into_iter().map(|record: Record| record.license).filter(|it| is_name(it)).collect()
}

/// `stated` as an SPDX expression, if it is one but for the case of its letters.
pub fn expression(stated: &str) -> Option<String> {
    let spelled = |word: &str| {
        let known = spdx::identifiers::LICENSES.iter().map(|licence| licence.name).chain(["AND", "OR", "WITH"]);
        let (word, end) = word.split_at(word.trim_end_matches([' ', '(', ')']).len());
        format!("{}{end}", known.into_iter().find(|name| name.eq_ignore_ascii_case(word)).unwrap_or(word))
    };
    let text: String = stated.split_inclusive([' ', '(', ')']).map(spelled).collect();
    // A document would have to define what a reference stands for.
    (spdx::Expression::parse(&text).is_ok() && !text.contains("Ref-") && !text.contains("NOASSERTION")).then_some(text)
}

#[test]
fn licences_are_read_and_never_guessed() {
    let classified = "Classifier: License :: OSI Approved :: BSD License\n";
    assert_eq!(of_python(&format!("License: MIT\nLicense-Expression: 0BSD\n{classified}")), ["0BSD"]);
    assert_eq!(of_python(&format!("License: Copyright\n {}\n{classified}", "x".repeat(99))), ["BSD License"]);
    assert!(of_python("License: UNKNOWN\n\nLicense: MIT").is_empty());
    let copyright = "Format: x\n\nFiles: *\nLicense: GPL-2+ or MIT\n text\n\nLicense: MIT\n text\n";
    assert_eq!(of_debian(copyright), ["GPL-2+ or MIT"]);
    assert!(of_debian(&copyright[10..]).is_empty());
    assert_eq!(expression("(apache-2.0 or MPL-2.0) and MIT").unwrap(), "(Apache-2.0 OR MPL-2.0) AND MIT");
    assert_eq!(["BSD", "Apache 2.0", "GPL-2+", "llama2", "MIT/X11", ""].map(expression), [const { None }; 6]);
}
