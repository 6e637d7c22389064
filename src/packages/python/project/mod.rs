//! A Python project's own files: what it requires, where that comes from, and what its lock chose.

mod followed;
mod locked;
mod locks;
mod poetry;
mod pyproject;
mod scoped;

pub use followed::Followed;
pub use locked::Locked;
pub use pyproject::{Pyproject, meaning_of_folder};

#[cfg(test)]
pub fn parse_any(folder: &std::path::Path, text: &str) {
    let (file, groups) = (folder.join("pyproject.toml"), ["dev".parse().unwrap()]);
    std::fs::write(&file, text).unwrap();
    drop(locks::of_uv(&file, "a==1\nb @ git+https://h.test/b@00"));
    drop(locks::of_poetry(&file, &[], &groups));
    drop((locks::of_pylock("a", text, folder, &groups), locks::limits_of_pylock("a", text)));
    drop(Followed::read(folder, &[], &groups, |_| false));
}
