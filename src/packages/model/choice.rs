//! Which of a repository's files to take. Many hold the same weights in several formats.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};

use crate::report::Problem;
use crate::text;

const OF_OTHER_RUNTIMES: &str = "coreml gguf metal mlx onnx openvino original runs tflite";
/// The names under which the libraries save a whole model.
const WHOLE_MODEL: &str = "consolidated diffusion_flax_model diffusion_pytorch_model flax_model model pytorch_model \
    rust_model tf_model";
const OF_TRAINING: &str = "optimizer rng_state scaler scheduler training_args";

/// The best first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Safetensors,
    Pickle,
    Other,
}

/// What the shards and the index of one copy of some weights have in common.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Weights<'a> {
    folder: &'a str,
    pub kind: Kind,
    stem: &'a str,
    /// Such as `fp16`, or the rest of a name with dots.
    variant: Vec<&'a str>,
    extension: &'a str,
    pub is_sharded: bool,
}

fn is_among(word: &str, words: &str) -> bool {
    words.split_whitespace().any(|other| other == word)
}

/// Without its `-00001-of-00002`, if it has that.
fn unnumbered(part: &str) -> Option<&str> {
    let is_number = |text: &str| text.parse::<u32>().is_ok();
    let (start, _) = part.rsplit_once("-of-").filter(|(_, count)| is_number(count))?;
    start.rsplit_once('-').filter(|(_, number)| is_number(number)).map(|(name, _)| name)
}

pub fn is_index(path: &str) -> bool {
    path.ends_with(".json") && path.contains(".index.")
}

impl<'a> Weights<'a> {
    pub fn of(path: &'a str) -> Option<Self> {
        let (folder, name) = path.rsplit_once('/').unwrap_or(("", path));
        let is_sharded = is_index(name) || name.split('.').any(|part| unnumbered(part).is_some());
        let mut parts: Vec<_> = name.split('.').map(|part| unnumbered(part).unwrap_or(part)).collect();
        // An index is NAME.EXTENSION.index[.VARIANT].json.
        let extension = match parts.iter().position(|part| *part == "index").filter(|_| is_index(name)) {
            Some(index) => {
                parts.pop();
                parts.drain(index.checked_sub(1)?..=index).next()?
            }
            None => parts.pop()?,
        };
        let kind = match extension {
            "safetensors" => Kind::Safetensors,
            "bin" | "pt" | "pth" | "ckpt" | "pkl" => Kind::Pickle,
            _ if is_among(extension, "gguf h5 keras mlmodel msgpack nemo onnx onnx_data ot pb tflite") => Kind::Other,
            _ => return None,
        };
        let (stem, variant) = parts.split_first()?;
        // Its numbers are shards.
        let variant = if *stem == "consolidated" { Vec::new() } else { variant.to_vec() };
        Some(Self { folder, kind, stem, variant, extension: extension.trim_end_matches("_data"), is_sharded })
    }

    /// The same for all copies of the same weights.
    fn subject(&self) -> (&'a str, Option<(&'a str, Vec<&'a str>)>) {
        (self.folder, (!is_among(self.stem, WHOLE_MODEL)).then(|| (self.stem, self.variant.clone())))
    }

    /// The lowest is what `from_pretrained` takes.
    fn rank(&self) -> impl Ord {
        (self.stem == "consolidated", !self.variant.is_empty(), self.kind, self.is_sharded, self.clone())
    }
}

/// All of `paths` but the further copies of the weights, and what training has left.
pub fn one_copy(mut paths: Vec<&str>) -> Result<Vec<&str>> {
    let has_weights = |paths: &[&str]| paths.iter().any(|path| Weights::of(path).is_some());
    paths.retain(|path| {
        let is_of_training = |it: Weights| OF_TRAINING.split(' ').any(|name| it.stem.starts_with(name));
        *path != ".gitattributes" && !Weights::of(path).is_some_and(is_of_training)
    });
    let is_pipeline = paths.contains(&"model_index.json");
    // Each of these goes only if weights remain.
    let unwanted: [&dyn Fn(&str) -> bool; 3] = [
        &|path| {
            path.split_once('/')
                .is_some_and(|(top, _)| is_among(top, OF_OTHER_RUNTIMES) || top.starts_with("checkpoint-"))
        },
        &|path| Weights::of(path).is_some_and(|it| it.kind == Kind::Other || it.stem == "openvino_model"),
        // A pipeline of diffusers has its parts in folders, and often all of them again in one file.
        &|path| is_pipeline && Weights::of(path).is_some_and(|it| it.folder.is_empty()),
    ];
    for is_unwanted in unwanted {
        let rest: Vec<_> = paths.iter().copied().filter(|path| !is_unwanted(path)).collect();
        if has_weights(&rest) {
            paths = rest;
        }
    }
    let all: BTreeSet<_> = paths.iter().filter(|path| !is_index(path)).filter_map(|path| Weights::of(path)).collect();
    if all.len() > 1 && all.iter().all(|weights| weights.kind == Kind::Other) {
        paths.retain(|path| Weights::of(path).is_some());
        let problem = Problem::usage(format!("its weights come in several forms: {}", text::some_of(&paths, 8)));
        bail!(problem.hint("choose with `include`"));
    }
    let mut best = BTreeMap::new();
    for weights in &all {
        let known = best.entry(weights.subject()).or_insert(weights);
        *known = std::cmp::min_by_key(*known, weights, |it| it.rank());
    }
    paths.retain(|path| Weights::of(path).is_none_or(|it| best.get(&it.subject()) == Some(&&it)));
    Ok(paths)
}

#[test]
fn one_copy_of_the_weights_is_taken() {
    // Those with a minus are left out.
    for repository in [
        "config.json model.safetensors -pytorch_model.bin -tf_model.h5 -64.tflite -onnx/model.onnx -onnx/config.json",
        "model-00001-of-00002.safetensors model-00002-of-00002.safetensors model.safetensors.index.json \
         -pytorch_model-00001-of-00001.bin -pytorch_model.bin.index.json -consolidated.safetensors -original/a.00.pth",
        "model.safetensors -model.fp32-00001-of-00001.safetensors -model.safetensors.index.fp32.json -training_args.bin",
        "pytorch_model.bin sparse_linear.pt -model.fp16.safetensors -.gitattributes",
        "model.safetensors 2_Dense/pytorch_model.bin v1.5.safetensors -v1.5.ckpt v1.6.ckpt",
        "model_index.json -all.safetensors unet/diffusion_pytorch_model.safetensors -unet/diffusion_pytorch_model.fp16.bin",
        "config.json onnx/model.onnx onnx/model.onnx_data",
        "consolidated.00.pth consolidated.01.pth",
    ] {
        let paths = repository.split_whitespace();
        let chosen = one_copy(paths.clone().map(|path| path.trim_start_matches('-')).collect()).unwrap();
        assert_eq!(chosen, Vec::from_iter(paths.filter(|path| !path.starts_with('-'))));
    }
    assert!(one_copy(vec!["a.Q4_0.gguf", "a.Q8_0.gguf"]).unwrap_err().to_string().contains("a.Q8_0.gguf"));
}
