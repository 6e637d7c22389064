//! What makes the usual programs use the proxy, trust it, and ask the same each time.

use crate::format::EPOCH;
use crate::sandbox::{INPUTS, PROXY_PORT};

pub const APT_FOLDER: &str = "/etc/apt/apt.conf.d";

/// No one of these is read by all programs.
const TRUST: &str = "AWS_CA_BUNDLE CARGO_HTTP_CAINFO CONDA_SSL_VERIFY CURL_CA_BUNDLE GIT_SSL_CAINFO MAMBA_SSL_VERIFY \
    NODE_EXTRA_CA_CERTS PIP_CERT REQUESTS_CA_BUNDLE SSL_CERT_FILE npm_config_cafile";

const SETTINGS: &[(&str, &str)] = &[
    // A step may start a server of its own.
    ("no_proxy", "localhost"),
    ("NO_PROXY", "localhost"),
    ("NODE_USE_ENV_PROXY", "1"),
    // These requests depend on the day, on random IDs, or on tokens that expire.
    ("DO_NOT_TRACK", "1"),
    ("HF_HUB_DISABLE_TELEMETRY", "1"),
    ("HF_HUB_DISABLE_XET", "1"),
    ("ORT_DISABLE_TELEMETRY", "1"),
    ("PIP_DISABLE_PIP_VERSION_CHECK", "1"),
    ("npm_config_audit", "false"),
    ("npm_config_update_notifier", "false"),
    // A second request for a file waits until the first has recorded all of it.
    ("PIP_TIMEOUT", "3600"),
    ("UV_HTTP_TIMEOUT", "3600"),
];

fn proxy() -> String {
    format!("http://127.0.0.1:{PROXY_PORT}")
}

fn authority() -> String {
    format!("{INPUTS}/authority.pem")
}

pub fn variables() -> Vec<(String, String)> {
    let proxies = ["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"].map(|name| (name, proxy()));
    // A clone's logs have the time.
    let times = ["GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"].map(|name| (name, format!("@{EPOCH} +0000")));
    let trust = TRUST.split_whitespace().map(|name| (name, authority()));
    let settings = SETTINGS.iter().map(|(name, value)| (*name, (*value).to_owned()));
    let all = trust.chain(proxies).chain(times).chain(settings).chain([("WGETRC", format!("{INPUTS}/wgetrc"))]);
    all.map(|(name, value)| (name.to_owned(), value)).collect()
}

/// For [`INPUTS`].
pub fn files(pem: &str) -> [(&'static str, String); 2] {
    [("authority.pem", pem.to_owned()), ("wgetrc", format!("ca_certificate = {}\nhsts = off\n", authority()))]
}

/// For a file in [`APT_FOLDER`], as sudo drops the variables. A recorded index outlives its week of validity.
pub fn apt_settings() -> String {
    let (proxy, authority) = (proxy(), authority());
    format!(
        "Acquire {{ http::Proxy \"{proxy}\"; https::Proxy \"{proxy}\"; https::CaInfo \"{authority}\"; \
        Check-Valid-Until \"false\"; }};\n"
    )
}
