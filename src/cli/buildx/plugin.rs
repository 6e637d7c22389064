//! How Docker's client and Compose call a plug-in.

use std::ffi::OsString;
use std::path::Path;

use clap::Parser;
use serde_json::{Value, json};

use crate::commands::buildx::install::PLUGIN;

/// Callers choose their flags by it. Compose needs 0.17, and from 0.23 on docker/build-push-action asks for a history.
pub const LEVEL: &str = "v0.22.0";

pub enum Call {
    /// The client asks what this is.
    Metadata(Value),
    /// As `mlimg` itself takes them.
    Arguments(Vec<OsString>),
}

/// The client passes on its own flags, before the word `buildx`.
#[derive(Parser)]
#[command(name = "docker", no_binary_name = true)]
struct ClientFlags {
    #[arg(long)]
    config: Option<OsString>,
    #[arg(short, long)]
    context: Option<OsString>,
    #[arg(short = 'H', long)]
    host: Option<OsString>,
    #[arg(short = 'D', long)]
    debug: bool,
    #[arg(short, long)]
    log_level: Option<String>,
}

/// It must be called before any thread starts.
pub fn call() -> Result<Call, clap::Error> {
    let all = Vec::from_iter(std::env::args_os());
    let [program, words @ ..] = &all[..] else { return Ok(Call::Arguments(all)) };
    if Path::new(program).file_name().is_none_or(|name| name != PLUGIN) {
        return Ok(Call::Arguments(all));
    }
    if words == ["docker-cli-plugin-metadata"] {
        let description = concat!("Build images with mlimg ", env!("CARGO_PKG_VERSION"));
        let metadata =
            json!({"SchemaVersion": "0.1.0", "Vendor": "mlimg", "Version": LEVEL, "ShortDescription": description});
        return Ok(Call::Metadata(metadata));
    }
    // Compose starts with the command, and so may have the word `buildx` only as a value.
    let starts_with_a_command =
        words.first().is_none_or(|first| first != "buildx" && !first.as_encoded_bytes().starts_with(b"-"));
    let own = match words.iter().position(|word| word == "buildx").filter(|_| !starts_with_a_command) {
        Some(position) => {
            let flags = ClientFlags::try_parse_from(&words[..position])?;
            let variables =
                [("DOCKER_CONFIG", flags.config), ("DOCKER_CONTEXT", flags.context), ("DOCKER_HOST", flags.host)];
            for (name, value) in variables.into_iter().filter_map(|(name, value)| Some((name, value?))) {
                // SAFETY: there is no other thread yet. The libraries that find logins and engines read only these.
                unsafe { std::env::set_var(name, value) };
            }
            &words[position + 1..]
        }
        None => words,
    };
    Ok(Call::Arguments(["mlimg".into(), "buildx".into()].into_iter().chain(own.iter().cloned()).collect()))
}
