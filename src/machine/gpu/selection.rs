//! Which of the machine's GPUs to use.

use std::collections::BTreeMap;
use std::process::Command;

use anyhow::{Result, bail};

use crate::report::Problem;

const VISIBLE: &str = "CUDA_VISIBLE_DEVICES";
const ORDER: &str = "CUDA_DEVICE_ORDER";

#[derive(Debug, Clone, PartialEq)]
pub enum Selection {
    All,
    /// Indexes as `nvidia-smi` has them, or UUIDs.
    Named(Vec<String>),
    /// Those that a scheduler has granted, which may be numbered among the job's own.
    Granted(Vec<String>),
}

impl Selection {
    /// By `--gpu` and `--gpus`; `None` if neither asks for any.
    pub fn asked(all: bool, named: &[String]) -> Result<Option<Self>> {
        (all || !named.is_empty()).then(|| Self::new(named)).transpose()
    }

    /// `named` is `--gpus`.
    pub fn new(named: &[String]) -> Result<Self> {
        Self::within(named, std::env::var(VISIBLE).ok().as_deref())
    }

    fn within(named: &[String], granted: Option<&str>) -> Result<Self> {
        let named = if named == ["all"] { &[] } else { named };
        if let Some(odd) = named
            .iter()
            .find(|name| name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || "-:/".contains(c)))
        {
            bail!(Problem::usage(format!("`{odd}` is not a GPU's index or UUID")));
        }
        let Some(granted) = granted else {
            return Ok(if named.is_empty() { Self::All } else { Self::Named(named.to_vec()) });
        };
        let all: Vec<_> = granted
            .split(',')
            .map(str::trim)
            .take_while(|name| !matches!(*name, "" | "-1" | "NoDevFiles"))
            .map(str::to_owned)
            .collect();
        if all.is_empty() {
            bail!(
                Problem::machine(format!("{VISIBLE} is `{granted}`, which hides every GPU"))
                    .hint("ask your scheduler for GPUs, or unset it")
            );
        }
        // Numbered as CUDA would number them, so that no GPU of another job is touched.
        let choose = |name: &String| {
            let chosen =
                name.parse::<usize>().map_or_else(|_| all.iter().find(|other| *other == name), |index| all.get(index));
            chosen.cloned().ok_or_else(|| {
                Problem::usage(format!("there is no GPU {name} among the {} of {VISIBLE}={granted}", all.len()))
            })
        };
        Ok(Self::Granted(if named.is_empty() {
            all.clone()
        } else {
            named.iter().map(choose).collect::<Result<_, _>>()?
        }))
    }

    /// The same GPUs for a daemon. That is outside the job, where a scheduler's numbers mean others.
    pub fn outside(&self) -> Self {
        let Self::Granted(names) = self else { return self.clone() };
        let listing = Command::new("nvidia-smi")
            .args(["--query-gpu=uuid", "--format=csv,noheader"])
            .output()
            .ok()
            .filter(|output| output.status.success());
        let listing = String::from_utf8(listing.map(|output| output.stdout).unwrap_or_default()).unwrap_or_default();
        let uuid =
            |name: &String| name.parse().ok().and_then(|index| listing.lines().nth(index)).unwrap_or(name).to_owned();
        Self::Named(names.iter().map(uuid).collect())
    }

    /// For a runtime that hands out devices itself. `None` is all.
    pub fn devices(&self) -> Option<&[String]> {
        match self {
            Self::All => None,
            Self::Named(names) | Self::Granted(names) => Some(names),
        }
    }

    /// For a process that can reach all the GPUs that this one can.
    pub fn variables(&self) -> BTreeMap<String, String> {
        let order =
            if matches!(self, Self::Named(_)) { Some("PCI_BUS_ID".to_owned()) } else { std::env::var(ORDER).ok() };
        [(VISIBLE, self.devices().map(|names| names.join(","))), (ORDER, order)]
            .into_iter()
            .filter_map(|(name, value)| Some((name.to_owned(), value?)))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn named_gpus_stay_within_what_the_scheduler_granted() {
        let list = |text: &str| text.split_terminator(',').map(str::to_owned).collect::<Vec<_>>();
        let choose = |named, granted| Selection::within(&list(named), granted).ok();
        assert_eq!(choose("all", None), Some(Selection::All));
        assert_eq!(choose("0,1", None), Some(Selection::Named(list("0,1"))));
        assert_eq!(choose("", Some("4,5")), Some(Selection::Granted(list("4,5"))));
        assert_eq!(choose("1", Some("4,5")), Some(Selection::Granted(list("5"))));
        assert_eq!(
            [choose("2", Some("4,5")), choose("", Some("")), choose("", Some("-1")), choose("a b", None)],
            [None, None, None, None]
        );
    }
}
