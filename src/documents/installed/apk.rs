//! The packages in apk's database.

use anyhow::Result;

use super::SystemPackage;
use crate::oci::layer::Tree;
use crate::platform::store::Store;

pub fn packages(store: &Store, tree: &Tree) -> Result<Vec<SystemPackage>> {
    let usual = tree.read_text(store, "lib/apk/db/installed")?;
    let database = usual.or(tree.read_text(store, "usr/lib/apk/db/installed")?).unwrap_or_default();
    let package = |paragraph: &str| {
        let field = |key| paragraph.lines().find_map(|line| line.strip_prefix(key)).map(str::to_owned);
        Some(SystemPackage {
            kind: "apk",
            name: field("P:")?,
            version: field("V:")?,
            epoch: String::new(),
            architecture: field("A:").unwrap_or_default(),
            source: field("o:").unwrap_or_default(),
            licence: field("L:"),
        })
    };
    Ok(database.split("\n\n").filter_map(package).collect())
}
