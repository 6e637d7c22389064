//! A channel's list of packages. It can be hundreds of megabytes, so it stays on disk, indexed by name.

use std::collections::HashMap;
use std::fmt;
use std::fs::File;
use std::io::{BufReader, BufWriter, Read, Write};
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use rattler_conda_types::package::DistArchiveIdentifier;
use rattler_conda_types::{PackageRecord, RepoDataRecord};
use reqwest::StatusCode;
use reqwest::header::HeaderMap;
use serde::Deserializer;
use serde::de::{DeserializeSeed, Error, IgnoredAny, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::Channel;
use crate::machine::Machine;
use crate::oci::layer::decompress;
use crate::platform::WebUrl;
use crate::platform::http;
use crate::report::progress::Task;

pub struct Repodata {
    channel: Channel,
    subdir: String,
    /// Where the files are, if not beside the list.
    pub base_url: Option<WebUrl>,
    file: File,
    /// For each name, the offsets and lengths of its lines: a file's name, a space, and its record.
    places: HashMap<String, Vec<(u64, usize)>>,
}

/// The solver tells records apart by their URLs, and never fetches one.
pub fn record(package_record: PackageRecord, channel: &Channel, file: &str) -> Option<RepoDataRecord> {
    Some(RepoDataRecord {
        url: format!("channel:/{channel}/{}/{file}", package_record.subdir).parse().ok()?,
        identifier: DistArchiveIdentifier::try_from_filename(file)?,
        channel: Some(channel.to_string()),
        package_record,
    })
}

impl Repodata {
    /// `None` if the channel has nothing for that platform.
    pub fn fetch(machine: &Machine, channel: &Channel, subdir: &str) -> Result<Option<Self>> {
        let address = channel.address(&machine.settings)?;
        for name in ["repodata.json.zst", "repodata.json"] {
            let url = address.below(&format!("{subdir}/{name}"))?;
            let reply = machine.http.get(&url, &HeaderMap::new())?;
            if reply.status() == StatusCode::NOT_FOUND || (!reply.status().is_success() && name.ends_with(".zst")) {
                continue;
            }
            let task = Task::start(&format!("Reading {channel}/{subdir}"), reply.content_length());
            let content = BufReader::new(decompress(task.watch(http::successful(reply, &url)?))?);
            let file = machine.store.temporary_file()?.into_file();
            return Self::read(content, &url, channel, subdir, file)
                .map(Some)
                .with_context(|| format!("cannot read {url}"));
        }
        Ok(None)
    }

    /// `file` is an empty one, for the index.
    fn read(content: impl Read, url: &WebUrl, channel: &Channel, subdir: &str, file: File) -> Result<Self> {
        let mut lines = BufWriter::new(file);
        let mut length = 0;
        let mut places = HashMap::<_, Vec<_>>::new();
        let base_url = each_record(content, &mut |file, record| {
            let line = format!("{file} {record}");
            lines.write_all(line.as_bytes())?;
            let name = file.rsplitn(3, '-').last().unwrap_or_default().to_lowercase();
            places.entry(name).or_default().push((length, line.len()));
            length += line.len() as u64;
            Ok(())
        })?;
        Ok(Self {
            channel: channel.clone(),
            subdir: subdir.to_owned(),
            base_url: base_url.map(|text| WebUrl::foreign(url.url().join(&text)?.as_str())).transpose()?,
            file: lines.into_inner()?,
            places,
        })
    }

    /// A record that cannot be understood is passed over, as is a `.tar.bz2` that also comes as `.conda`.
    pub fn records(&self, name: &str) -> Result<Vec<RepoDataRecord>> {
        let mut found = std::collections::BTreeMap::new();
        for (offset, length) in self.places.get(name).into_iter().flatten() {
            let mut line = vec![0; *length];
            self.file.read_exact_at(&mut line, *offset)?;
            let (file, json) = str::from_utf8(&line)?.split_once(' ').unwrap_or_default();
            let stem = file.trim_end_matches(".conda").trim_end_matches(".tar.bz2");
            if let Ok(parsed) = serde_json::from_str(json)
                && (file.ends_with(".conda") || !found.contains_key(stem))
                && let Some(record) =
                    record(PackageRecord { subdir: self.subdir.clone(), ..parsed }, &self.channel, file)
            {
                found.insert(stem.to_owned(), record);
            }
        }
        Ok(found.into_values().collect())
    }
}

/// Takes a file's name and its record.
type Visit<'v> = &'v mut dyn FnMut(&str, &RawValue) -> std::io::Result<()>;

/// Reads a list without keeping it. Returns its `base_url`.
pub fn each_record(content: impl Read, visit: Visit) -> Result<Option<String>> {
    let mut index = Index { visit, base_url: None };
    serde_json::Deserializer::from_reader(content)
        .deserialize_map(Table { index: &mut index, level: Level::Document })?;
    Ok(index.base_url)
}

struct Index<'v> {
    visit: Visit<'v>,
    base_url: Option<String>,
}

#[derive(serde::Deserialize)]
struct Info {
    base_url: Option<String>,
}

#[derive(Clone, Copy)]
enum Level {
    Document,
    /// The `v3` table, which has one for each kind of archive.
    Kinds,
    /// By their files' names, less this ending.
    Packages(&'static str),
}

struct Table<'a, 'v> {
    index: &'a mut Index<'v>,
    level: Level,
}

impl<'de> DeserializeSeed<'de> for Table<'_, '_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_map(self)
    }
}

impl<'de> Visitor<'de> for Table<'_, '_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a list of conda packages")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        let index = self.index;
        while let Some(key) = map.next_key::<String>()? {
            let mut enter = |level| map.next_value_seed(Table { index, level });
            match (self.level, key.as_str()) {
                (Level::Document, "packages" | "packages.conda") => enter(Level::Packages(""))?,
                (Level::Document, "v3") => enter(Level::Kinds)?,
                (Level::Kinds, "conda") => enter(Level::Packages(".conda"))?,
                (Level::Kinds, "tar.bz2") => enter(Level::Packages(".tar.bz2"))?,
                (Level::Document, "info") => {
                    index.base_url = map.next_value::<Option<Info>>()?.and_then(|it| it.base_url)
                }
                (Level::Document | Level::Kinds, _) => drop(map.next_value::<IgnoredAny>()?),
                (Level::Packages(ending), file) => {
                    let record = map.next_value::<Box<RawValue>>()?;
                    (index.visit)(&format!("{file}{ending}"), &record).map_err(A::Error::custom)?;
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
pub fn read_any(text: &str) {
    let (url, file) = ("https://h.test/a/b".parse().unwrap(), tempfile::tempfile().unwrap());
    drop(Repodata::read(text.as_bytes(), &url, &Channel::forge(), "a", file).and_then(|read| read.records("a")));
}
