//! What the files of both kinds of lock share.

use std::io::Write;
use std::path::Path;

use anyhow::{Result, bail};
use serde::Deserialize;

use super::logins;
use crate::format::Format;
use crate::platform::files;
use crate::report::Problem;
use crate::text;

pub fn damaged(problem: Problem) -> Problem {
    problem.hint("restore the lock from version control, or delete it and run `mlimg lock`")
}

/// Its keys, if this mlimg knows its version and it has no login.
pub fn checked(origin: &str, content: &str) -> Result<toml::Table> {
    #[derive(Deserialize)]
    struct Numbers {
        version: u32,
        format: u32,
    }
    // First, so that a lock from the future is not reported key by key.
    let Numbers { version, format } = text::parse_toml(origin, content).map_err(damaged)?;
    if version != format || Format::numbered(format).is_none() {
        let newest = Format::NEWEST.number;
        let message = format!("{origin} has version {version} and format {format}; this mlimg knows 1 to {newest}");
        bail!(Problem::usage(message).hint("use a newer mlimg"));
    }
    let table = text::parse_toml(origin, content)?;
    logins::refuse(origin, &table).map_err(damaged)?;
    Ok(table)
}

/// `subject` is the kind of file that it is the lock of.
pub fn write(path: &Path, subject: &str, keys: &str) -> Result<()> {
    logins::refuse_tokens(&keys.parse()?)?;
    files::write_atomically(path, |file| {
        write!(file, "# Written by `mlimg lock`. Edit the {subject}, not this file.\n{keys}")?;
        if file.metadata()?.is_file() {
            file.sync_all()?;
        }
        Ok(())
    })
}
