//! `RUN`: each command becomes its manifest form if it has one, and the others a step.

use std::collections::BTreeMap;

use anyhow::Result;

use super::draft::{Step, User};
use super::options::Options;
use super::shell::{self, Dialect};
use super::stage::Stage;
use super::{downloads, packages, secrets};

const CACHES: &[&str] = &["/var/lib/apt/lists", "/var/cache/apt", "/root/.cache"];
/// Programs, and their first arguments, that mostly need a network.
const ONLINE: &str = "curl, wget, git clone, git fetch, git pull, git submodule, apt, apt-get, apt-key, \
    add-apt-repository, pip, pip3, uv, poetry, conda, mamba, micromamba, npm, cargo, yum, dnf, apk";

pub fn run(stage: &mut Stage, script: &str) -> Result<()> {
    let (first, workdir) = (stage.line, stage.folder.clone());
    let (mut lines, mut last_work, mut locals) = (Vec::new(), None, BTreeMap::new());
    // After a command that may have changed the folder or the variables unseen, the rest is left as it is.
    let mut is_lost = false;
    for command in shell::commands(script)? {
        stage.line = first + command.row;
        let lookup = |name: &str| {
            locals
                .get(name)
                .cloned()
                .unwrap_or_else(|| stage.variable(name))
                .filter(|value: &String| !value.contains("${") || stage.has_secret(value))
        };
        let quiet = ["2>&1", "> /dev/null", ">/dev/null"]
            .iter()
            .fold(command.text, |text, end| text.trim_end_matches(end).trim_end());
        let words = shell::words(quiet, Dialect::Shell, &lookup).filter(|_| !is_lost);
        let is_writable = |word: &String| !stage.has_secret(word) || secrets::has_variables_only_in_a_login(word);
        let words = words.filter(|words| words.iter().all(is_writable)).unwrap_or_default();
        let is_setting = |word: &&String| word.contains('=') || ["sudo", "env", "export"].contains(&word.as_str());
        let (settings, words) = words.split_at(words.iter().take_while(is_setting).count());
        match words.split_first().map(|(program, rest)| (program.rsplit('/').next().unwrap_or_default(), rest)) {
            None if !settings.is_empty() => {
                locals.extend(
                    settings
                        .iter()
                        .filter_map(|word| word.split_once('='))
                        .map(|(name, value)| (name.to_owned(), Some(value.to_owned()))),
                );
            }
            Some(("cd", [folder])) if folder != "-" => stage.folder = stage.absolute(folder),
            Some(("set", _)) => {}
            Some((program, rest)) if carry_over(stage, program, rest).is_some() => {
                for setting in
                    settings.iter().filter(|word| word.contains('=') && !word.starts_with("DEBIAN_FRONTEND="))
                {
                    stage.note(format!(
                        "{} is left out; a source build takes `env` in [pip.build.NAME]",
                        setting.split('=').next().unwrap_or_default()
                    ));
                }
                continue;
            }
            _ => {
                let start = command.text.trim_start_matches("export ");
                locals.extend(start.split_once('=').map(|(name, _)| (name.to_owned(), None)));
                is_lost |= ["cd ", "pushd ", "popd"].iter().any(|mover| start.starts_with(mover));
                last_work = Some(stage.line);
                warn_of_step(stage, command.text);
            }
        }
        lines.push(command.text);
    }
    (stage.line, stage.folder) = (first, workdir);
    if let Some(line) = last_work {
        add_step(stage, lines.join("\n"), line);
    }
    Ok(())
}

fn carry_over(stage: &mut Stage, program: &str, rest: &[String]) -> Option<()> {
    let after =
        |start: &[&str]| rest.split_at_checked(start.len()).filter(|(found, _)| *found == start).map(|(_, rest)| rest);
    match program.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.') {
        "apt" | "apt-get" => packages::apt(stage, rest),
        "pip" => packages::pip(stage, rest),
        "python" => packages::pip(stage, after(&["-m", "pip"]).or(after(&["-m", "uv", "pip"]))?),
        "uv" => packages::pip(stage, after(&["pip"])?),
        "git" => downloads::git(stage, rest),
        "wget" => downloads::wget(stage, rest),
        "curl" => downloads::curl(stage, rest),
        "useradd" | "adduser" => add_user(stage, rest),
        "groupadd" | "addgroup" => {
            let options = Options::parse(rest, "-g|--gid", "-r|--system -f|--force -o|--non-unique")?;
            let [name] = &options.operands[..] else { return None };
            stage.group_ids.extend(options.get("-g").and_then(|gid| Some((name.clone(), gid.parse().ok()?))));
            stage.note(format!("the group {name} is made only if [user] has it"));
            Some(())
        }
        "usermod" => {
            let options = Options::parse(rest, "-G|--groups", "-a|--append")?;
            let user = stage.draft.user.as_mut().filter(|user| options.operands == [user.name.clone()])?;
            user.groups.extend(options.get("-G")?.split(',').map(str::to_owned));
            Some(())
        }
        "rm" => {
            let paths = Options::parse(rest, "", "-r|-R -f")?.operands;
            let is_cache = |path: &String| CACHES.iter().any(|cache| stage.absolute(path).starts_with(cache));
            paths.iter().all(is_cache).then(|| stage.needless.extend([stage.line]))
        }
        _ => None,
    }
}

fn add_user(stage: &mut Stage, words: &[String]) -> Option<()> {
    let valued = "-u|--uid -g|--gid|--ingroup -d|--home-dir|--home -s|--shell -G|--groups -c|--comment|--gecos";
    let plain = "-m|--create-home -l|--no-log-init -U|--user-group -o|--non-unique -r|--system -M|--no-create-home -N --disabled-password --quiet";
    let options = Options::parse(words, valued, plain).filter(|_| stage.draft.user.is_none())?;
    let [name] = &options.operands[..] else { return None };
    let group = options.get("-g");
    let gid = group.and_then(|group| group.parse().ok().or(stage.group_ids.get(group).copied()));
    let other = group.filter(|group| gid.is_none() && group != name);
    stage.draft.user = Some(User {
        name: name.clone(),
        uid: options.get("-u").map(str::parse).transpose().ok()?,
        gid,
        home: options.get("-d").map(str::to_owned),
        shell: options.get("-s").map(str::to_owned),
        groups: options.all("-G").flat_map(|groups| groups.split(',')).chain(other).map(str::to_owned).collect(),
    });
    Some(())
}

fn warn_of_step(stage: &mut Stage, text: &str) {
    let words: Vec<_> =
        text.split(|c: char| c.is_whitespace() || "|&;()`\"'".contains(c)).filter(|word| !word.is_empty()).collect();
    let is_run = |program: &&str| {
        let wanted: Vec<_> = program.split(' ').collect();
        words
            .windows(wanted.len())
            .any(|found| found == wanted || (wanted.len() == 1 && found[0].ends_with(&format!("bin/{program}"))))
    };
    if let Some(program) = ONLINE.split(", ").find(is_run) {
        stage.note(format!(
            "`{program}` is left in a step, which has no network; give its inputs as [source.NAME], [apt] or [pip]"
        ));
    }
    if ["git apply", "patch ", "sed -i"].iter().any(|edit| text.starts_with(edit)) && !stage.draft.sources.is_empty() {
        stage.note("[pip] builds from a source without this edit; for that, use `patches` in [source.NAME]");
    }
    if ["git rev-parse", "git describe", "git log", "git cherry-pick", "git checkout"]
        .iter()
        .any(|query| text.contains(query))
    {
        stage.note("a source has no .git; `${source.NAME.commit}` in `env` or `labels` gives its commit");
    }
    if text.contains("/etc/apt/sources.list") {
        stage.note("[apt] does not see a repository that a step adds; write it as [[apt.repository]]");
    }
    if text.contains("-m venv") || words.contains(&"virtualenv") {
        stage.note("[pip] installs before the steps, so not into this environment");
    }
}

fn add_step(stage: &mut Stage, run: String, line: usize) {
    let mut env = stage.arguments.clone();
    env.retain(|name, value| {
        !value.is_empty()
            && !stage.draft.image.env.contains_key(name)
            && !stage.secrets.contains(name)
            && !stage.has_secret(value)
    });
    if stage.user.as_ref().is_some_and(|(user, _)| !["root", "0"].contains(&user.as_str())) {
        stage.note("the step runs as root");
    }
    let (name, workdir) = (format!("line-{}", stage.line), Some(stage.absolute(".")));
    stage.draft.steps.push(Step { name, workdir, run, env, line });
}
