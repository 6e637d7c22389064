//! The instructions that set something of the image's config.

use anyhow::{Context, Result, bail, ensure};

use super::scope::Scope;
use super::syntax::{self, Instruction};

use crate::documents::manifest::{Healthcheck, Port, Probe};
use crate::inputs::transfer::Transfer;

impl Scope {
    pub fn set(&mut self, at: &Instruction) -> Result<()> {
        if at.keyword == "HEALTHCHECK" {
            return healthcheck(at).map(|check| self.settings.healthcheck = Some(check));
        }
        at.allow_flags(&[])?;
        match at.keyword.as_str() {
            "ENV" | "LABEL" => self.set_pairs(at)?,
            "MAINTAINER" => drop(self.settings.labels.insert("maintainer".into(), at.rest.clone())),
            "USER" => self.settings.user = Some(self.expand(at, &at.rest)?),
            "STOPSIGNAL" => self.settings.stop_signal = Some(self.expand(at, &at.rest)?.parse()?),
            "SHELL" => {
                self.settings.shell =
                    Some(at.json().filter(|words| !words.is_empty()).context("SHELL takes a JSON list")?)
            }
            "CMD" => {
                self.settings.cmd = Some(self.command(at));
                self.has_own_cmd = true;
            }
            "ENTRYPOINT" => {
                self.settings.entrypoint = Some(self.command(at));
                self.settings.cmd.take_if(|_| !self.has_own_cmd);
            }
            "WORKDIR" => {
                let to = self.absolute(&self.expand(at, &at.rest)?);
                let to = if to == "/" { &to } else { to.trim_end_matches('/') };
                self.settings.workdir = Some(to.parse()?);
                let owner = self.user();
                self.add_copy(at, Transfer { to: to.into(), owner, ..Transfer::default() })?;
            }
            "VOLUME" => {
                for word in at.json().unwrap_or_else(|| at.words()) {
                    let volume = self.expand(at, &word)?;
                    self.settings.volumes.get_or_insert_default().insert(volume);
                }
            }
            "EXPOSE" => {
                for word in self.expand(at, &at.rest)?.split_whitespace() {
                    self.settings.ports.extend(ports(word).with_context(|| format!("`{word}` is not a port"))?);
                }
            }
            "ONBUILD" => {
                let is_allowed =
                    |inner: &Instruction| !["ONBUILD", "FROM", "MAINTAINER"].contains(&inner.keyword.as_str());
                ensure!(syntax::parse(&at.whole())?.iter().all(is_allowed), "ONBUILD cannot take that instruction");
                self.settings.on_build.push(at.whole());
            }
            other => bail!("`{other}` is no instruction"),
        }
        Ok(())
    }

    fn command(&self, at: &Instruction) -> Vec<String> {
        at.json().unwrap_or_else(|| [self.shell(), vec![at.rest.clone()]].concat())
    }

    /// `A=1 B=2`, or the older `A 1`. All are expanded with the values from before the line.
    fn set_pairs(&mut self, at: &Instruction) -> Result<()> {
        let words = at.words();
        let written = match at.rest.split_once(char::is_whitespace) {
            Some((name, value)) if !words[0].contains('=') => Some(vec![(name, value.trim_start())]),
            _ => words.iter().map(|word| word.split_once('=')).collect(),
        };
        let written = written.with_context(|| format!("{} takes NAME=VALUE", at.keyword))?;
        let pairs = written.into_iter().map(|(name, value)| Ok((self.expand(at, name)?, self.expand(at, value)?)));
        for (name, value) in pairs.collect::<Result<Vec<_>>>()? {
            if at.keyword == "ENV" {
                self.later_arguments.remove(&name);
                self.settings.env.insert(name.parse()?, value);
            } else {
                self.settings.labels.insert(name, value);
            }
        }
        Ok(())
    }
}

fn ports(word: &str) -> Option<Vec<Port>> {
    let (range, protocol) = word.split_once('/').unwrap_or((word, "tcp"));
    let range = range.rsplit(':').next()?;
    let (first, last) = range.split_once('-').unwrap_or((range, range));
    let port = |number: u16| toml::Value::from(format!("{number}/{protocol}")).try_into().ok();
    (first.parse().ok()?..=last.parse().ok()?).map(port).collect::<Option<Vec<_>>>().filter(|all| !all.is_empty())
}

fn healthcheck(at: &Instruction) -> Result<Healthcheck> {
    at.allow_flags(&["interval", "timeout", "start-period", "start-interval", "retries"])?;
    let (kind, rest) = at.rest.split_once(char::is_whitespace).unwrap_or((&at.rest, ""));
    let command = match (kind.to_uppercase().as_str(), rest.trim()) {
        ("NONE", "") => Probe::Words(Vec::new()),
        ("CMD", rest) if !rest.is_empty() => serde_json::from_str(rest).map_or(Probe::Line(rest.into()), Probe::Words),
        _ => bail!("HEALTHCHECK takes NONE, or CMD and a command"),
    };
    // Zero means the default.
    let flag = |name| {
        at.flag(name).filter(|value| value.contains(|c: char| ('1'..='9').contains(&c)) || !value.starts_with('0'))
    };
    let time = |name| flag(name).map(str::parse).transpose().map_err(anyhow::Error::msg);
    Ok(Healthcheck {
        command,
        interval: time("interval")?,
        timeout: time("timeout")?,
        start_period: time("start-period")?,
        start_interval: time("start-interval")?,
        retries: flag("retries").map(str::parse).transpose().context("--retries takes a number")?,
    })
}
