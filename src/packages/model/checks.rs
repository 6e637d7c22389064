//! What `lock` can tell of a model without its weights.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use indicatif::HumanBytes;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::choice::{Kind, Weights, is_index};
use super::pin::Pin;
use crate::report::Problem;
use crate::text;

const LARGEST_HEADER: u64 = 100_000_000;
/// That of GHCR, the lowest of the common registries'.
const LARGEST_LAYER: u64 = 10_000_000_000;

/// Each holds a whole vocabulary.
const TOKENIZERS: &str = "tokenizer.json tokenizer.model spiece.model sentencepiece.bpe.model vocab.json vocab.txt";

fn missed(what: &str, missing: &[impl std::fmt::Display]) -> Result<()> {
    if !missing.is_empty() {
        let problem = Problem::usage(format!("{what} needs {}, which it does not get", text::some_of(missing, 3)));
        bail!(problem.hint("have `include` and `exclude` take all the shards with their index, or none of them"));
    }
    Ok(())
}

/// By the files' names. `chosen` is sorted.
pub fn no_shard_is_missed(offered: &[&str], chosen: &[&str]) -> Result<()> {
    let shards = chosen.iter().filter(|path| !is_index(path));
    let sets: BTreeMap<_, _> =
        shards.filter_map(|path| Some((Weights::of(path).filter(|it| it.is_sharded)?, path))).collect();
    sets.into_iter().try_for_each(|(weights, shard)| {
        let is_missed =
            |path: &&&str| Weights::of(path).as_ref() == Some(&weights) && chosen.binary_search(path).is_err();
        missed(shard, &Vec::from_iter(offered.iter().filter(is_missed)))
    })
}

/// Weights cannot be loaded without the config beside them, nor text without a tokenizer. `offered` lacks what the
/// user has excluded, which is how to say that these come from elsewhere.
pub fn can_be_loaded(offered: &[&str], chosen: &[&str]) -> Result<()> {
    let is_of_a_library = |path: &&&str| Weights::of(path).is_some_and(|it| it.kind != Kind::Other);
    for weights in chosen.iter().filter(is_of_a_library) {
        for (what, names) in [("config", "config.json"), ("tokenizer", TOKENIZERS)] {
            let paths = names.split(' ').map(|name| Path::new(weights).with_file_name(name).display().to_string());
            let paths = Vec::from_iter(paths.filter(|path| offered.contains(&path.as_str())));
            if !paths.is_empty() && paths.iter().all(|path| !chosen.contains(&path.as_str())) {
                let problem = Problem::usage(format!(
                    "`include` takes {weights} without its {what}, {}",
                    text::join(&paths, " or ")
                ));
                bail!(problem.hint("add that to `include`; or, if it is meant to be missing, to `exclude`"));
            }
        }
    }
    Ok(())
}

/// The libraries take an index of safetensors before any other weights, so it must be whole. Others may go unused.
pub fn index_is_served(path: &str, content: &[u8], chosen: &[&str]) -> Result<()> {
    #[derive(Deserialize)]
    struct Index {
        #[serde(default)]
        weight_map: BTreeMap<String, String>,
    }
    let index: Index = serde_json::from_slice(content).with_context(|| format!("{path} is no index of shards"))?;
    let named = index.weight_map.values().map(|shard| Path::new(path).with_file_name(shard).display().to_string());
    let (present, missing): (Vec<_>, Vec<_>) =
        std::collections::BTreeSet::from_iter(named).into_iter().partition(|shard| chosen.contains(&shard.as_str()));
    let is_first_choice = path
        .strip_suffix(".index.json")
        .is_some_and(|whole| whole.ends_with(".safetensors") && !chosen.contains(&whole));
    if present.is_empty() && !is_first_choice { Ok(()) } else { missed(path, &missing) }
}

/// `start` gives a reader of at least so many of the file's first bytes.
pub fn safetensors<R: Read>(size: u64, start: impl Fn(u64) -> Result<R>) -> Result<()> {
    #[derive(Deserialize)]
    struct Tensor {
        data_offsets: (u64, u64),
    }
    ensure!(size > 8, "it has only {size} bytes");
    let mut length = [0; 8];
    start(8)?.read_exact(&mut length)?;
    let length = u64::from_le_bytes(length);
    ensure!(length <= LARGEST_HEADER.min(size - 8), "its header claims {length} bytes");
    let mut header = Vec::new();
    start(8 + length)?.take(8 + length).read_to_end(&mut header)?;
    let mut tensors: BTreeMap<String, &RawValue> =
        serde_json::from_slice(header.get(8..).unwrap_or_default()).context("its header is not a table in JSON")?;
    tensors.remove("__metadata__");
    let range = |(name, tensor): (&String, &&RawValue)| {
        Ok(serde_json::from_str::<Tensor>(tensor.get()).with_context(|| format!("its tensor {name}"))?.data_offsets)
    };
    let mut ranges = tensors.iter().map(range).collect::<Result<Vec<_>>>()?;
    ranges.sort_unstable();
    let end = ranges.iter().try_fold(0, |end, (from, to)| (*from == end && to >= from).then_some(*to));
    let (end, data) = (end.context("its tensors overlap or leave a hole")?, size - 8 - length);
    ensure!(end == data, "its tensors take {end} bytes, and it has {data}");
    Ok(())
}

pub fn warnings(pin: &Pin, offered: &[&str]) -> Vec<String> {
    let (repo, mut all) = (&pin.repo, Vec::new());
    let is = |kind| move |path: &&str| !is_index(path) && Weights::of(path).is_some_and(|it| it.kind == kind);
    let chosen = || pin.files.iter().map(|file| file.path.as_str());
    let (pickles, code): (Vec<_>, Vec<_>) =
        (chosen().filter(is(Kind::Pickle)).collect(), chosen().filter(|path| path.ends_with(".py")).collect());
    if !pickles.is_empty() {
        let has_other = offered.iter().any(|path| is(Kind::Safetensors)(path) && !chosen().any(|it| it == *path));
        let other = if has_other { ". The repository also has safetensors" } else { "" };
        all.push(format!("{repo} has pickles, which can run code when loaded: {}{other}", text::some_of(&pickles, 3)));
    }
    if !code.is_empty() {
        all.push(format!("{repo} has code, which `trust_remote_code` runs: {}", text::some_of(&code, 3)));
    }
    if pin.gated {
        all.push(format!("{repo} is gated. A pushed image, a shared cache or a bundle gives it to people who have not accepted its terms"));
    }
    if let Some(file) = pin.files.iter().max_by_key(|file| file.size).filter(|file| file.size > LARGEST_LAYER) {
        let (path, size) = (&file.path, HumanBytes(file.size));
        all.push(format!(
            "{path} of {repo} has {size} and cannot span layers. GHCR and ECR Public take 10 GB in one, and ECR 52 GB"
        ));
    }
    if chosen().all(|path| Weights::of(path).is_none()) && offered.iter().any(|path| Weights::of(path).is_some()) {
        all.push(format!("`include` and `exclude` leave none of the weights of {repo}"));
    }
    all
}

#[test]
fn the_tensors_must_fill_a_safetensors_file() {
    let check = |header: &str, data: u64| {
        let bytes = [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat();
        safetensors(bytes.len() as u64 + data, |_| Ok(bytes.as_slice())).err().map(|error| error.to_string())
    };
    let two = r#"{"__metadata__":{"a":"b"},"b":{"data_offsets":[4,8]},"a":{"data_offsets":[0,4]}}  "#;
    assert_eq!(check(two, 8), None);
    assert_eq!(check(two, 7).unwrap(), "its tensors take 8 bytes, and it has 7");
    assert!(check(&two.replace("[4,", "[5,"), 8).unwrap().contains("hole"));
    assert!(check("[]", 0).unwrap().contains("not a table"));
    assert!(safetensors(130, |_| Ok(&b"version https://"[..])).unwrap_err().to_string().contains("header claims"));
}
