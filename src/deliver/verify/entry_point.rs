//! Starts checks through the image's entry point, as `run` does. NGC's sets up CUDA's forward compatibility.

use std::io::Write;
use std::time::Duration;

use anyhow::Result;

use super::report;
use crate::machine::sandbox::Output;
use crate::report::Finding;
use crate::text;

/// Ends what the entry point itself prints, such as a banner.
const MARK: &str = "mlimg: the check starts";
/// An entry point that has not started its arguments by then is taken never to do so.
const PATIENCE: Duration = Duration::from_secs(60);
/// Programs whose purpose is to start their arguments.
const LAUNCHERS: &str = "catatonit conda docker-init dumb-init env gosu mamba micromamba pixi poetry su-exec tini \
    tini-static uv";
/// Succeeds if one of its arguments is a script that uses its own arguments, or is the text of one.
const USES_ARGUMENTS: &str = r#"for word; do
    case $word in *'$@'* | *'${@'*) exit 0 ;; esac
    file=$word; [ -f "$file" ] || file=$(command -v -- "$word") || continue
    [ -f "$file" ] && grep -IqsE '[$][{]?@' -- "$file" && exit 0
done; exit 1"#;

#[derive(Default)]
pub struct EntryPoint(Vec<String>);

impl EntryPoint {
    /// Becomes `words` if those start their arguments.
    /// A server or a training job is never started to find out.
    pub fn adopt(&mut self, words: &[String], run: impl Fn(&[String], Duration) -> Result<Output>) -> Result<Finding> {
        let (shown, shell) = (words.join(" "), |script: &str| ["/bin/sh", "-c", script, "sh"].map(str::to_owned));
        if !is_launcher(words) && !run(&[&shell(USES_ARGUMENTS), words].concat(), PATIENCE)?.succeeded() {
            let reason = format!("`{shown}` is a program of its own, so the checks do not go through it");
            return Ok(Finding::not_run(reason));
        }
        let candidate = Self(words.to_vec());
        let output = candidate.run(&shell("echo 'two words'"), |command| run(command, PATIENCE))?;
        if output.succeeded() && output.text()?.starts_with("two words\n") {
            *self = candidate;
            return Ok(Finding::passed(format!("the checks start through `{shown}`")));
        }
        // It may wait for a service or a secret that only its deployment has.
        let said = text::tail(&report::finding(&output)?.log, 5);
        let reason =
            format!("`{shown}` did not start the command given to it, so the checks do not go through it\n{said}");
        Ok(Finding::not_run(reason.trim_end()))
    }

    pub fn is_adopted(&self) -> bool {
        !self.0.is_empty()
    }

    /// The output of `command` alone. It fails if the entry point never started it.
    pub fn run(&self, command: &[String], run: impl FnOnce(&[String]) -> Result<Output>) -> Result<Output> {
        if self.0.is_empty() {
            return run(command);
        }
        let marked = format!(r#"echo '{MARK}'; echo '{MARK}' >&2; exec "$@""#);
        let mut output = run(&[&self.0, &["/bin/sh", "-c", &marked, "sh"].map(str::to_owned)[..], command].concat())?;
        let line = format!("{MARK}\n");
        let Some(own) = output.text()?.split_once(&line).map(|(_, own)| own.to_owned()) else {
            output.stderr += "\nthe image's entry point did not start the check";
            return Ok(Output { code: output.code.map(|code| code.max(1)), ..output });
        };
        fs_err::File::create(output.stdout.path())?.write_all(own.as_bytes())?;
        output.stderr = output.stderr.rsplit(&line).next().unwrap_or_default().to_owned();
        Ok(output)
    }
}

/// Whether `words` are a launcher and its options, with no program for it to start.
fn is_launcher(words: &[String]) -> bool {
    let is_known =
        |word: &str| word.rsplit('/').next().is_some_and(|name| LAUNCHERS.split(' ').any(|known| known == name));
    let is_option = |pair: &[String]| {
        let (before, word) = (pair[0].as_str(), pair[1].as_str());
        let is_value = ["-n", "--name", "-p", "--prefix", "-e", "--environment"].contains(&before)
            || before.ends_with("gosu")
            || before.ends_with("su-exec");
        is_known(word) || word.starts_with('-') || word.contains('=') || word == "run" || is_value
    };
    words.first().is_some_and(|first| is_known(first)) && words.windows(2).all(is_option)
}

#[test]
fn a_launcher_with_a_program_is_that_program() {
    let is = |line: &str| is_launcher(&shlex::split(line).unwrap());
    assert!(
        is("/usr/bin/tini -g --")
            && is("conda run --no-capture-output -n ml")
            && is("tini -- gosu app")
            && is("env A=1")
    );
    assert!(!is("tini -- python serve.py") && !is("uv run serve") && !is("vllm serve") && !is(""));
}
