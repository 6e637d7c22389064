//! Checks what the image's user meets first: its command, the scripts on PATH, and `python3`.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;

use super::Verifier;
use crate::documents::order::{self, Part};
use crate::oci::image::Image;
use crate::oci::layer;
use crate::packages::python::Plan;
use crate::report::Finding;
use crate::text;

/// Prints why `$1` cannot be started, or nothing.
const FAULT: &str = r##"fault() {
    case $1 in */*) file=$1 ;; *) file=$(command -v -- "$1") || { echo "is not on PATH"; return; } ;; esac
    case $file in */*) ;; *) return ;; esac
    [ -f "$file" ] || { echo "does not exist"; return; }
    [ -x "$file" ] || { echo "is not executable"; return; }
    [ "$(head -c 2 "$file" 2>/dev/null | tr -d '\0')" != '#!' ] || { IFS= read -r line <"$file"; interpreter "$line"; }
}
interpreter() {
    set -f; set -- ${1#??}; set +f
    [ -f "$1" ] || { echo "needs $1, which the image lacks"; return; }
    [ "${1##*/}" = env ] || return 0
    shift
    for word; do
        case $word in -* | *=*) ;; *) command -v -- "$word" >/dev/null || echo "needs $word, which is not on PATH"; return ;; esac
    done
}
"##;
/// Prints each script on PATH that cannot start, a tab, and why.
const SCRIPTS: &str = r##"printf '%s\n' "$PATH" | tr : '\n' | while IFS= read -r folder; do
    [ -d "$folder" ] && (cd -P "$folder" && grep -sInH -m1 '' "$PWD"/*)
done | while IFS= read -r found; do
    case $found in *':1:#!'*) ;; *) continue ;; esac
    file=${found%%:1:*}
    [ ! -x "$file" ] || { why=$(interpreter "${found#*:1:}"); [ -z "$why" ] || printf '%s\t%s\n' "$file" "$why"; }
done"##;
const REAL_PATH: &str = "import os, sys; print(os.path.realpath(sys.argv[1]))";
const SEARCH_PATH: &str =
    "import os, sys; print(sys.executable, sys.implementation.cache_tag, *map(os.path.realpath, sys.path), sep='\\n')";

impl Verifier<'_> {
    fn script(&self, script: &str, arguments: &[&str]) -> Result<String> {
        let script = format!("{FAULT}{script}\nexit 0");
        let output = self.run(["/bin/sh", "-c", &script, "sh"].into_iter().chain(arguments.iter().copied()))?;
        // A script that was saved on Windows names its interpreter with a carriage return.
        Ok(output.require("the shell")?.text()?.replace('\r', "\\r").trim_end().to_owned())
    }

    /// Nothing is started, as it may be a server or a training job.
    pub(super) fn command(&self, entry_point: &[String], cmd: &[String]) -> Result<Finding> {
        let mut lines = vec![[entry_point, cmd].concat()];
        // An entry point's script may know `serve` as a word of its own.
        let knows = |word: &str| {
            let arguments = [word].into_iter().chain(entry_point.iter().map(String::as_str)).collect::<Vec<_>>();
            self.script(r#"word=$1; shift; for file; do grep -Iswl -F -e "$word" "$(command -v -- "$file" || echo "$file")"; done"#, &arguments)
        };
        if let Some(first) = cmd.first().filter(|first| self.entry_point.is_adopted() && !first.starts_with('-'))
            && knows(first)?.is_empty()
        {
            lines.push(cmd.to_vec());
        }
        lines.extend(lines.clone().iter().filter_map(|line| first_of_shell(line)));
        let mut faults = Vec::new();
        for line in &lines {
            let why = self.script(r#"fault "$1""#, &[&line[0]])?;
            faults.extend((!why.is_empty()).then(|| format!("`{}` {why}", line[0])));
            if let Some(file) = script_of(line) {
                let why =
                    self.script(r#"[ -e "$1" ] || command -v -- "$1" >/dev/null || echo does not exist"#, &[file])?;
                faults.extend((!why.is_empty()).then(|| format!("`{file}` {why}")));
            }
        }
        Ok(Finding::unless(faults, format!("`{}` can be started", lines[0][0]))
            .hint("add the package or [[copy]] that has it, or change `entrypoint` or `cmd` in [image]"))
    }

    /// The real paths of the programs that the image's entry point and command name.
    pub(super) fn started_files(&self, image: &Image) -> Result<BTreeSet<String>> {
        let mut lines = vec![image.entry_point(), image.setting("Cmd")];
        lines.extend(lines.clone().iter().filter_map(|line| first_of_shell(line)));
        let programs: Vec<_> = lines.iter().filter_map(|line| line.first()).map(String::as_str).collect();
        let listing = self.script(r#"for word; do readlink -f -- "$(command -v -- "$word")"; done"#, &programs)?;
        Ok(listing.lines().map(str::to_owned).collect())
    }

    /// Those of the base and of apt's packages only get a warning, as many need a package that is merely suggested.
    pub(super) fn scripts(&self, image: &Image) -> Result<Finding> {
        let listing = self.script(SCRIPTS, &[])?;
        let broken: BTreeSet<_> = listing.lines().filter_map(|line| line.split_once('\t')).collect();
        let mut own = BTreeSet::new();
        if let Some(lock) = self.lock.filter(|_| !broken.is_empty()) {
            let has_apt = order::parts(lock).iter().any(|part| matches!(part, Part::Apt(_)));
            for layer in image.layers.iter().skip(lock.base.layers + usize::from(has_apt)) {
                own.extend(
                    layer::list(self.machine.store, layer)?.into_iter().map(|listed| format!("/{}", listed.path)),
                );
            }
        }
        let (faults, others): (Vec<_>, Vec<_>) = broken.into_iter().partition(|(file, _)| own.contains(*file));
        let said = |found: Vec<(&str, &str)>| Vec::from_iter(found.iter().map(|(file, why)| format!("{file} {why}")));
        let warning =
            (!others.is_empty()).then(|| format!("from the base or apt: {}", text::some_of(&said(others), 2)));
        Ok(Finding::unless(said(faults), "each has its interpreter".into())
            .warning(warning)
            .hint("add the interpreter to [apt], or change the script's first line"))
    }

    pub(super) fn python_on_path(&self, plan: &Plan) -> Result<Finding> {
        let (locked, found) = (&plan.python, self.run(["python3", "-c", SEARCH_PATH])?);
        let (said, site) =
            (found.text()?, self.run([&locked.executable, "-S", "-c", REAL_PATH, &locked.purelib])?.text()?);
        let lines: Vec<_> = said.lines().collect();
        let fault = match lines[..] {
            [program, tag, ref path @ ..] if found.succeeded() => {
                if tag == locked.cache_tag && path.contains(&site.trim_end()) {
                    return Ok(Finding::passed(format!("{program} sees the locked packages")));
                }
                format!(
                    "the first python3 on PATH is {program}, which lacks the packages locked for {}",
                    locked.executable
                )
            }
            _ => {
                return Ok(Finding::not_run(format!(
                    "PATH has no python3 that starts; the packages are for {}",
                    locked.executable
                )));
            }
        };
        let command = self.image.map(|image| [image.entry_point(), image.setting("Cmd")].concat());
        let is_beside = |word: &String| Path::new(word).parent() == Path::new(&locked.executable).parent();
        Ok(match command.is_some_and(|words| words.iter().any(|word| is_beside(word) && !word.ends_with("sh"))) {
            true => Finding::passed("the image's command names the locked one by its path").warning([fault]),
            false => Finding::failed(fault)
                .hint("put its folder first in PATH in [image], or name the other as `python` in [pip]"),
        })
    }
}

/// The first command of `sh -c TEXT`, if it is a plain one.
fn first_of_shell(line: &[String]) -> Option<Vec<String>> {
    let [shell, option, text, ..] = line else { return None };
    let words =
        shlex::split(text.split([';', '&', '|', '\n']).next()?).filter(|_| shell.ends_with("sh") && option == "-c")?;
    let words: Vec<_> = words.into_iter().skip_while(|word| word == "exec").collect();
    let is_plain = |word: &String| word.chars().all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c));
    words.first().is_some_and(|first| is_plain(first) && first != "source").then_some(words)
}

/// The file in `python app.py` or `bash start.sh`.
fn script_of(line: &[String]) -> Option<&str> {
    let file = line[1..].iter().find(|word| *word != "-u").filter(|word| !word.contains(['$', '~', ' ']))?;
    let program = line[0].rsplit('/').next()?;
    ((program.starts_with("python") && file.ends_with(".py")) || (program.ends_with("sh") && file.ends_with(".sh")))
        .then_some(file)
}
