//! What makes the usual programs reach the proxy, trust it, and ask the same each time.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::server::Access;
use super::tape::Mode;
use crate::format::{EPOCH, Format};
use crate::machine::sandbox::{INPUTS, Interception, Job, NAME_SERVER, PROXY_PORT};
use crate::oci::layer::Tree;

const APT_FOLDER: &str = "/etc/apt/apt.conf.d";
/// For the programs that bring their own authorities. No one of these is read by all.
const TRUST: &str = "AWS_CA_BUNDLE CARGO_HTTP_CAINFO CONDA_SSL_VERIFY CURL_CA_BUNDLE GIT_SSL_CAINFO MAMBA_SSL_VERIFY \
                     NODE_EXTRA_CA_CERTS PIP_CERT REQUESTS_CA_BUNDLE SSL_CERT_FILE npm_config_cafile";
/// Debian's and Alpine's, Red Hat's, and SUSE's.
const SYSTEM_BUNDLES: [&str; 6] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/ssl/cert.pem",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "/etc/pki/ca-trust/extracted/openssl/ca-bundle.trust.crt",
    "/etc/ssl/ca-bundle.pem",
];
const SETTINGS: &[(&str, &str)] = &[
    // These requests depend on the day, on random IDs, or on tokens that expire.
    ("DO_NOT_TRACK", "1"),
    ("HF_HUB_DISABLE_TELEMETRY", "1"),
    ("HF_HUB_DISABLE_XET", "1"),
    ("ORT_DISABLE_TELEMETRY", "1"),
    ("PIP_DISABLE_PIP_VERSION_CHECK", "1"),
    ("npm_config_audit", "false"),
    ("npm_config_update_notifier", "false"),
    // A request for the end of a file waits until all of it has been recorded.
    ("PIP_TIMEOUT", "3600"),
    ("UV_HTTP_TIMEOUT", "3600"),
];

fn proxy() -> String {
    format!("http://127.0.0.1:{PROXY_PORT}")
}

fn authority() -> String {
    format!("{INPUTS}/authority.pem")
}

fn variables() -> BTreeMap<String, String> {
    // A clone's logs have the time.
    let times = ["GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"].map(|name| (name, format!("@{EPOCH} +0000")));
    let trust = TRUST.split_whitespace().map(|name| (name, authority()));
    let settings = SETTINGS.iter().map(|(name, value)| (*name, (*value).to_owned()));
    let all = trust.chain(times).chain(settings).chain([("WGETRC", format!("{INPUTS}/wgetrc"))]);
    all.map(|(name, value)| (name.to_owned(), value)).collect()
}

/// `own` are the step's own hosts.
fn proxy_variables(own: &str) -> BTreeMap<String, String> {
    let proxies = ["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"].map(|name| (name, proxy()));
    let others =
        [("no_proxy", own), ("NO_PROXY", own), ("NODE_USE_ENV_PROXY", "1")].map(|(name, value)| (name, value.into()));
    proxies.into_iter().chain(others).map(|(name, value)| (name.to_owned(), value)).collect()
}

impl Access {
    /// `tree` has the files that the job starts with.
    pub fn give_to(&self, job: &mut Job, format: Format, tree: &Tree) {
        job.port = Some(self.port.clone());
        if !format.records_unnoticed {
            job.environment.extend(variables().into_iter().chain(proxy_variables("localhost")));
            return;
        }
        let named = TRUST.split_whitespace().filter_map(|name| job.environment.get(name)).map(String::as_str);
        let mut bundles: Vec<_> = named.chain(SYSTEM_BUNDLES).map(PathBuf::from).collect();
        // Those of certifi and of conda.
        bundles.extend(
            tree.paths_named("cacert.pem")
                .into_iter()
                .filter(|path| ["certifi/cacert.pem", "ssl/cacert.pem"].iter().any(|ending| path.ends_with(ending))),
        );
        job.interception = Some(Interception {
            authority: self.certificate.clone(),
            bundles,
            host_ports: self.host_ports.clone(),
            proxy_variables: proxy_variables("localhost,127.0.0.1"),
        });
        for (name, value) in variables() {
            job.environment.entry(name).or_insert(value);
        }
    }

    /// For [`INPUTS`].
    pub fn files(&self) -> [(&'static str, String); 5] {
        [
            ("cut-releases", self.cut_releases.iter().map(|digest| digest.hex() + "\n").collect()),
            ("is-replay", if self.mode == Mode::Replaying { "yes" } else { "" }.to_owned()),
            ("authority.pem", self.certificate.pem.clone()),
            ("wgetrc", format!("ca_certificate = {}\nhsts = off\n", authority())),
            ("gpgv", include_str!("gpgv.sh").to_owned()),
        ]
    }
}

/// The paths and texts of the files that a recorded step sees in place of the image's.
pub fn settings_files(format: Format, access: &Access, tree: &Tree) -> Vec<(String, String)> {
    let has = |path: &str| tree.find(path).is_some();
    let mut files = Vec::new();
    if format.records_unnoticed && has("etc") {
        files.push(("/etc/resolv.conf".to_owned(), format!("nameserver {NAME_SERVER}\n")));
    }
    if has(APT_FOLDER) {
        let proxy = proxy();
        let proxies = format!("http::Proxy \"{proxy}\"; https::Proxy \"{proxy}\"; ");
        let proxies = if format.records_unnoticed { "" } else { &proxies };
        // A recorded index outlives its week of validity, and its key.
        let mut text =
            format!("Acquire {{ {proxies}https::CaInfo \"{}\"; Check-Valid-Until \"false\"; }};\n", authority());
        if format.records_unnoticed {
            // Only a whole list can be cut.
            text += "Acquire::PDiffs \"false\";\n";
        }
        let has_pinned_lists = access.mode == Mode::Replaying || !access.cut_releases.is_empty();
        if has_pinned_lists && (has("/usr/bin/gpgv") || has("/usr/bin/sqv")) {
            text += &format!("APT::Key::GPGVCommand \"{INPUTS}/gpgv\";\n");
        }
        files.push((format!("{APT_FOLDER}/zz-mlimg"), text));
    }
    files
}
