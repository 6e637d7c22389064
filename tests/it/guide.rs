//! The manual: its guides' commands as they are written, the examples that they quote, and its links.

use std::path::{Path, PathBuf};

use crate::need;
use crate::support::images::Layout;
use crate::support::servers::Registry;
use crate::support::{MLIMG, Outcome, Project};

const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");

fn files_below(folder: &str) -> Vec<PathBuf> {
    let entries = walkdir::WalkDir::new(Path::new(REPOSITORY).join(folder)).into_iter().map(Result::unwrap);
    entries.filter(|entry| entry.file_type().is_file()).map(walkdir::DirEntry::into_path).collect()
}

fn blocks(page: &Path, language: &str) -> Vec<String> {
    let text = std::fs::read_to_string(page).unwrap();
    let all = text.split("```").skip(1).step_by(2);
    all.filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n')).map(str::to_owned).collect()
}

fn follow(project: &mut Project, guide: &str) -> Outcome {
    follow_after(project, "", guide)
}

/// In a copy of the repository's examples and images.
fn follow_after(project: &mut Project, preparation: &str, guide: &str) -> Outcome {
    let folder = Path::new(MLIMG).parent().unwrap().display();
    project.variables.push(("PATH", format!("{folder}:{}", std::env::var("PATH").unwrap())));
    let commands = blocks(&Path::new(REPOSITORY).join(format!("docs/guides/{guide}.md")), "sh").concat();
    let copy = format!("cp -r '{REPOSITORY}/examples' '{REPOSITORY}/images' .");
    let outcome = project.shell(&format!("{copy}\n{preparation}\n{commands}"));
    // With --nocapture, this is the output for the guide to quote.
    println!("{}\n{}", outcome.stderr, outcome.stdout);
    outcome.exits(0)
}

#[test]
fn serve_a_model() {
    need!("curl");
    let mut project = Project::new();
    follow(&mut project, "serve-a-model").says(&[
        "embed-server sha256:",
        "0 failed",
        r#"{"size": 384"#,
        "Since the image before",
    ]);
    // The server has gone with `mlimg run`.
    project.shell("curl -s localhost:8765").exits(7);
}

#[test]
fn make_a_dockerfile_reproducible() {
    need!("docker-registry", "skopeo");
    let mut project = Project::new();
    // Docker Hub cannot be reached, so Debian's Python stands in for its image.
    let mut base = Layout::debian(&project);
    base.config["config"]["Env"].as_array_mut().unwrap().push("PIP_BREAK_SYSTEM_PACKAGES=1".into());
    base.save();
    let registry = Registry::start(&project, None);
    registry.push(&project, "library/python:3.11-slim", "");
    project.write("settings.toml", format!("registries.'docker.io' = '{}'", registry.host));
    follow(&mut project, "reproducible-dockerfile").says(&["+ pip numpy", "The sum is 45", "+ pip six", "By package"]);
}

#[test]
#[ignore = "scripts/long-tests runs it"]
fn publish_from_ci() {
    need!("docker-registry");
    let mut project = Project::new();
    let registry = Registry::start(&project, None);
    project.variables.push(("REPOSITORY", format!("{}/hello", registry.host)));
    follow(&mut project, "publish-from-ci").says(&["0 failed", "Pushed", "up to date"]);
}

#[test]
#[ignore = "scripts/long-tests runs it"]
fn run_on_slurm_as_far_as_no_cluster_is_needed() {
    need!("apptainer", "mksquashfs");
    let mut project = Project::new();
    // As root it asks for every capability, and it mounts with FUSE. The machine may be a container with neither.
    let wrapper = r#"apptainer() { APPTAINER_UNSQUASH=1 APPTAINER_TMPDIR=$PWD unshare -r apptainer "$@"; }"#;
    assert!(follow_after(&mut project, wrapper, "slurm").stdout.ends_with("\n45"));
}

#[test]
#[ignore = "scripts/long-tests runs it"]
fn compile_cuda_code_with_a_cache() {
    follow(&mut Project::with_empty_store(), "cuda-with-a-cache").says(&["1 /", "(50.00%)", "gave the same digest"]);
}

#[test]
#[ignore = "it downloads torch with CUDA, and compiles for minutes"]
fn the_example_of_an_extension() {
    let project = Project::new();
    project.shell(&format!("cp -r '{REPOSITORY}/examples/cuda-extension/.' .")).ok();
    project.mlimg("build cuda-extension.toml --verify").exits(0).says(&["import scale", "0 failed"]);
}

#[test]
fn the_guides_quote_their_examples() {
    let examples = Vec::from_iter(files_below("examples").iter().filter_map(|path| std::fs::read_to_string(path).ok()));
    let guides = files_below("docs/guides");
    let quoted =
        Vec::from_iter(guides.iter().flat_map(|page| [blocks(page, "toml"), blocks(page, "dockerfile")].concat()));
    assert!(!quoted.is_empty());
    for block in quoted {
        assert!(examples.iter().any(|example| example.contains(&block)), "no example has:\n{block}");
    }
}

/// As GitHub makes them of headings.
fn anchors(page: &Path) -> Vec<String> {
    let text = std::fs::read_to_string(page).unwrap().to_lowercase();
    let headings = text.lines().filter(|line| line.starts_with('#')).map(|line| line.trim_start_matches('#').trim());
    let is_dropped = |letter: char| !letter.is_alphanumeric() && !" -_".contains(letter);
    headings.map(|heading| heading.replace(is_dropped, "").replace(' ', "-")).collect()
}

#[test]
fn each_link_resolves_and_the_readme_lists_each_page() {
    let pages =
        Vec::from_iter(files_below("docs").into_iter().filter(|path| path.extension().is_some_and(|it| it == "md")));
    let [readme, changelog] = ["README.md", "CHANGELOG.md"].map(|name| Path::new(REPOSITORY).join(name));
    let mut broken = Vec::new();
    for page in pages.iter().chain([&readme, &changelog]) {
        let text = std::fs::read_to_string(page).unwrap();
        let targets = text.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0));
        for target in targets.filter(|target| !target.contains("://")) {
            let (file, anchor) = target.split_once('#').unwrap_or((target, ""));
            let path = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            if !path.exists() || (!anchor.is_empty() && !anchors(&path).iter().any(|it| it == anchor)) {
                broken.push(format!("{}: {target}", page.display()));
            }
        }
    }
    let listed = std::fs::read_to_string(readme).unwrap();
    let names = pages.iter().map(|page| page.strip_prefix(REPOSITORY).unwrap().display().to_string());
    broken.extend(names.filter(|name| !listed.contains(&format!("({name})"))));
    assert_eq!(broken, [""; 0]);
}
