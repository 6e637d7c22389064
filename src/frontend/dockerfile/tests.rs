//! The evaluator and its graph, on a base that is only a config.

use std::path::Path;

use anyhow::Result;

use super::stage::Step;
use super::{BaseImage, Dockerfile, Evaluated, Flags, Lowered, Request, evaluate, lower};
use crate::frontend::lower::Action;
use crate::graph::Run;
use crate::oci::image::{Image, Location, Platform};
use crate::platform::store::Digest;

fn base(location: &Location, platform: Platform) -> Result<BaseImage> {
    let mut image = Image::empty(platform);
    image.set_variables([("HOME".to_owned(), "/home/base".to_owned())]);
    image.set("WorkingDir", "/srv");
    Ok(BaseImage { pinned: Some((location.clone(), Digest::of(location.to_string()))), built: false, platform, image })
}

fn dockerfile(text: &str) -> Dockerfile {
    Dockerfile { path: "Dockerfile".into(), text: text.into(), ignore: None }
}

fn with_arguments(arguments: &[(&str, &str)]) -> Flags {
    let arguments = arguments.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
    Flags { arguments, ..Flags::default() }
}

fn evaluated(text: &str, flags: &Flags) -> Evaluated {
    evaluate(&dockerfile(text), flags, Path::new("."), &mut base).unwrap()
}

fn lowered(text: &str, flags: &Flags) -> Lowered {
    let dockerfile = &dockerfile(text);
    let evaluated = &evaluated(text, flags);
    let folder = Path::new(".");
    lower(&Request { dockerfile, evaluated, flags, folder, pins: &|_, _| Default::default(), user: None }).unwrap()
}

fn run_of(step: &Step) -> &Run {
    let Action::Run(run) = &step.action else { panic!("{} is no RUN", step.name) };
    run
}

#[test]
fn the_bases_variables_and_folder_count_in_any_word() {
    let file = evaluated("FROM a\nCOPY ${HOME##*/}/file ${HOME%/*}/\nCOPY file inner/", &Flags::default());
    let transfers = file.target().steps.iter().flat_map(|step| step.action.transfers());
    let paths: Vec<_> = transfers.map(|transfer| (transfer.from[0].as_str(), transfer.to.as_str())).collect();
    assert_eq!(paths, [("base/file", "/home/"), ("file", "/srv/inner/")]);
}

#[test]
fn an_argument_reaches_only_the_steps_after_it() {
    let text = "ARG A=global\nFROM a\nRUN one\nARG A\nARG B=default\nRUN two\nENV B=set\nRUN three";
    let file = evaluated(text, &with_arguments(&[("B", "given"), ("C", "1")]));
    let seen = |step| Vec::from_iter(run_of(step).variables.iter().map(|(name, value)| format!("{name}={value}")));
    let seen: Vec<_> = file.target().steps.iter().map(|step| seen(step).join(" ")).collect();
    assert_eq!(seen, ["", "A=global B=given", "A=global B=set"]);
    assert_eq!(Vec::from_iter(file.unused_arguments), ["C"]);
}

#[test]
fn only_what_the_target_needs_is_read_and_each_image_once() {
    let text = "FROM a AS one\nFROM unused\nRUN false\nFROM a AS two\nCOPY --from=one /a /\nCOPY --from=b /b /\nFROM c";
    let flags = Flags { target: Some("TWO".into()), ..Flags::default() };
    let mut asked = Vec::new();
    let file = evaluate(&dockerfile(text), &flags, Path::new("."), &mut |location, platform| {
        asked.push(location.to_string());
        base(location, platform)
    });
    assert_eq!(Vec::from_iter(file.unwrap().stages.into_iter().map(|stage| stage.name)), ["one", "image", "two"]);
    assert_eq!(asked, ["a", "b"]);
}

#[test]
fn comments_and_line_ends_change_no_node() {
    let top = |text: &str| {
        let Lowered { graph, top, .. } = lowered(text, &Flags::default());
        graph[top].identity
    };
    assert_eq!(top("FROM a\nRUN one"), top("# A comment.\r\n\r\nfrom a\r\n\r\nrun one\r\n"));
    assert_ne!(top("FROM a\nRUN one"), top("FROM a\nRUN two"));
}

#[test]
fn stages_that_start_alike_share_those_nodes() {
    let text = "FROM a AS one\nRUN same\nRUN left\nFROM a\nRUN same\nRUN right\nCOPY --from=one /a /";
    let runs = lowered(text, &Flags::default()).runs;
    assert_eq!(runs[0].node, runs[2].node);
    assert_ne!(runs[1].node, runs[3].node);
}

#[test]
fn a_graph_has_a_node_for_each_line_however_stages_share() {
    let stage = |number: usize| {
        let copies: String = (0..number).map(|other| format!("COPY --from=s{other} /{other} /\n")).collect();
        format!("FROM a AS s{number}\nRUN touch /{number}\n{copies}")
    };
    let text: String = (0..30).map(stage).collect();
    let steps = text.lines().filter(|line| !line.starts_with("FROM")).count();
    // The base, the shipping, the last layer and the settings are the others.
    assert_eq!(lowered(&text, &Flags::default()).graph.nodes().len(), steps + 4);
}

#[test]
fn a_commit_or_a_time_in_an_argument_is_no_new_build() {
    let id = |value| with_arguments(&[("A", value)]).id("ARG A", "salt").unwrap();
    assert_eq!([id("0123abc"), id("2026-01-01T00:00:00Z")], [id("fedcba9876543210"), id("fedcba9876543210")]);
    assert_ne!(id("cpu"), id("gpu"));
}
