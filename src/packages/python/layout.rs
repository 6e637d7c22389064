//! Where a wheel's files go, as pip would put them.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};

use super::metadata::fields;
use super::outline::Parts;
use super::scripts::launchers;

use super::{Outline, PackageName, Scheme};
use crate::oci::layer::Tree;
use crate::platform::store::{Blob, Digest};

#[derive(Debug, Clone)]
pub enum Content {
    Member { name: String, size: u64, crc: u32 },
    Bytes(Vec<u8>),
}

#[derive(Debug, Clone)]
pub struct File {
    /// Where Python knows it to be, which may lead through a link.
    pub logical: String,
    pub content: Content,
    pub is_executable: bool,
}

impl File {
    pub fn size_and_crc(&self) -> (u64, u32) {
        match &self.content {
            Content::Member { size, crc, .. } => (*size, *crc),
            Content::Bytes(bytes) => (bytes.len() as u64, crc32fast::hash(bytes)),
        }
    }

    fn generated(logical: String, bytes: Vec<u8>, is_executable: bool) -> Self {
        Self { logical, content: Content::Bytes(bytes), is_executable }
    }

    /// RECORD's hash and size columns. `stated` has the wheel's own, by member.
    fn columns(&self, stated: &HashMap<String, [String; 2]>) -> [String; 2] {
        match &self.content {
            Content::Member { name, .. } => stated.get(name).cloned().unwrap_or_default(),
            Content::Bytes(bytes) => {
                let hash = BASE64_URL_SAFE_NO_PAD.encode(Digest::of(bytes).bytes());
                [format!("sha256={hash}"), bytes.len().to_string()]
            }
        }
    }
}

#[derive(Debug)]
pub struct Layout {
    pub name: PackageName,
    pub wheel: Blob,
    /// The sum of the outline that this was made from.
    pub outline: Digest,
    /// By real path in the image. RECORD and bytecode come later.
    pub files: BTreeMap<String, File>,
    /// The paths that it gave up to other packages.
    pub yielded: Vec<String>,
    site: String,
    pub record_path: String,
    /// The wheel's own, which is parsed only if its layer is written.
    stated_record: String,
}

impl Layout {
    pub fn new(name: PackageName, digest: Digest, outline: Outline, scheme: &Scheme, tree: &Tree) -> Result<Self> {
        let Parts { members, info, description, record, entry_points, scripts, .. } = outline.parts;
        let format = fields(&description, "Wheel-Version");
        ensure!(
            format.first().is_some_and(|version| version.starts_with("1.") || version.starts_with("0.")),
            "its WHEEL file states no version 1.x"
        );
        let is_pure = fields(&description, "Root-Is-Purelib").iter().any(|value| value.eq_ignore_ascii_case("true"));
        let site = if is_pure { &scheme.purelib } else { &scheme.platlib };

        let mut files = Vec::new();
        for (path, size, crc, is_executable) in members {
            let is_safe = |part: &str| !matches!(part, "" | "..") && !part.starts_with(".wh.") && !part.contains('\0');
            ensure!(path.split('/').all(is_safe), "its file `{path}` has a path that cannot be installed");
            let data = path.split_once('/').filter(|(folder, _)| folder.ends_with(".data"));
            let data = data.map(|(_, rest)| rest.split_once('/').unwrap_or((rest, "")));
            let logical = match data {
                None => format!("{site}/{path}"),
                Some((_, "")) => bail!("its file `{path}` is in no install folder"),
                Some(("purelib", rest)) => format!("{}/{rest}", scheme.purelib),
                Some(("platlib", rest)) => format!("{}/{rest}", scheme.platlib),
                Some(("scripts", rest)) => format!("{}/{rest}", scheme.scripts),
                Some(("data", rest)) => format!("{}/{rest}", scheme.data),
                Some(("headers", rest)) => format!("{}/{name}/{rest}", scheme.headers),
                Some((other, _)) => bail!("its file `{path}` is in the unknown install folder `{other}`"),
            };
            let is_script = matches!(data, Some(("scripts", _)));
            files.push(match scripts.get(&path) {
                Some(script) => File::generated(logical, with_interpreter(script, scheme), true),
                None => File {
                    logical,
                    is_executable: is_executable || is_script,
                    content: Content::Member { name: path, size, crc },
                },
            });
        }
        for (script, text) in launchers(&entry_points, scheme)? {
            files.push(File::generated(format!("{}/{script}", scheme.scripts), text.into_bytes(), true));
        }
        files.push(File::generated(format!("{site}/{info}/INSTALLER"), b"mlimg\n".to_vec(), false));

        let record_path = format!("{site}/{info}/RECORD");
        let files = by_real_path(files.into_iter().filter(|file| file.logical != record_path), tree)?;
        Ok(Self {
            name,
            wheel: Blob { digest, size: outline.size },
            outline: outline.sum,
            files,
            yielded: Vec::new(),
            site: site.clone(),
            record_path,
            stated_record: record,
        })
    }

    pub fn sources(&self) -> impl Iterator<Item = &File> {
        self.files.values().filter(|file| file.logical.ends_with(".py"))
    }

    /// The installed RECORD. `compiled` has the logical paths of the bytecode.
    pub fn record<'a>(&'a self, compiled: impl Iterator<Item = &'a str>) -> Result<Vec<u8>> {
        let stated = read_record(&self.stated_record)?;
        let files = self.files.values().map(|file| (file.logical.as_str(), file.columns(&stated)));
        let unhashed = compiled.chain([self.record_path.as_str()]).map(|path| (path, Default::default()));
        let rows: BTreeMap<_, _> =
            files.chain(unhashed).map(|(path, columns)| (relative(&self.site, path), columns)).collect();
        let mut writer = csv::WriterBuilder::new().terminator(csv::Terminator::CRLF).from_writer(Vec::new());
        for (path, [hash, size]) in rows {
            writer.write_record([path, hash, size])?;
        }
        Ok(writer.into_inner()?)
    }
}

/// A launcher takes the place of a script of its name, as with pip.
fn by_real_path(files: impl Iterator<Item = File>, tree: &Tree) -> Result<BTreeMap<String, File>> {
    let mut placed = BTreeMap::<String, File>::new();
    let mut real_folders = HashMap::<String, String>::new();
    for file in files {
        let (folder, name) = file.logical.rsplit_once('/').unwrap_or(("", &file.logical));
        if !real_folders.contains_key(folder) {
            real_folders.insert(folder.to_owned(), tree.place(&format!("{folder}/"))?);
        }
        let path = [&real_folders[folder], name].concat();
        if let Some(earlier) = placed.get(&path).filter(|earlier| earlier.size_and_crc() != file.size_and_crc())
            && let (Content::Member { name: one, .. }, Content::Member { name: other, .. }) =
                (&earlier.content, &file.content)
        {
            bail!("its files `{one}` and `{other}` differ, and both would be installed as /{path}");
        }
        placed.insert(path, file);
    }
    Ok(placed)
}

fn relative(folder: &str, path: &str) -> String {
    let (ups, rest) = Path::new(folder)
        .ancestors()
        .enumerate()
        .find_map(|(ups, ancestor)| Some((ups, Path::new(path).strip_prefix(ancestor).ok()?)))
        .unwrap_or((0, Path::new(path)));
    format!("{}{}", "../".repeat(ups), rest.display())
}

fn read_record(text: &str) -> Result<HashMap<String, [String; 2]>> {
    let reader = csv::ReaderBuilder::new().has_headers(false).flexible(true).from_reader(text.as_bytes());
    let row = |row: csv::Result<csv::StringRecord>| {
        let row = row.context("its RECORD is damaged")?;
        let column = |position| row.get(position).unwrap_or_default().to_owned();
        Ok((column(0), [column(1), column(2)]))
    };
    reader.into_records().map(row).collect()
}

/// The script with the image's interpreter on its first line.
fn with_interpreter(script: &[u8], scheme: &Scheme) -> Vec<u8> {
    let rest = script.splitn(2, |byte| *byte == b'\n').nth(1).unwrap_or_default();
    [format!("#!{}\n", scheme.executable).as_bytes(), rest].concat()
}
