//! Bytes that every pull of an image pays for, and that it could do without.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};

use serde::Serialize;

use crate::oci::layer::{Listed, Shape, Tree};
use crate::text;

/// Less than this is not worth a line.
const SMALLEST: u64 = 1 << 20;
const CUDA: &str = "cublas cublasLt cudnn cufft curand cusolver cusparse cusparseLt nccl nvinfer nvJitLink nvrtc";

#[derive(Serialize)]
pub struct Waste {
    pub kind: &'static str,
    pub size: u64,
    pub detail: String,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Identity {
    CudaLibrary(String),
    Content { size: u64, crc: u32 },
}

pub struct WasteFinder<'a> {
    tree: &'a Tree,
    written_above: HashSet<String>,
    found: Vec<Waste>,
    /// The sizes and paths of large files.
    copies: BTreeMap<Identity, Vec<(u64, String)>>,
}

impl<'a> WasteFinder<'a> {
    pub fn new(tree: &'a Tree) -> Self {
        Self { tree, written_above: HashSet::new(), found: Vec::new(), copies: BTreeMap::new() }
    }

    /// From the top down.
    pub fn add_layer(&mut self, number: usize, listing: Vec<Listed>) {
        let (mut hidden, mut largest, mut cached) = (0, (0, String::new()), 0);
        for Listed { path, shape, .. } in listing {
            let is_visible = self.written_above.insert(path.clone()) && self.tree.get(&path).is_some();
            let Shape::File { size, crc, .. } = shape else { continue };
            if !is_visible {
                (hidden, largest) = (hidden + size, largest.max((size, path)));
            } else if ["var/cache/apt/", "var/lib/apt/lists/", "/.cache/pip/", "/.cache/uv/"]
                .iter()
                .any(|cache| path.contains(cache))
            {
                cached += size;
            } else if size >= SMALLEST {
                let key = cuda_library(&path).map_or(Identity::Content { size, crc }, Identity::CudaLibrary);
                self.copies.entry(key).or_default().push((size, format!("/{path}")));
            }
        }
        let detail = format!("layer {number} has files that later layers delete or replace, such as /{}", largest.1);
        self.found.push(Waste { kind: "hidden", size: hidden, detail });
        self.found.push(Waste {
            kind: "cache",
            size: cached,
            detail: format!("layer {number} has apt's, pip's or uv's cache"),
        });
    }

    /// The largest first.
    pub fn finish(mut self) -> Vec<Waste> {
        for (identity, mut copies) in self.copies {
            copies.sort();
            let size = copies.iter().rev().skip(1).map(|(size, _)| size).sum();
            let paths = text::some_of(&copies.iter().map(|(_, path)| path).collect::<Vec<_>>(), 3);
            self.found.push(match identity {
                Identity::CudaLibrary(name) => Waste {
                    kind: "cuda-twice",
                    size,
                    detail: format!("{name} is installed {} times: {paths}", copies.len()),
                },
                Identity::Content { .. } => {
                    Waste { kind: "duplicate", size, detail: format!("the same content is in {paths}") }
                }
            });
        }
        self.found.retain(|waste| waste.size >= SMALLEST);
        self.found.sort_by_key(|waste| Reverse(waste.size));
        self.found
    }
}

/// Such as `libcudnn_ops`, whatever its version.
fn cuda_library(path: &str) -> Option<String> {
    let (name, _) = path.rsplit('/').next()?.split_once(".so")?;
    let family = name.strip_prefix("lib")?.split('_').next()?;
    CUDA.split(' ').any(|known| known == family).then(|| name.to_owned())
}
