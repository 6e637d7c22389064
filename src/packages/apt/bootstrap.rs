//! A minimal Debian or Ubuntu from packages alone.
//!
//! The Essential packages and apt, merely unpacked, are a seed in which apt and dpkg already run.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};
use deb822_fast::{Deb822, Paragraph};
use tar::EntryType;

use super::deb::{self, NEEDS};
use super::fetch::{download, fetch};
use super::install::{DPKG, file_name, quote, run_dpkg};
use super::plan::{Deb, Plan, Wanted};
use super::solve::{Request, solve};
use super::sources::{Source, Trust};
use crate::format::Format;
use crate::machine::Machine;
use crate::oci::image::Platform;
use crate::oci::layer::{
    Compression, END_OF_ARCHIVE, Entry, Kind, Layer, TarEntry, Tree, clean_path, decompress, padding,
};
use crate::platform::http::Download;
use crate::platform::parallel;
use crate::platform::store::PARALLEL_TRANSFERS;
use crate::platform::store::key;
use crate::report::{Problem, progress::Task};
use crate::text;

/// Beside the Essential set, where the release has them. The last spares a conversion to merged
/// /usr, which would bring in Perl.
const ALSO_NEEDED: &[&str] = &["apt", "mawk", "usr-is-merged"];

const MOVED: &str = "check the suite's name. An ended release moves to Ubuntu's old-releases or Debian's archive, and Ubuntu \
    for Arm may be on its ports archive: give that as `mirror` in [base], or under [archives] in mlimg's settings";

/// The first source is the release's own suite.
pub fn solve_bootstrap(
    machine: &Machine,
    platform: Platform,
    sources: Vec<Source>,
    preferred: BTreeMap<String, String>,
) -> Result<Plan> {
    machine.sandbox.require_many_ids("bootstrapping a base")?;
    let main = sources.first().context("there is no archive to bootstrap from")?;
    let index = read_index(machine, main, platform).map_err(|error| {
        let problem = Problem::of(&error.context(format!("cannot read {} at {}", main.suite, main.url)));
        Problem { hint: problem.hint.clone().or(Some(MOVED.into())), ..problem }
    })?;
    let is_root = |name: &&String| ALSO_NEEDED.contains(&name.as_str()) || index[*name].get("Essential") == Some("yes");
    let roots: Vec<_> = index.keys().filter(is_root).map(String::as_str).collect();
    let debs = closure(&index, &roots).into_iter().map(|name| {
        describe(&index[name], main).with_context(|| format!("the archive's entry for {name} is incomplete"))
    });
    let debs = debs.collect::<Result<Vec<_>>>()?;
    parallel::map(PARALLEL_TRANSFERS, &debs, |deb| download(machine, deb, &main.url))?;
    let seed = seed(machine, &debs, platform)?;
    let install = roots.iter().map(|name| Wanted { name: (*name).to_owned(), version: None }).collect();
    let plan = solve(
        machine,
        &[seed],
        &Request { platform, sources, install, reinstall: false, upgrade: false, remove: Vec::new(), preferred },
    )?;
    Ok(Plan { order: Vec::new(), ..plan })
}

pub fn bootstrap(machine: &Machine, format: Format, plan: &Plan, platform: Platform) -> Result<Layer> {
    machine.sandbox.require_many_ids("bootstrapping a base")?;
    fetch(machine, plan, &[], &Tree::default())?;
    let seed = seed(machine, &plan.packages, platform)?;
    let _task = Task::start(&format!("Bootstrapping {} packages", plan.packages.len()), None);
    // The accounts must exist before other packages' scripts name them.
    let (first, rest): (Vec<_>, Vec<_>) = plan.packages.iter().partition(|deb| deb.name == "base-passwd");
    let mut steps = vec!["mkdir -p /var/lib/dpkg && touch /var/lib/dpkg/status".to_owned()];
    for debs in [first, rest] {
        let files: Vec<_> = debs.into_iter().map(file_name).collect();
        steps.push(format!("{DPKG} --force-depends --install {}", quote(&files)?));
    }
    run_dpkg(machine, format, plan, &[seed], &steps, true)
}

/// The suite's `main` packages, by way of its signed release file.
fn read_index(machine: &Machine, source: &Source, platform: Platform) -> Result<BTreeMap<String, Paragraph>> {
    let folder = source.url.below(&format!("dists/{}", source.suite))?;
    let release: Paragraph =
        signed_text(machine, &machine.http.bytes(&folder.below("InRelease")?)?, &source.trust)?.parse()?;
    let listed = |ending: &str| {
        let path = format!("main/binary-{}/Packages{ending}", platform.architecture());
        let mut rows = release.get("SHA256")?.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
        let row = rows.find(|row| row.get(2) == Some(&path.as_str()))?;
        Some((row[0].parse().ok()?, row[1].parse().ok()?, path))
    };
    let (digest, size, path) =
        [".xz", ".gz", ""].into_iter().find_map(listed).with_context(|| format!("it has no {platform} packages"))?;
    let download = Download { label: "the package index", digest: Some(digest), size: Some(size) };
    download.get(&machine.http, machine.store, &folder.below(&path)?)?;
    let mut index = BTreeMap::new();
    for paragraph in Deb822::iter_paragraphs_from_reader(BufReader::new(decompress(machine.store.open_blob(&digest)?)?))
    {
        let mut paragraph = paragraph?;
        // The index is some 60,000 entries, so each keeps only what is used.
        let used = ["Package", "Version", "Essential", "Pre-Depends", "Depends", "Filename", "SHA256", "Size"];
        paragraph.fields.retain(|field| used.contains(&field.name.as_str()));
        paragraph.fields.shrink_to_fit();
        index.extend(paragraph.get("Package").map(str::to_owned).map(|name| (name, paragraph)));
    }
    Ok(index)
}

fn signed_text(machine: &Machine, signed: &[u8], trust: &Trust) -> Result<String> {
    let Trust::Keyring(keyring) = trust else { bail!("a bootstrap needs a keyring") };
    let folder = machine.store.temporary_folder()?;
    fs_err::write(folder.path().join("keys.gpg"), keyring)?;
    fs_err::write(folder.path().join("signed"), signed)?;
    let output = Command::new("gpgv")
        .args(["--homedir", ".", "--status-fd", "1", "--keyring", "./keys.gpg", "--output", "text", "signed"])
        .current_dir(folder.path())
        .output()
        .map_err(|error| Problem::machine(format!("cannot run gpgv: {error}")).hint("install the `gpgv` package"))?;
    // Archives sign with several keys, and gpgv's exit code fails on any that it does not know.
    let status = String::from_utf8_lossy(&output.stdout);
    let says = |word: &str| status.lines().any(|line| line.split(' ').nth(1) == Some(word));
    if !says("GOODSIG") || says("BADSIG") || says("ERROR") {
        let details = text::tail(&String::from_utf8_lossy(&output.stderr), 6);
        bail!(
            Problem::failed(format!("its signature is not good:\n{details}"))
                .hint("check `keyring` and `mirror` in [base]")
        );
    }
    Ok(fs_err::read_to_string(folder.path().join("text"))?)
}

/// Enough for a seed: of alternatives, one that is already there, or else the first real one.
fn closure<'a>(index: &'a BTreeMap<String, Paragraph>, roots: &[&'a str]) -> BTreeSet<&'a str> {
    let mut chosen: BTreeSet<_> = roots.iter().copied().collect();
    let mut todo = roots.to_vec();
    while let Some(name) = todo.pop() {
        for alternatives in deb::relations(&index[name], NEEDS) {
            if !alternatives.iter().any(|name| chosen.contains(name))
                && let Some(first) = alternatives.into_iter().find(|name| index.contains_key(*name))
            {
                chosen.insert(first);
                todo.push(first);
            }
        }
    }
    chosen
}

fn describe(entry: &Paragraph, source: &Source) -> Option<Deb> {
    Some(Deb {
        name: entry.get("Package")?.to_owned(),
        version: entry.get("Version")?.to_owned(),
        from: source.archive(),
        file: entry.get("Filename")?.to_owned(),
        sha256: entry.get("SHA256")?.parse().ok()?,
        size: entry.get("Size")?.parse().ok()?,
        replaces: None,
        required_by: Vec::new(),
    })
}

key! {
    struct Seed: "seed" => Layer { debs: Vec<crate::platform::store::Digest> }
}

/// The packages' files as one plain layer, with /usr merged.
fn seed(machine: &Machine, debs: &[Deb], platform: Platform) -> Result<Layer> {
    let key = Seed { debs: debs.iter().map(|deb| deb.sha256).collect() };
    let make = || {
        let _task = Task::start("Unpacking the essential packages", None);
        let merged = &["bin", "sbin", "lib", "lib64"][..if platform == Platform::Amd64 { 4 } else { 3 }];
        let mut output = machine.store.writer()?;
        for name in merged {
            let real = Path::new("usr").join(name);
            output.write_all(&Entry::new(&real, Kind::Folder, 0o755).header())?;
            output.write_all(&Entry::new(name, Kind::Symlink(real), 0o777).header())?;
        }
        for deb in debs {
            deb::each_entry(machine.store, &deb.sha256, "data", |entry| copy_merged(entry, merged, &mut output))
                .with_context(|| format!("cannot read {}", deb.file))?;
        }
        output.write_all(&END_OF_ARCHIVE)?;
        let blob = output.commit()?;
        Ok(Layer { blob, diff_id: blob.digest, compression: Compression::None, is_own: true })
    };
    machine.store.memoize(&key, |layer: &Layer| machine.store.has(&layer.blob), make)
}

fn copy_merged(entry: &mut TarEntry, merged: &[&str], output: &mut impl Write) -> Result<()> {
    let real = |path: PathBuf| {
        if merged.iter().any(|name| path.starts_with(name)) { Path::new("usr").join(path) } else { path }
    };

    let (path, header) = (clean_path(&entry.path()?)?, entry.header());
    let target = entry.link_name()?.unwrap_or_default().into_owned();
    let kind = match header.entry_type() {
        _ if path == Path::new("") || merged.iter().any(|name| path == Path::new(name)) => return Ok(()),
        EntryType::Directory => Kind::Folder,
        EntryType::Regular => Kind::File { size: entry.size() },
        EntryType::Symlink => Kind::Symlink(target),
        EntryType::Link => Kind::HardLink(real(clean_path(&target)?)),
        _ => return Ok(()),
    };
    let copy =
        Entry::new(real(path), kind, header.mode()?).owned_by(header.uid()?.try_into()?, header.gid()?.try_into()?);
    output.write_all(&copy.header())?;
    let size = std::io::copy(entry, output)?;
    Ok(output.write_all(padding(size))?)
}
