//! A conda channel's list for one platform. Its records are kept as they were patched on that day.

use std::collections::BTreeSet;

use anyhow::Result;
use serde_json::{Value, json};
use url::Url;

use super::downloads::{Cutting, Download};
use super::page::{absent, page};
use super::recorded::{Index, Kind, Package, file_name, folder_of, unescaped};
use crate::inputs::record::{Asked, Response, ZSTD};
use crate::packages::conda::each_record;

const LIST: &str = "repodata.json";
/// Some clients take for granted that conda-forge has this one.
const IN_ZSTD: &str = "repodata.json.zst";
const OTHER_FORMS: [&str; 6] = [
    "repodata.json.bz2",
    "current_repodata.json",
    "current_repodata.json.zst",
    "current_repodata.json.bz2",
    "repodata.jlap",
    "repodata_shards.msgpack.zst",
];

fn is_form(name: &str) -> bool {
    [LIST, IN_ZSTD].contains(&name) || OTHER_FORMS.contains(&name)
}

pub fn cut(cutting: &mut Cutting) -> Result<()> {
    let own = cutting.own;
    for list in own.values().filter(|it| is_form(&file_name(it.url())) && it.url().contains(".json")) {
        cut_list(cutting, list)?;
    }
    Ok(())
}

fn cut_list(cutting: &mut Cutting, list: &Download) -> Result<()> {
    let own = cutting.own;
    let folder = folder_of(list.url());
    let url = format!("{folder}{LIST}");
    let fetched: BTreeSet<_> = own.values().map(|download| file_name(download.url())).collect();
    // A package that an earlier step has left in conda's cache is installed without a download.
    let stem_of = |path: &'_ String| Some(path.split_once("conda-meta/")?.1.strip_suffix(".json")?.to_owned());
    let installed: BTreeSet<_> = cutting.paths.iter().filter_map(stem_of).collect();
    let stem = |file: &str| file.trim_end_matches(".conda").trim_end_matches(".tar.bz2").to_owned();
    let fetched_stems: BTreeSet<_> = fetched.iter().map(|file| stem(file)).collect();
    let from_cache: BTreeSet<_> = installed.difference(&fetched_stems).collect();

    let mut records = Vec::new();
    let read = each_record(list.open(cutting.store)?, &mut |file, record| {
        if fetched.contains(file) || (!from_cache.is_empty() && from_cache.contains(&stem(file))) {
            let mut record: serde_json::Map<_, _> = serde_json::from_str(record.get())?;
            // A private server may repeat its address there, with the token. Clients work both out themselves.
            record.retain(|key, _| !["url", "channel"].contains(&key.as_str()));
            records.push((file.to_owned(), Value::Object(record)));
        }
        Ok(())
    });
    let Ok(base_url) = read else { return Ok(()) };
    let base = base_url.as_ref().and_then(|base| Url::parse(&url).ok()?.join(base).ok());
    let base = base.map_or(folder.to_owned(), |base| format!("{}/", base.as_str().trim_end_matches('/')));
    for (file, record) in records {
        let address = format!("{base}{file}");
        let download = own.get(&unescaped(&address));
        if let Some(package) = Package::at(&address).filter(|_| download.is_some() || !fetched.contains(&file)) {
            cutting.add(Package { index: Some(url.clone()), entry: record.to_string(), ..package }, download);
        }
    }
    cutting.found.indexes.push(Index { kind: Kind::Conda, url, frame: base_url.unwrap_or_default() });
    cutting.replace(list);
    cutting.replace_all(|other| other.strip_prefix(folder).is_some_and(is_form));
    Ok(())
}

pub fn pages(index: &Index, packages: &[&Package]) -> Vec<Response> {
    let folder = folder_of(&index.url);
    let subdir = folder.trim_end_matches('/').rsplit('/').next();
    let mut list = json!({"info": {"subdir": subdir}, "packages": {}, "packages.conda": {}, "repodata_version": 1});
    if !index.frame.is_empty() {
        list["info"]["base_url"] = index.frame.clone().into();
        list["repodata_version"] = 2.into();
    }
    for package in packages {
        let file = file_name(&package.url);
        let section = if file.ends_with(".conda") { "packages.conda" } else { "packages" };
        list[section][file] = serde_json::from_str(&package.entry).unwrap_or_default();
    }
    let others = OTHER_FORMS.map(|name| absent(&format!("{folder}{name}")));
    let forms = [(LIST, "application/json"), (IN_ZSTD, ZSTD)];
    let forms = forms.map(|(name, kind)| page(Asked::get(&format!("{folder}{name}")), kind, list.to_string()));
    others.into_iter().chain(forms).collect()
}
