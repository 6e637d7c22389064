//! The imports of `src` against the order in `docs/architecture.md`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

/// Each file's code, without its tests and comments.
fn sources() -> BTreeMap<PathBuf, String> {
    let paths = walkdir::WalkDir::new(root().join("src")).into_iter().map(|entry| entry.unwrap().into_path());
    let is_code = |path: &PathBuf| {
        path.extension().is_some_and(|end| end == "rs")
            && !["tests.rs", "freshness_tests.rs", "documents.rs", "fuzz.rs", "fuzz", "lib.rs", "main.rs"]
                .iter()
                .any(|name| path.iter().any(|part| part == *name))
    };
    let code = |path: &Path| {
        let text = std::fs::read_to_string(path).unwrap();
        let code = text.split("\n#[test]").next().unwrap().split("\n#[cfg(test)]\nmod tests {").next().unwrap();
        code.lines().filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>().join("\n")
    };
    paths.filter(is_code).map(|path| (path.strip_prefix(root().join("src")).unwrap().to_owned(), code(&path))).collect()
}

/// The names that directly follow `prefix`, alone or in braces.
fn named_after<'a>(code: &'a str, prefix: &str) -> BTreeSet<&'a str> {
    let word = |text: &'a str| text.trim_start().split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap();
    let names = code.split(prefix).skip(1).flat_map(|rest| match rest.strip_prefix('{') {
        Some(list) => list.split('}').next().unwrap().split(',').map(word).collect(),
        None => vec![word(rest)],
    });
    names.filter(|name| !name.is_empty()).collect()
}

#[test]
fn modules_import_only_those_below_them() {
    let page = std::fs::read_to_string(root().join("docs/architecture.md")).unwrap();
    let table = page.split("## Modules").nth(1).unwrap().split("\n## ").next().unwrap();
    let cells: Vec<_> = table.lines().filter_map(|line| line.strip_prefix("| `")?.split(" |").next()).collect();
    let order: Vec<_> =
        cells.iter().flat_map(|cell| cell.split('`').step_by(2)).filter(|name| !name.is_empty()).collect();
    let rank = |name: &str| {
        order.iter().position(|known| *known == name).unwrap_or_else(|| panic!("{name} is not in the table"))
    };
    let is_job =
        |name: &str| cells.iter().any(|cell| cell.starts_with("resolve") && cell.split('`').any(|job| job == name));
    for (path, code) in sources() {
        let own = path.iter().next().unwrap().to_str().unwrap().trim_end_matches(".rs");
        for used in named_after(&code, "crate::").into_iter().filter(|used| *used != own) {
            assert!(rank(used) > rank(own) && !(is_job(own) && is_job(used)), "{} imports {used}", path.display());
        }
    }
}

#[test]
fn the_files_of_a_module_import_each_other_in_no_circle() {
    let (all, mut edges) = (sources(), BTreeSet::new());
    for (path, code) in all.iter().filter(|(path, _)| !path.ends_with("mod.rs")) {
        let Some(parent) = all.get(&path.with_file_name("mod.rs")) else { continue };
        for name in named_after(code, "super::") {
            let provides = |sibling: &&PathBuf| {
                let stem = sibling.file_stem().unwrap().to_str().unwrap();
                sibling.parent() == path.parent()
                    && (stem == name || named_after(parent, &format!("use {stem}::")).contains(name))
            };
            edges.extend(all.keys().filter(provides).filter(|sibling| *sibling != path).map(|sibling| (path, sibling)));
        }
    }
    // What is left when all files that import nothing, or that nothing imports, are taken away is a circle.
    let is_inner = |edges: &BTreeSet<(&PathBuf, &PathBuf)>, (from, to): &(&PathBuf, &PathBuf)| {
        edges.iter().any(|edge| edge.0 == *to) && edges.iter().any(|edge| edge.1 == *from)
    };
    while let Some(end) = edges.iter().find(|edge| !is_inner(&edges, edge)).copied() {
        edges.remove(&end);
    }
    assert!(edges.is_empty(), "{edges:#?}");
}
