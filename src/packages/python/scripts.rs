//! The launchers that a wheel's entry points become.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};

use super::Scheme;

/// Each script's name and text, from an `entry_points.txt`.
pub fn launchers(entry_points: &str, scheme: &Scheme) -> Result<BTreeMap<String, String>> {
    let (mut scripts, mut section) = (BTreeMap::new(), "");
    for line in entry_points.lines().map(str::trim).filter(|line| !line.starts_with(['#', ';'])) {
        if line.starts_with('[') {
            section = line.trim_matches(['[', ']', ' ']);
        } else if matches!(section, "console_scripts" | "gui_scripts") && line.contains('=') {
            scripts.extend([launcher(line, &scheme.executable)?]);
        }
    }
    // pip names its own launchers after the interpreter that it is installed for.
    if let Some(pip) = scripts.get("pip").cloned() {
        scripts.retain(|name, _| !name.starts_with("pip3"));
        let minor = scheme.version.release().get(1).unwrap_or(&0);
        scripts.extend([("pip3".to_owned(), pip.clone()), (format!("pip3.{minor}"), pip)]);
    }
    Ok(scripts)
}

/// The name and the text of the script for `NAME = MODULE:FUNCTION`.
pub fn launcher(line: &str, interpreter: &str) -> Result<(String, String)> {
    let (name, target) = line.split_once('=').unwrap_or_default();
    let (module, function) = target.split('[').next().and_then(|target| target.split_once(':')).unwrap_or_default();
    let (name, module, function) = (name.trim(), module.trim(), function.trim());
    let is_dotted = |text: &str| {
        text.split('.').all(|part| !part.is_empty() && part.chars().all(|c| c.is_alphanumeric() || c == '_'))
    };
    ensure!(is_dotted(module) && is_dotted(function), "the entry point `{line}` is not NAME = MODULE:FUNCTION");
    ensure!(!name.contains('/') && !matches!(name, "" | "." | ".."), "the script's name `{name}` is not a file's name");
    let first = function.split('.').next().unwrap_or(function);
    let text = format!(
        "#!{interpreter}\nimport sys\nfrom {module} import {first}\nif __name__ == '__main__':\n    sys.exit({function}())\n"
    );
    Ok((name.to_owned(), text))
}
