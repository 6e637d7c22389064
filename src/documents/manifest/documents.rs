//! Tests that what the repository shows of manifests is what mlimg reads.

use std::path::Path;

use schemars::Schema;
use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use serde_json::Value;

use super::{SCHEMA, Sections};
use crate::platform::files;
use crate::text;

fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

#[test]
fn the_manifests_in_the_docs_are_valid() {
    let pages = ["docs", "docs/guides"]
        .into_iter()
        .flat_map(|folder| files::list(&repository().join(folder)))
        .filter(|page| page.extension().is_some_and(|end| end == "md"));
    let mut count = 0;
    // That page's TOML is the machine's settings.
    for page in pages.chain([repository().join("README.md")]).filter(|page| !page.ends_with("machines.md")) {
        for block in text::read(&page).unwrap().split("```toml\n").skip(1) {
            let block = block.split("```").next().unwrap();
            let base =
                if block.contains("[base]") || block.contains("[model.") { "" } else { "\n[base]\nbootstrap = true" };
            text::parse_toml::<Sections>(&page.to_string_lossy(), &format!("{block}{base}")).unwrap();
            count += 1;
        }
    }
    assert!(count >= 5, "{count}");
}

/// Gives each key of `schema` its description in `committed`, and lists those that have none.
fn describe(schema: &mut Value, committed: &Value, path: &str, missing: &mut Vec<String>) {
    for (name, part) in schema.as_object_mut().into_iter().flatten() {
        describe(part, &committed[name], &format!("{path}/{name}"), missing);
        if path.ends_with("/properties") {
            part["description"] = committed[name]["description"].as_str().unwrap_or_default().into();
            missing.extend((part["description"] == "").then(|| format!("{path}/{name}")));
        }
    }
}

#[test]
fn the_schema_follows_the_types_and_describes_every_key() {
    // The types' comments are for maintainers, and their defaults often stand for "unset".
    let plain = RecursiveTransform(|schema: &mut Schema| {
        for key in ["title", "description", "default", "writeOnly", "uniqueItems", "format"] {
            schema.remove(key);
        }
    });
    let generator = SchemaSettings::draft07().with_transform(plain).into_generator();
    let (mut schema, mut missing) = (generator.into_root_schema_for::<Sections>().to_value(), Vec::new());
    let committed: Value = serde_json::from_str(SCHEMA).unwrap();
    schema["title"] = "mlimg manifest".into();
    describe(&mut schema, &committed, "", &mut missing);
    if std::env::var_os("UPDATE_SCHEMA").is_some() {
        std::fs::write(repository().join("docs/manifest.schema.json"), format!("{schema:#}\n")).unwrap();
    }
    assert!(schema == committed, "run `UPDATE_SCHEMA=1 cargo test --lib schema`");
    assert!(missing.is_empty(), "write a description in docs/manifest.schema.json for {missing:?}");
}
