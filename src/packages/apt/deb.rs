//! Reading a .deb file and its control fields.

use std::io::Read;

use anyhow::{Context, Result, bail};
use deb822_fast::Paragraph;

use crate::oci::layer::{self, TarEntry};
use crate::platform::store::key;
use crate::platform::store::{Digest, Store};

/// Visits the entries of the package's `control` or `data` tar.
pub fn each_entry(
    store: &Store,
    deb: &Digest,
    part: &str,
    visit: impl FnMut(&mut TarEntry) -> Result<()>,
) -> Result<()> {
    let mut archive = ar::Archive::new(store.open_blob(deb)?);
    while let Some(member) = archive.next_entry() {
        let member = member?;
        if member.header().identifier().starts_with(format!("{part}.tar").as_bytes()) {
            return layer::each_entry(member, visit);
        }
    }
    bail!("it has no {part} archive")
}

/// dpkg itself would unpack until the disk is full. Any other fault is for it to judge, as it knows more formats.
pub fn check_expansion(store: &Store, deb: &Digest) -> Result<()> {
    store.checked_path(deb)?;
    let check = |part| match each_entry(store, deb, part, |_| Ok(())) {
        Err(error) if layer::is_over_a_limit(&error) => Err(error),
        _ => Ok(()),
    };
    store.memoize(&WithinLimits { deb: *deb }, |()| true, || ["control", "data"].into_iter().try_for_each(check))
}

pub fn control(store: &Store, deb: &Digest) -> Result<Paragraph> {
    let mut text = None;
    each_entry(store, deb, "control", |entry| {
        if entry.path()?.ends_with("control") {
            entry.take(1 << 20).read_to_end(text.insert(Vec::new()))?;
        }
        Ok(())
    })?;
    Ok(String::from_utf8_lossy(&text.context("it has no control file")?).parse()?)
}

/// The package names in these relation fields: for each relation, its alternatives.
pub fn relations<'a>(paragraph: &'a Paragraph, fields: &[&str]) -> Vec<Vec<&'a str>> {
    let name = |text: &'a str| text.trim().split([' ', '(', ':', '\n']).next().unwrap_or_default();
    let relations = fields.iter().filter_map(|field| paragraph.get(field)).flat_map(|value| value.split(','));
    relations.map(|relation| relation.split('|').map(name).collect()).collect()
}

pub const NEEDS: &[&str] = &["Pre-Depends", "Depends"];

key! {
    struct WithinLimits: "expansion" => () { deb: Digest }
}
