//! What an image is called whose file has a name that every project's has.

use std::path::Path;

use crate::documents::manifest::ImageName;
use crate::text;

/// A project keeps its files for images in such a folder.
const INNER_FOLDERS: [&str; 5] = [".devcontainer", "docker", "dockerfiles", "images", "lockfiles"];

/// The name in the pyproject.toml of the project that has `folder`, or else that of the project's own folder.
///
/// It is in no image, as a clone may have any name.
pub fn of(folder: &Path) -> Option<String> {
    let folder = Path::new(".").join(folder).canonicalize().ok()?;
    let is_inner =
        |folder: &Path| folder.file_name().is_some_and(|name| INNER_FOLDERS.iter().any(|inner| name == *inner));
    let top = folder.ancestors().find(|folder| !is_inner(folder))?;
    let stated = || {
        let project: toml::Table = text::read(&top.join("pyproject.toml")).ok()?.parse().ok()?;
        Some(project.get("project")?.get("name")?.as_str()?.to_owned())
    };
    let name = stated().or_else(|| Some(top.file_name()?.to_string_lossy().into_owned()))?;
    Some(ImageName::nearest(&name).to_string())
}

/// For `Dockerfile` and `Dockerfile.gpu`, and not for `serve.Dockerfile`.
pub fn of_dockerfile(path: &Path, text: &str) -> Option<String> {
    let stem = path.file_stem()?.to_ascii_lowercase();
    let project = of(path.parent()?).filter(|_| stem == "dockerfile" || stem == "containerfile")?;
    // In Docker it would otherwise take the tag of the image that it starts from.
    let is_base = |line: &str| {
        let mut words = line.split_whitespace();
        words.next().is_some_and(|first| first.eq_ignore_ascii_case("from"))
            && words.any(|word| word.trim_end_matches(":latest") == project)
    };
    let variant =
        path.extension().map(|ending| ending.to_string_lossy()).or(text.lines().any(is_base).then_some("app".into()));
    Some(variant.map_or(project.clone(), |variant| ImageName::nearest(&format!("{project}-{variant}")).to_string()))
}
