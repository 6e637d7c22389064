//! The imports of `src` against the order in `docs/architecture.md`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

fn is_product_code(path: &Path) -> bool {
    let is_for_tests = path.iter().any(|part| part.to_str().unwrap().trim_end_matches(".rs").ends_with("tests"));
    let others = ["documents.rs", "dice.rs", "fuzz.rs", "lib.rs", "main.rs"];
    path.extension().is_some_and(|end| end == "rs") && !is_for_tests && !others.iter().any(|name| path.ends_with(name))
}

/// Each file's code, without its tests and comments.
fn sources() -> BTreeMap<PathBuf, String> {
    let top = root().join("src");
    let paths = walkdir::WalkDir::new(&top)
        .into_iter()
        .map(|entry| entry.unwrap().path().strip_prefix(&top).unwrap().to_owned());
    let code = |path: &Path| {
        let text = std::fs::read_to_string(top.join(path)).unwrap();
        let code = text.split("\n#[test]").next().unwrap().split("\n#[cfg(test)]\nmod tests {").next().unwrap();
        code.lines().filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>().join("\n")
    };
    paths.filter(|path| is_product_code(path)).map(|path| (path.clone(), code(&path))).collect()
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

/// Each folder of the table, with the modules that its row lists.
fn folders_in_order() -> Vec<(String, Vec<String>)> {
    let page = std::fs::read_to_string(root().join("docs/architecture.md")).unwrap();
    let table = page.split("## Folders").nth(1).unwrap().split("\n## ").next().unwrap();
    let quoted = |cell: &str| Vec::from_iter(cell.split('`').skip(1).step_by(2).map(str::to_owned));
    let rows = table.lines().filter(|line| line.starts_with("| `")).map(|line| Vec::from_iter(line.split('|')));
    rows.map(|cells| (quoted(cells[1]).remove(0), quoted(cells[2]))).collect()
}

#[test]
fn folders_and_their_modules_import_only_those_after_them() {
    let folders = folders_in_order();
    let rank = |name: &str| {
        folders.iter().position(|(known, _)| known == name).unwrap_or_else(|| panic!("{name} is not in the table"))
    };
    for (path, code) in sources() {
        let parts: Vec<_> = path.iter().map(|part| part.to_str().unwrap().trim_end_matches(".rs")).collect();
        for used in named_after(&code, "crate::") {
            assert!(rank(used) >= rank(parts[0]), "{} imports {used}", path.display());
        }
        let modules = &folders[rank(parts[0])].1;
        let inner_rank = |name: &str| modules.iter().position(|known| known == name);
        let Some(own_rank) = parts.get(1).and_then(|name| inner_rank(name)) else { continue };
        for used in named_after(&code, &format!("crate::{}::", parts[0])) {
            assert!(inner_rank(used).is_none_or(|rank| rank >= own_rank), "{} imports {used}", path.display());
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
