//! An image's packages as SPDX 2.3 and CycloneDX 1.6. The same image gives the same bytes.

use packageurl::PackageUrl;
use serde_json::{Value, json};

use crate::image::CREATED;
use crate::installed::Contents;
use crate::store::Digest;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Format {
    Spdx,
    Cyclonedx,
}

struct Package {
    name: String,
    version: String,
    url: String,
    sha256: Option<Digest>,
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

fn packages(contents: &Contents) -> Vec<Package> {
    let (id, release) = contents.system.clone().unwrap_or(("debian".into(), String::new()));
    let (lock, distro) =
        (contents.lock.as_ref(), if release.is_empty() { String::new() } else { format!("{id}-{release}") });
    let debs = contents.debs.iter().map(|(name, deb)| {
        let name = name.split(':').next().unwrap_or_default();
        let mut pins =
            lock.iter().flat_map(|lock| lock.base.bootstrap.iter().chain(&lock.apt)).flat_map(|plan| &plan.packages);
        let qualifiers = [
            ("arch", deb.architecture.as_str()),
            ("distro", &distro),
            ("upstream", deb.source.as_deref().unwrap_or_default()),
        ];
        Package {
            name: name.into(),
            version: deb.version.clone(),
            url: purl(&format!("deb/{id}"), name, &deb.version, &qualifiers),
            sha256: pins.find(|pin| pin.name == name && pin.version == deb.version).map(|pin| pin.sha256),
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
        }
    });
    let conda = contents.conda.keys().map(|[name, version, build]| {
        let mut pins = lock.iter().flat_map(|lock| &lock.conda).flat_map(|plan| &plan.packages);
        let pin = pins.find(|pin| [&pin.name, &pin.version, &pin.build] == [name, version, build]);
        let (channel, subdir) = pin.map(|pin| (pin.channel.as_str(), pin.subdir.as_str())).unwrap_or_default();
        let url = purl("conda", name, version, &[("build", build), ("channel", channel), ("subdir", subdir)]);
        Package { name: name.clone(), version: version.clone(), url, sha256: pin.map(|pin| pin.sha256) }
    });
    let sources = lock.iter().flat_map(|lock| &lock.sources).map(|(name, pin)| {
        let (name, version) = (name.to_string(), pin.commit.clone().unwrap_or_default());
        let places = [pin.url.as_ref().map(ToString::to_string), pin.git.as_ref().map(|git| format!("git+{git}"))]
            .map(Option::unwrap_or_default);
        let url = purl("generic", &name, &version, &[("download_url", &places[0]), ("vcs_url", &places[1])]);
        Package { name, version, url, sha256: pin.url.as_ref().and(pin.sha256) }
    });
    debs.chain(conda).chain(python).chain(sources).collect()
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
        };
        match self {
            Self::Spdx => spdx(&image, &packages(contents)),
            Self::Cyclonedx => cyclonedx(&image, &packages(contents), contents.system.as_ref()),
        }
    }
}

fn spdx(image: &Package, packages: &[Package]) -> Value {
    let id = |number: usize| format!("SPDXRef-Package-{number}");
    let describe = |(number, package): (usize, &Package)| {
        json!({
            "SPDXID": id(number), "name": package.name, "versionInfo": package.version, "downloadLocation": "NOASSERTION", "filesAnalyzed": false,
            "primaryPackagePurpose": if number == 0 { "CONTAINER" } else { "LIBRARY" },
            "checksums": package.sha256.iter().map(|digest| json!({"algorithm": "SHA256", "checksumValue": digest.hex()})).collect::<Value>(),
            "externalRefs": [{"referenceCategory": "PACKAGE-MANAGER", "referenceType": "purl", "referenceLocator": package.url}],
        })
    };
    let relation = |number: usize| {
        let (from, kind) = if number == 0 { ("SPDXRef-DOCUMENT".into(), "DESCRIBES") } else { (id(0), "CONTAINS") };
        json!({"spdxElementId": from, "relationshipType": kind, "relatedSpdxElement": id(number)})
    };
    json!({
        "spdxVersion": "SPDX-2.3", "dataLicense": "CC0-1.0", "SPDXID": "SPDXRef-DOCUMENT", "name": image.name,
        "documentNamespace": format!("urn:mlimg:spdx:{}", image.version), "creationInfo": {"created": CREATED, "creators": ["Tool: mlimg"]},
        "packages": std::iter::once(image).chain(packages).enumerate().map(describe).collect::<Value>(),
        "relationships": (0..=packages.len()).map(relation).collect::<Value>(),
    })
}

fn cyclonedx(image: &Package, packages: &[Package], system: Option<&(String, String)>) -> Value {
    let describe = |kind: &str, package: &Package| {
        let hashes: Value =
            package.sha256.iter().map(|digest| json!({"alg": "SHA-256", "content": digest.hex()})).collect();
        json!({"type": kind, "bom-ref": package.url, "name": package.name, "version": package.version, "purl": package.url, "hashes": hashes})
    };
    let system = system.map(|(name, version)| json!({"type": "operating-system", "name": name, "version": version}));
    json!({
        "bomFormat": "CycloneDX", "specVersion": "1.6", "version": 1,
        "metadata": {"component": describe("container", image), "tools": {"components": [{"type": "application", "name": "mlimg"}]}},
        "components": system.into_iter().chain(packages.iter().map(|package| describe("library", package))).collect::<Value>(),
    })
}
