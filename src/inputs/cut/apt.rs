//! apt's release files and lists.
//!
//! A cut release file keeps the real signature, which no longer fits it. apt's verifier in the sandbox takes the one
//! for the other, and nothing outside does.

use std::collections::BTreeMap;
use std::io::BufRead;
use std::sync::LazyLock;

use anyhow::Result;

use super::downloads::{Cutting, Depth, Download};
use super::page::{absent, page};
use super::recorded::{Index, Kind, Package, Recorded, file_name, folder_of, unescaped};
use crate::inputs::record::{Asked, Made, Response};
use crate::packages::apt::{InSnapshot, Role, now_as_snapshot};
use crate::platform::store::Digest;
use crate::text;

const COMPRESSIONS: [&str; 6] = ["xz", "bz2", "lzma", "gz", "lz4", "zst"];
const MESSAGE: &str = "-----BEGIN PGP SIGNED MESSAGE-----";
const SIGNATURE: &str = "-----BEGIN PGP SIGNATURE-----";
/// The fields of a release file that apt acts on, but for its hashes and its end.
const OF_RELEASE: &str = "Origin Label Suite Version Codename Date Architectures Components NotAutomatic \
                          ButAutomaticUpgrades No-Support-for-Architecture-all";
/// Those of a package by which apt chooses and orders, or tells one build of a version from another.
const OF_PACKAGE: &str = "Architecture Multi-Arch Source Essential Important Protected Priority Section \
                          Installed-Size Pre-Depends Depends Recommends Suggests Conflicts Breaks Replaces Provides";

/// The same for each cut of one command, so that a step which is proven stays so when another is cut anew.
static NOW: LazyLock<String> = LazyLock::new(now_as_snapshot);

fn is_release(url: &str) -> bool {
    url.ends_with("/InRelease") || url.ends_with("/Release")
}

/// The name of a list without its compression, if it is one of packages.
fn plain_list(name: &str) -> Option<&str> {
    let plain = COMPRESSIONS.iter().find_map(|ending| name.strip_suffix(ending)?.strip_suffix('.')).unwrap_or(name);
    (plain.rsplit('/').next() == Some("Packages")).then_some(plain)
}

/// The folder at which the paths in a list start.
fn root_of(list: &str) -> &str {
    list.rfind("/dists/").map_or(folder_of(list), |start| &list[..=start])
}

fn value_in<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim()))
}

/// On one line.
fn whole_value(stanza: &str, name: &str) -> Option<String> {
    Some(text::fields(stanza, name).first()?.split_whitespace().collect::<Vec<_>>().join(" "))
}

fn role_of(frame: &str) -> Option<Role> {
    Role::claimed_by(value_in(frame, "Origin")?, value_in(frame, "Label"))
}

pub fn cut(cutting: &mut Cutting, earlier: &Recorded) -> Result<()> {
    let own = cutting.own;
    for release in own.values().filter(|download| is_release(download.url())) {
        cut_suite(cutting, release, earlier)?;
    }
    // A repository that is trusted as it is may have no release file.
    for list in own.values() {
        let folder = folder_of(list.url());
        let has_release = own.values().any(|it| is_release(it.url()) && folder.starts_with(folder_of(it.url())));
        let was_looked_for = cutting.responses.iter().any(|it| it.request.url.ends_with("/InRelease"));
        if let Some(url) = plain_list(list.url()).filter(|_| was_looked_for && !has_release) {
            cut_list(cutting, list, url, None)?;
        }
    }
    Ok(())
}

fn cut_suite(cutting: &mut Cutting, release: &Download, earlier: &Recorded) -> Result<()> {
    let text = release.text(cutting.store)?;
    let folder = folder_of(release.url());
    let named = |line: &'_ str| {
        let [hash, _, name] = line.split_whitespace().collect::<Vec<_>>()[..] else { return None };
        Some((name.to_owned(), hash.parse::<Digest>().ok()?))
    };
    let hashes: Vec<_> = text.lines().filter_map(named).collect();
    // apt does not fetch again a list that an earlier step has left.
    let everywhere = [cutting.own].into_iter().chain(cutting.below.clone()).flat_map(BTreeMap::values);
    let mut files = BTreeMap::new();
    for download in everywhere {
        let Some(path) = download.url().strip_prefix(folder) else { continue };
        let is_it = |(name, hash): &&(String, Digest)| {
            let is_by_hash = path.split_once("by-hash/").is_some_and(|(place, _)| name.starts_with(place));
            *hash == download.digest() && (is_by_hash || path == name)
        };
        if let Some((name, _)) = hashes.iter().find(is_it) {
            files.entry(plain_list(name).unwrap_or(name).to_owned()).or_insert(download);
        }
    }
    let has_sources = files.keys().any(|name| name.contains("Sources"));
    if has_sources || !files.keys().any(|name| plain_list(name).is_some()) {
        return Ok(());
    }

    let frame = frame_of(&text);
    let role = role_of(&frame);
    for (name, download) in files {
        if plain_list(&name).is_some() {
            cut_list(cutting, download, &format!("{folder}{name}"), role)?;
        } else if download.run == cutting.run {
            cutting.replace(download);
        }
    }
    // Two branches that add a package on different days then merge. An old signature may be of a key that has gone.
    let is_alike = |index: &&Index| index.url == release.url() && lasting_part(&index.frame) == lasting_part(&frame);
    let earlier = earlier.indexes.iter().find(is_alike).filter(|_| cutting.depth == Depth::Taken);
    let index = earlier.cloned().unwrap_or(Index { kind: Kind::Apt, url: release.url().to_owned(), frame });
    cutting.found.indexes.push(index);
    cutting.replace(release);
    Ok(())
}

fn frame_of(release: &str) -> String {
    let (message, signature) = release.split_at(release.find(SIGNATURE).unwrap_or(release.len()));
    let is_kept = |line: &&str| {
        let name = line.split(':').next().unwrap_or_default();
        name == "Hash" || OF_RELEASE.split_whitespace().any(|kept| kept == name)
    };
    message.lines().filter(is_kept).map(|line| line.trim_end().to_owned() + "\n").collect::<String>() + signature
}

fn lasting_part(frame: &str) -> Vec<&str> {
    let lines = frame.lines().take_while(|line| *line != SIGNATURE);
    lines.filter(|line| !line.starts_with("Date:") && !line.starts_with("Version:")).collect()
}

fn cut_list(cutting: &mut Cutting, list: &Download, url: &str, role: Option<Role>) -> Result<()> {
    let mut debs = BTreeMap::<_, Vec<_>>::new();
    for download in cutting.own.values().chain(&cutting.from_above) {
        debs.entry(normal(download.url())).or_default().push(download.clone());
    }
    let mut input = list.open(cutting.store)?;
    let mut bytes = Vec::new();
    loop {
        let count = input.read_until(b'\n', &mut bytes)?;
        if count > "\r\n".len() {
            continue;
        }
        let stanza = String::from_utf8_lossy(&bytes);
        let address = value_in(&stanza, "Filename").map(|file| format!("{}{file}", root_of(url)));
        if let Some((name, address)) = value_in(&stanza, "Package").zip(address) {
            let downloads = debs.get(&normal(&address)).map_or(&[][..], Vec::as_slice);
            if !downloads.is_empty() || cutting.mentioned.contains(name) {
                let mut package = package_of(stanza.trim_start(), name, &address);
                package.index = Some(url.to_owned());
                package.seen = role.filter(|_| !downloads.is_empty()).map(|_| NOW.clone());
                downloads.iter().for_each(|download| cutting.replace(download));
                cutting.add(package, downloads.first());
            }
        }
        bytes.clear();
        if count == 0 {
            break;
        }
    }
    cutting.found.indexes.push(Index { kind: Kind::Apt, url: url.to_owned(), frame: String::new() });
    if list.run == cutting.run {
        cutting.replace(list);
    }
    cutting.replace_all(|other| plain_list(other) == Some(url));
    Ok(())
}

/// A flat repository has `./` in its addresses.
fn normal(url: &str) -> String {
    let url = unescaped(url);
    text::join(url.split('/').filter(|part| !part.is_empty() && *part != "."), "/")
}

fn package_of(stanza: &str, name: &str, url: &str) -> Package {
    let pair = |name: &str| Some(format!("{name}: {}", whole_value(stanza, name)?.replace("; ", ";")));
    let entry = text::join(OF_PACKAGE.split_whitespace().filter_map(pair), "; ");
    Package { entry, ..Package::new(Kind::Apt, name, value_in(stanza, "Version").unwrap_or_default(), url) }
}

fn file_of(package: &Package) -> String {
    let root = normal(root_of(package.index.as_deref().unwrap_or_default()));
    let address = normal(&package.url);
    address.strip_prefix(&root).map_or(file_name(&package.url), |rest| rest.trim_start_matches('/').to_owned())
}

fn list_text(index: &Index, recorded: &Recorded) -> String {
    let stanza = |package: &Package| {
        let Package { name, version, entry, .. } = package;
        let fields = entry.replace("; ", "\n");
        let file = file_of(package);
        // apt refuses to fetch a file with no hash, as it should for one that was only looked at.
        let hash = package.sha256.map(|digest| format!("SHA256: {}\n", digest.hex())).unwrap_or_default();
        let size = package.size.unwrap_or(1);
        format!("Package: {name}\nVersion: {version}\n{fields}\nFilename: {file}\nSize: {size}\n{hash}\n")
    };
    recorded.listed_in(index).map(stanza).collect()
}

pub fn pages(index: &Index, all: &[Index], recorded: &Recorded) -> Vec<Response> {
    if !is_release(&index.url) {
        let others = COMPRESSIONS.map(|ending| absent(&format!("{}.{ending}", index.url)));
        return others
            .into_iter()
            .chain([page(Asked::get(&index.url), "text/plain", list_text(index, recorded))])
            .collect();
    }
    let (fields, signature) = index.frame.split_at(index.frame.find(SIGNATURE).unwrap_or(index.frame.len()));
    let (armour, fields): (Vec<_>, Vec<_>) = fields.lines().partition(|line| line.starts_with("Hash:"));
    let mut message = format!("{}\nSHA256:", fields.join("\n")).trim_start().to_owned();
    for list in all.iter().filter(|other| other.kind == Kind::Apt && !is_release(&other.url)) {
        if let Some(name) = list.url.strip_prefix(folder_of(&index.url)) {
            let text = list_text(list, recorded);
            message += &format!("\n {} {} {name}", Digest::of(&text).hex(), text.len());
        }
    }
    let text = match signature {
        "" => format!("{message}\n"),
        _ => format!("{MESSAGE}\n{}\n\n{message}\n{signature}", armour.join("\n")),
    };
    let made = Made::Page { text, signed: Some(Digest::of(message)) };
    vec![Response { made: Some(made), ..page(Asked::get(&index.url), "text/plain", String::new()) }]
}

pub fn in_snapshot(package: &Package, indexes: &[Index]) -> Option<InSnapshot> {
    let time = package.seen.clone()?;
    let list = package.index.as_ref()?;
    let release = indexes.iter().find(|index| is_release(&index.url) && list.starts_with(folder_of(&index.url)))?;

    Some(InSnapshot { role: role_of(&release.frame)?, time, file: file_of(package) })
}
