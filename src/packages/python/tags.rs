//! The names of wheels and source archives, and which wheels an interpreter takes.

use serde::{Deserialize, Serialize};

use super::{PackageName, Version};

#[derive(Debug, Clone)]
pub struct FileName {
    pub name: PackageName,
    pub version: Version,
    /// A wheel's build number, and its Python, ABI and platform tags.
    wheel: Option<(u64, [String; 3])>,
}

impl FileName {
    pub fn of_source(name: PackageName, version: Version) -> Self {
        Self { name, version, wheel: None }
    }

    pub fn parse(file: &str) -> Option<Self> {
        let Some(stem) = file.strip_suffix(".whl") else {
            let stem = [".tar.gz", ".tgz", ".tar.xz", ".tar.bz2", ".zip"]
                .iter()
                .find_map(|ending| file.strip_suffix(ending))?;
            let mut splits = stem.rmatch_indices('-').map(|(position, _)| (&stem[..position], &stem[position + 1..]));
            // The longest version wins, as in `name-1.0-1`.
            return splits.rfind(|(_, version)| version.parse::<Version>().is_ok()).and_then(|(name, version)| {
                Some(Self { name: name.parse().ok()?, version: version.parse().ok()?, wheel: None })
            });
        };
        let parts: Vec<_> = stem.split('-').collect();
        let [name, version, build @ .., python, abi, platform] = parts.as_slice() else { return None };
        let build = build.first().and_then(|build| build.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok());
        let tags = [python, abi, platform].map(|tag| tag.to_ascii_lowercase());
        Some(Self { name: name.parse().ok()?, version: version.parse().ok()?, wheel: Some((build.unwrap_or(0), tags)) })
    }

    pub fn is_wheel(&self) -> bool {
        self.wheel.is_some()
    }
}

/// What decides which wheels a CPython takes.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Abi {
    pub minor: u32,
    /// `t` without the global interpreter lock.
    pub flags: String,
    pub machine: String,
    pub glibc_minor: u32,
}

impl Abi {
    /// Lower is better, in pip's order; `None` if the file is no wheel or will not run.
    pub fn rank(&self, file: &FileName) -> Option<impl Ord + use<>> {
        let (build, [pythons, abis, platforms]) = file.wheel.as_ref()?;
        let pairs = pythons.split('.').flat_map(|python| abis.split('.').map(move |abi| (python, abi)));
        let interpreter = pairs.filter_map(|(python, abi)| self.interpreter_rank(python, abi)).min()?;
        let platform = platforms.split('.').filter_map(|platform| self.platform_rank(platform)).min()?;
        Some((platform == u32::MAX, interpreter, platform, std::cmp::Reverse(*build)))
    }

    fn interpreter_rank(&self, python: &str, abi: &str) -> Option<(u8, u32)> {
        let age = |minor: &str| self.minor.checked_sub(minor.parse().ok()?);
        match (python.strip_prefix("cp3"), python.strip_prefix("py3"), abi) {
            (Some(minor), _, "abi3") if !self.flags.contains('t') => Some((1, age(minor)?)),
            (Some(minor), _, "none") if age(minor) == Some(0) => Some((2, 0)),
            (Some(minor), _, _) if age(minor) == Some(0) && abi == format!("{python}{}", self.flags) => Some((0, 0)),
            (_, Some(""), "none") => Some((3, 1)),
            (_, Some(minor), "none") => Some((3, 2 * age(minor)?)),
            _ => None,
        }
    }

    fn platform_rank(&self, platform: &str) -> Option<u32> {
        if platform == "any" {
            return Some(u32::MAX);
        }
        let needed = match platform.strip_suffix(&self.machine)?.strip_suffix('_')? {
            "linux" => 0,
            "manylinux1" => 5,
            "manylinux2010" => 12,
            "manylinux2014" => 17,
            other => other.strip_prefix("manylinux_2_")?.parse().ok()?,
        };
        self.glibc_minor.checked_sub(needed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wheels_rank_as_in_pip() {
        let abi = Abi { minor: 11, flags: String::new(), machine: "x86_64".into(), glibc_minor: 36 };
        let rank = |tags: &str| abi.rank(&FileName::parse(&format!("a-1-{tags}.whl")).unwrap());
        let best_first = [
            "cp311-cp311-manylinux_2_28_x86_64",
            "1-cp311-cp311-manylinux2014_x86_64",
            "cp311-cp311-manylinux2014_x86_64",
            "cp311-cp311-linux_x86_64",
            "cp38-abi3-manylinux1_x86_64",
            "py3-none-manylinux1_x86_64",
            "py2.py3-none-any",
        ];
        assert!(best_first.map(|tags| rank(tags).unwrap()).is_sorted_by(|a, b| a < b));
        for tags in [
            "cp312-abi3-linux_x86_64",
            "cp310-cp310-any",
            "py3-none-manylinux_2_39_x86_64",
            "py3-none-musllinux_1_2_x86_64",
        ] {
            assert!(rank(tags).is_none(), "{tags}");
        }
    }

    #[test]
    fn source_archives_may_have_dashes_in_their_names() {
        let file = FileName::parse("nvidia-ammo-0.7.4.tar.gz").unwrap();
        assert_eq!((file.name.as_ref(), file.version.to_string().as_str()), ("nvidia-ammo", "0.7.4"));
    }
}
