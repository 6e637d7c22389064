//! An image's packages as SPDX 2.3 and CycloneDX 1.6. The same image gives the same bytes.

use std::collections::BTreeSet;

use packageurl::PackageUrl;
use serde_json::{Value, json};

use crate::documents::installed::Contents;
use crate::oci::image::CREATED;
use crate::packages::model;
use crate::platform::store::Digest;
use crate::text;
use crate::text::licence;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Format {
    Spdx,
    Cyclonedx,
}

#[derive(Default)]
struct Package {
    name: String,
    version: String,
    url: String,
    sha256: Option<Digest>,
    /// In the package's own words. All of them apply, each to some of its files.
    licences: Vec<String>,
    /// The name and version of a system package's source.
    source: Option<(String, String)>,
    is_model: bool,
}

/// A package URL, for a `kind` such as `pypi` or `deb/debian`. Empty parts are left out.
pub fn purl(kind: &str, name: &str, version: &str, qualifiers: &[(&str, &str)]) -> String {
    let (kind, namespace) = kind.split_once('/').unwrap_or((kind, ""));
    let Ok(mut url) = PackageUrl::new(kind, name) else { return String::new() };
    (!namespace.is_empty()).then(|| url.with_namespace(namespace).is_ok());
    (!version.is_empty()).then(|| url.with_version(version).is_ok());
    qualifiers
        .iter()
        .filter(|(_, value)| !value.is_empty())
        .for_each(|(key, value)| drop(url.add_qualifier(*key, *value)));
    url.to_string()
}

pub fn purl_of_model(pin: &model::Pin) -> String {
    format!("pkg:huggingface/{}@{}", pin.repo, pin.commit)
}

fn packages(contents: &Contents) -> Vec<Package> {
    let stated = |kind, name: &str, version: &str| {
        contents.licences.get(&(kind, name.to_owned(), version.to_owned())).cloned().unwrap_or_default()
    };
    let (id, release) = contents.system.clone().unwrap_or(("debian".into(), String::new()));
    let (lock, distro) =
        (contents.lock.as_ref(), if release.is_empty() { String::new() } else { format!("{id}-{release}") });
    let debs = contents.debs.iter().map(|(name, deb)| {
        let name = name.split(':').next().unwrap_or_default();
        let mut pins =
            lock.iter().flat_map(|lock| lock.base.bootstrap.iter().chain(&lock.apt)).flat_map(|plan| &plan.packages);
        let upstream = match &deb.source {
            (source, version) if *version != deb.version => format!("{source}@{version}"),
            (source, _) if source != name => source.clone(),
            _ => String::new(),
        };
        let qualifiers = [("arch", deb.architecture.as_str()), ("distro", &distro), ("upstream", &upstream)];
        Package {
            name: name.into(),
            version: deb.version.clone(),
            url: purl(&format!("deb/{id}"), name, &deb.version, &qualifiers),
            sha256: pins.find(|pin| pin.name == name && pin.version == deb.version).map(|pin| pin.sha256),
            licences: stated("deb", name, &deb.version),
            source: Some(deb.source.clone()),
            is_model: false,
        }
    });
    let others = contents.other_packages.iter().map(|it| {
        let qualifiers =
            [("arch", &it.architecture), ("distro", &distro), ("epoch", &it.epoch), ("upstream", &it.source)];
        let with_epoch = |version: &str| format!("{}:{version}", it.epoch).trim_start_matches(':').to_owned();
        let source =
            match it.source.strip_suffix(".src.rpm").map(|stem| Vec::from_iter(stem.rsplitn(3, '-'))).as_deref() {
                Some([release, version, name]) => ((*name).to_owned(), with_epoch(&format!("{version}-{release}"))),
                _ => (it.source.clone(), it.version.clone()),
            };
        // Scanners know Red Hat by another name than os-release has.
        let kind = format!("{}/{}", it.kind, if id == "rhel" { "redhat" } else { &id });
        Package {
            name: it.name.clone(),
            version: with_epoch(&it.version),
            url: purl(&kind, &it.name, &it.version, &qualifiers.map(|(key, value)| (key, value.as_str()))),
            licences: Vec::from_iter(it.licence.clone()),
            source: Some(source).filter(|(name, _)| !name.is_empty()),
            ..Package::default()
        }
    });
    let python = contents.python.keys().map(|(name, version)| {
        let mut pins =
            lock.iter().flat_map(|lock| &lock.pip).flat_map(|plan| &plan.packages).filter(|pin| !pin.file.is_empty());
        let sha256 = pins.find(|pin| pin.name == *name && pin.version.to_string() == *version).map(|pin| pin.sha256);
        Package {
            name: name.to_string(),
            version: version.clone(),
            url: purl("pypi", name.as_ref(), version, &[]),
            sha256,
            licences: stated("pypi", name.as_ref(), version),
            ..Package::default()
        }
    });
    let conda = contents.conda.keys().map(|[name, version, build]| {
        let mut pins = lock.iter().flat_map(|lock| &lock.conda).flat_map(|plan| &plan.packages);
        let pin = pins.find(|pin| [&pin.name, &pin.version, &pin.build] == [name, version, build]);
        let (channel, subdir) = pin.map(|pin| (pin.channel.as_str(), pin.subdir.as_str())).unwrap_or_default();
        let url = purl("conda", name, version, &[("build", build), ("channel", channel), ("subdir", subdir)]);
        let (sha256, licences) = (pin.map(|pin| pin.sha256), stated("conda", name, version));
        Package { name: name.clone(), version: version.clone(), url, sha256, licences, ..Package::default() }
    });
    let sources = lock.iter().flat_map(|lock| &lock.sources).map(|(name, pin)| {
        let (name, version) = (name.to_string(), pin.commit.clone().unwrap_or_default());
        let places = [pin.url.as_ref().map(ToString::to_string), pin.git.as_ref().map(|git| format!("git+{git}"))]
            .map(Option::unwrap_or_default);
        let url = purl("generic", &name, &version, &[("download_url", &places[0]), ("vcs_url", &places[1])]);
        Package { name, version, url, sha256: pin.url.as_ref().and(pin.sha256), ..Package::default() }
    });
    let models = lock.iter().flat_map(|lock| lock.all_models()).map(|(_, pin)| Package {
        name: pin.repo.to_string(),
        version: pin.commit.to_string(),
        url: purl_of_model(pin),
        licences: pin.license.clone(),
        is_model: true,
        ..Package::default()
    });
    // CycloneDX refers to each by its URL.
    let mut seen = BTreeSet::new();
    debs.chain(others)
        .chain(conda)
        .chain(python)
        .chain(sources)
        .chain(models)
        .filter(|it| seen.insert(it.url.clone()))
        .collect()
}

impl Format {
    pub fn media_type(self) -> &'static str {
        match self {
            Self::Spdx => "application/spdx+json",
            Self::Cyclonedx => "application/vnd.cyclonedx+json",
        }
    }

    pub fn write(self, digest: &Digest, contents: &Contents) -> Value {
        let name = contents.lock.as_ref().map_or("image".to_owned(), |lock| lock.name());
        let image = Package {
            url: purl("oci", name.rsplit('/').next().unwrap_or_default(), &digest.to_string(), &[]),
            name,
            version: digest.to_string(),
            sha256: Some(*digest),
            ..Package::default()
        };
        match self {
            Self::Spdx => spdx(&image, &packages(contents), contents.system.as_ref()),
            Self::Cyclonedx => cyclonedx(&image, &packages(contents), contents.system.as_ref()),
        }
    }
}

/// What all of `parts` say together.
fn conjunction(parts: &[String]) -> String {
    let enclosed =
        |part: &String| if parts.len() > 1 && part.contains(' ') { format!("({part})") } else { part.clone() };
    text::join(parts.iter().map(enclosed), " AND ")
}

/// The ID under which SPDX has a licence that is not on its list.
fn reference(stated: &str) -> String {
    // Scanners show it, so it keeps the words. The hash keeps apart names that differ only in other signs.
    let words = stated.split(|c: char| !c.is_ascii_alphanumeric() && c != '.').filter(|word| !word.is_empty());
    format!("LicenseRef-{}", text::join(words.chain([&Digest::of(stated).hex()[..6]]), "-"))
}

fn spdx(image: &Package, packages: &[Package], system: Option<&(String, String)>) -> Value {
    let id = |number: usize| format!("SPDXRef-Package-{number}");
    let describe = |(number, package): (usize, &Package)| {
        let licences = package.licences.iter().map(|it| licence::expression(it).unwrap_or_else(|| reference(it)));
        let licence = Some(conjunction(&Vec::from_iter(licences))).filter(|all| !all.is_empty());
        let mut entry = json!({
            "SPDXID": id(number), "name": package.name, "versionInfo": package.version, "downloadLocation": "NOASSERTION", "filesAnalyzed": false,
            "primaryPackagePurpose": if number == 0 { "CONTAINER" } else if package.is_model { "OTHER" } else { "LIBRARY" },
            "licenseDeclared": licence.as_deref().unwrap_or("NOASSERTION"),
            "checksums": package.sha256.iter().map(|digest| json!({"algorithm": "SHA256", "checksumValue": digest.hex()})).collect::<Value>(),
            "externalRefs": [{"referenceCategory": "PACKAGE-MANAGER", "referenceType": "purl", "referenceLocator": package.url}],
        });
        if let Some((name, version)) = &package.source {
            entry["sourceInfo"] = format!("built package from: {name} {version}").into();
        }
        entry
    };
    let mut entries: Vec<_> = std::iter::once(image).chain(packages).enumerate().map(describe).collect();
    // Scanners know it by the start of its ID.
    entries.extend(system.map(|(name, version)| json!({
        "SPDXID": "SPDXRef-OperatingSystem-0", "name": name, "versionInfo": version, "downloadLocation": "NOASSERTION",
        "filesAnalyzed": false, "primaryPackagePurpose": "OPERATING_SYSTEM",
    })));
    let relation = |(number, entry): (usize, &Value)| {
        let (from, kind) = if number == 0 { ("SPDXRef-DOCUMENT".into(), "DESCRIBES") } else { (id(0), "CONTAINS") };
        json!({"spdxElementId": from, "relationshipType": kind, "relatedSpdxElement": entry["SPDXID"]})
    };
    let unlisted = packages.iter().flat_map(|package| &package.licences).filter(|it| licence::expression(it).is_none());
    let unlisted = BTreeSet::from_iter(unlisted).into_iter();
    json!({
        "spdxVersion": "SPDX-2.3", "dataLicense": "CC0-1.0", "SPDXID": "SPDXRef-DOCUMENT", "name": image.name,
        "documentNamespace": format!("urn:mlimg:spdx:{}", image.version), "creationInfo": {"created": CREATED, "creators": ["Tool: mlimg"]},
        "relationships": entries.iter().enumerate().map(relation).collect::<Value>(),
        "packages": entries,
        "hasExtractedLicensingInfos": unlisted.map(|it| json!({"licenseId": reference(it), "name": it, "extractedText": it})).collect::<Value>(),
    })
}

/// Trivy joins these again, and takes the version for one without an epoch.
fn source_for_trivy((name, version): &(String, String)) -> Value {
    let (epoch, version) = version.split_once(':').unwrap_or(("", version));
    let (version, release) = version.rsplit_once('-').unwrap_or((version, ""));
    let parts = [("Name", name.as_str()), ("Epoch", epoch), ("Version", version), ("Release", release)].into_iter();
    let property = |(key, value)| json!({"name": format!("aquasecurity:trivy:Src{key}"), "value": value});
    parts.filter(|(_, value)| !value.is_empty()).map(property).collect()
}

fn cyclonedx(image: &Package, packages: &[Package], system: Option<&(String, String)>) -> Value {
    let describe = |kind: &str, package: &Package| {
        let hashes: Value =
            package.sha256.iter().map(|digest| json!({"alg": "SHA-256", "content": digest.hex()})).collect();
        let mut entry = json!({"type": kind, "bom-ref": package.url, "name": package.name, "version": package.version, "purl": package.url, "hashes": hashes});
        // It takes one expression, or any number of names.
        entry["licenses"] = match package.licences.iter().map(|it| licence::expression(it)).collect::<Option<Vec<_>>>()
        {
            Some(all) if !all.is_empty() => json!([{"expression": conjunction(&all)}]),
            _ => package.licences.iter().map(|name| json!({"license": {"name": name}})).collect(),
        };
        package.source.iter().for_each(|source| entry["properties"] = source_for_trivy(source));
        entry
    };
    let system = system.map(
        |(name, version)| json!({"type": "operating-system", "bom-ref": "system", "name": name, "version": version}),
    );
    let packages =
        packages.iter().map(|it| describe(if it.is_model { "machine-learning-model" } else { "library" }, it));
    json!({
        "bomFormat": "CycloneDX", "specVersion": "1.6", "version": 1,
        "metadata": {"component": describe("container", image), "tools": {"components": [{"type": "application", "name": "mlimg"}]}},
        "components": system.into_iter().chain(packages).collect::<Value>(),
    })
}
