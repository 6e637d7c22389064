//! The pages of Python indexes and of `--find-links`, and the description of a release that Poetry reads.

use std::collections::BTreeSet;

use anyhow::Result;
use html_escape::encode_double_quoted_attribute;
use serde_json::{Value, json};
use url::Url;

use super::downloads::{Cutting, Depth, Download};
use super::page::{field, page};
use super::recorded::{Index, Kind, Package, file_name, unescaped};
use crate::inputs::record::{Asked, Response};
use crate::packages::python::index::{Row, rows_on};
use crate::packages::python::{FileName, PackageName, Version};
use crate::text;

const OF_RELEASE: [&str; 7] =
    ["name", "version", "summary", "requires_dist", "requires_python", "yanked", "yanked_reason"];
const OF_ITS_FILES: [&str; 5] = ["packagetype", "requires_python", "upload_time_iso_8601", "yanked", "yanked_reason"];

/// Such as numpy, which a build may want in another version than the image has.
const LARGEST_TOOL: u64 = 20 << 20;

/// A file whose entry a client has acted on.
struct Candidate<'a> {
    package: Package,
    file: Option<&'a Download<'a>>,
    metadata: Option<&'a Download<'a>>,
}

pub fn cut(cutting: &mut Cutting) -> Result<()> {
    let own = cutting.own;
    let mut candidates = Vec::new();
    for download in own.values() {
        // Links start at the last address, so the redirects to that stay.
        let download = &Download { way: Vec::new(), ..download.clone() };
        let accept = download.response.request.accept.as_deref().unwrap_or_default();
        if download.url().ends_with("/json") && download.url().contains("/pypi/") {
            cut_release(cutting, download)?;
        } else if download.has_type("html") || download.has_type("pypi.simple") || accept.contains("pypi.simple") {
            candidates.extend(cut_page(cutting, download)?);
        }
    }
    let installed = installed_in(cutting.paths);
    let is_installed = |it: &Candidate| installed.contains(&(it.package.name.clone(), it.package.version.clone()));
    let wheels = own.values().filter(|it| it.url().ends_with(".whl")).filter_map(|it| Package::at(it.url()));
    let wheels: BTreeSet<_> = wheels.map(|package| package.name).collect();
    // A new environment has pip and setuptools from its Python.
    let has_built =
        installed.iter().any(|(name, _)| !wheels.contains(name) && !["pip", "setuptools"].contains(&&**name));
    for candidate in &candidates {
        let rivals = || candidates.iter().filter(|other| other.package.name == candidate.package.name);
        let is_taken = match candidate.file {
            Some(file) => {
                let mut fetched = rivals().filter(|other| other.file.is_some());
                let may_be_a_tool =
                    has_built && fetched.clone().count() == 2 && file.response.size < Some(LARGEST_TOOL);
                is_installed(candidate) || may_be_a_tool || !fetched.any(is_installed)
            }
            None => rivals().all(|other| other.file.is_none()),
        };
        let is_kept = is_taken || cutting.depth > Depth::Taken;
        // A client that needs the file anyway can read its metadata there.
        let keeps_metadata = is_kept && (candidate.file.is_none() || cutting.depth > Depth::Taken);
        let mut package = candidate.package.clone();
        match candidate.metadata {
            Some(_) if keeps_metadata => package.entry = with_field(&package.entry, "Metadata: yes"),
            Some(metadata) => cutting.replace(metadata),
            None => {}
        }
        if is_kept {
            cutting.add(package, candidate.file);
        } else if let Some(file) = candidate.file {
            cutting.replace(file);
        }
    }
    Ok(())
}

fn with_field(entry: &str, field: &str) -> String {
    text::join([entry, field].iter().filter(|part| !part.is_empty()), "; ")
}

/// The names and versions of the distributions among these paths.
fn installed_in(paths: &[String]) -> BTreeSet<(String, String)> {
    let parse = |path: &String| {
        let (name, version) = path.strip_suffix(".dist-info")?.rsplit('/').next()?.split_once('-')?;
        Some((name.parse::<PackageName>().ok()?.to_string(), version.parse::<Version>().ok()?.to_string()))
    };
    paths.iter().filter_map(parse).collect()
}

fn package_at(url: &str, index: &str) -> Option<Package> {
    let FileName { name, version, .. } = FileName::parse(&file_name(url))?;
    Some(Package { index: Some(index.to_owned()), ..Package::new(Kind::Pip, name.as_ref(), &version.to_string(), url) })
}

fn cut_page<'a>(cutting: &mut Cutting<'a>, download: &Download) -> Result<Vec<Candidate<'a>>> {
    let own = cutting.own;
    let url = download.url();
    let Ok((rows, base)) = rows_on(&download.text(cutting.store)?, &url.parse()?) else { return Ok(Vec::new()) };
    let candidate = |row: &Row| {
        let mut address = base.join(&row.url).ok()?;
        address.set_fragment(None);
        // The step's request has no login in its address.
        address.set_username("").and_then(|()| address.set_password(None)).ok()?;
        let place = unescaped(address.as_str());
        let file = own.get(&place);
        let metadata = own.get(&format!("{place}.metadata"));
        let address = metadata.map_or(address.as_str(), |it| it.url().trim_end_matches(".metadata"));
        file.or(metadata)?;
        Some(Candidate { package: Package { entry: entry_of(row), ..package_at(address, url)? }, file, metadata })
    };
    let candidates: Vec<_> = rows.iter().filter_map(candidate).collect();
    let was_asked_as_index = download.response.request.accept.as_ref().is_some_and(|it| it.contains("pypi.simple"));
    // Any other page may have a link to an archive.
    let has_a_wheel = candidates.iter().any(|candidate| candidate.package.url.ends_with(".whl"));
    if !(was_asked_as_index || has_a_wheel || download.response.made.is_some() || url.contains("/simple/")) {
        return Ok(Vec::new());
    }
    cutting.found.indexes.push(Index { kind: Kind::Pip, url: url.to_owned(), frame: String::new() });
    cutting.replace_all(|other| other == url);
    Ok(candidates)
}

fn entry_of(row: &Row) -> String {
    let fields = [
        row.requires_python.as_ref().filter(|it| !it.is_empty()).map(|it| format!("Python: {}", it.replace(';', ""))),
        row.upload_time.as_ref().map(|time| format!("Uploaded: {time}")),
        row.is_yanked().then(|| "Yanked: yes".to_owned()),
    ];
    text::join(fields.into_iter().flatten(), "; ")
}

fn some_keys(object: &Value, keys: &[&str]) -> Value {
    keys.iter().filter_map(|key| Some((*key, object.get(key)?.clone()))).collect()
}

fn cut_release(cutting: &mut Cutting, download: &Download) -> Result<()> {
    let own = cutting.own;
    let url = download.url();
    let release: Value = serde_json::from_str(&download.text(cutting.store)?).unwrap_or_default();
    // The description of a whole project lists its releases, and is for other clients.
    let Some(files) = release["urls"].as_array().filter(|_| release.get("releases").is_none()) else { return Ok(()) };
    for file in files {
        let address = file["url"].as_str().and_then(|address| Url::parse(url).ok()?.join(address).ok());
        let fetched = address.and_then(|address| own.get(&unescaped(address.as_str())));
        if let Some(package) = fetched.and_then(|fetched| package_at(fetched.url(), url)) {
            cutting.add(Package { entry: some_keys(file, &OF_ITS_FILES).to_string(), ..package }, fetched);
        }
    }
    let frame = some_keys(&release["info"], &OF_RELEASE).to_string();
    cutting.found.indexes.push(Index { kind: Kind::Pip, url: url.to_owned(), frame });
    cutting.replace_all(|other| other == url);
    Ok(())
}

pub fn pages(index: &Index, packages: &[&Package]) -> Vec<Response> {
    if !index.frame.is_empty() {
        return vec![page(Asked::get(&index.url), "application/json", release_text(index, packages))];
    }
    vec![
        page(Asked::get(&index.url), "text/html", html(index, packages)),
        page(Asked::get_json(&index.url), "application/vnd.pypi.simple.v1+json", in_json(index, packages)),
    ]
}

/// Relative where it can be, so that a token in the page's address reaches the file's.
fn link(index: &Index, package: &Package) -> String {
    let relative = || {
        let is_hidden = Asked::get(&package.url).has_hidden_parts();
        Url::parse(&index.url).ok()?.make_relative(&package.url.parse().ok()?).filter(|_| is_hidden)
    };
    relative().unwrap_or(package.url.clone())
}

fn hashes(package: &Package) -> Value {
    package.sha256.map_or(json!({}), |digest| json!({"sha256": digest.hex()}))
}

fn html(index: &Index, packages: &[&Package]) -> String {
    let anchor = |package: &&Package| {
        let hash = package.sha256.map(|digest| format!("#sha256={}", digest.hex())).unwrap_or_default();
        let address = link(index, package) + &hash;
        let has_metadata = field(&package.entry, "Metadata").map(|_| "true");
        let attributes = [
            ("href", Some(address.as_str())),
            ("data-requires-python", field(&package.entry, "Python")),
            ("data-upload-time", field(&package.entry, "Uploaded")),
            ("data-yanked", field(&package.entry, "Yanked").map(|_| "")),
            ("data-core-metadata", has_metadata),
        ];
        let spelled = |(name, value): (&str, Option<&str>)| {
            Some(format!(" {name}=\"{}\"", encode_double_quoted_attribute(value?)))
        };
        let name = html_escape::encode_text(&file_name(&package.url)).into_owned();
        format!("<a{}>{name}</a>\n", attributes.into_iter().filter_map(spelled).collect::<String>())
    };
    format!("<!DOCTYPE html>\n<html><body>\n{}</body></html>\n", packages.iter().map(anchor).collect::<String>())
}

fn in_json(index: &Index, packages: &[&Package]) -> String {
    let file = |package: &&Package| {
        let mut file = json!({
            "filename": file_name(&package.url),
            "url": link(index, package),
            "hashes": hashes(package),
            "requires-python": field(&package.entry, "Python"),
            "yanked": field(&package.entry, "Yanked").is_some(),
            "core-metadata": field(&package.entry, "Metadata").is_some(),
        });
        if let Some(time) = field(&package.entry, "Uploaded") {
            file["upload-time"] = time.into();
        }
        file
    };
    let name = index.url.trim_end_matches('/').rsplit('/').next();
    let versions: BTreeSet<_> = packages.iter().map(|package| &package.version).collect();
    let files: Vec<_> = packages.iter().map(file).collect();
    json!({"meta": {"api-version": "1.0"}, "name": name, "versions": versions, "files": files}).to_string()
}

fn release_text(index: &Index, packages: &[&Package]) -> String {
    let file = |package: &&Package| {
        let mut file: serde_json::Map<_, _> = serde_json::from_str(&package.entry).unwrap_or_default();
        file.insert("filename".into(), file_name(&package.url).into());
        file.insert("url".into(), package.url.clone().into());
        file.insert("digests".into(), hashes(package));
        file.insert("size".into(), package.size.into());
        file
    };
    let info: Value = serde_json::from_str(&index.frame).unwrap_or_default();
    json!({"info": info, "urls": Vec::from_iter(packages.iter().map(file))}).to_string()
}
