//! Bytecode for a wheel, from the image's own interpreter.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufWriter, Read, Seek, Write};
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};

use super::layout::Content;
use super::{Layout, Scheme, Wheel, python_job};
use crate::format::Format;
use crate::machine::Machine;
use crate::machine::sandbox::Job;
use crate::oci::image::Image;
use crate::oci::layer::{self, Layer, Tree};
use crate::platform::store::key;
use crate::platform::store::{Blob, Digest, Store};

/// One wheel's bytecode, kept in one blob.
pub struct Bytecode {
    pub pack: Digest,
    pub files: Vec<Compiled>,
}

pub struct Compiled {
    pub logical: String,
    offset: u64,
    pub size: u64,
}

pub struct Compiler<'a> {
    machine: &'a Machine<'a>,
    layers: &'a [Layer],
    job: Job,
    scheme: &'a Scheme,
    /// Stands for the interpreter, whatever else the image has.
    pub identity: Digest,
}

key! {
    /// A hash of the files that the interpreter loads.
    struct InterpreterFiles<'a>: "interpreter" => Digest { layers: &'a [Layer], probe: &'a Job }
}
key! {
    struct BytecodeOf<'a>: "bytecode" => Blob {
        interpreter: Digest,
        scheme: &'a Scheme,
        wheel: Blob,
        sources: Vec<&'a str>,
    }
}
key! {
    struct FileHashes<'a>: "file-hashes" => BTreeMap<String, Digest> { layer: Digest, paths: &'a BTreeSet<String> }
}

impl<'a> Compiler<'a> {
    /// The layers of `image` above `top` have only wheels and weights.
    pub fn new(
        machine: &'a Machine<'a>,
        format: Format,
        image: &'a Image,
        tree: &Tree,
        top: usize,
        scheme: &'a Scheme,
    ) -> Result<Self> {
        let running =
            |script| python_job(image).running([&scheme.executable, "-S", "-W", "ignore", "-c", script, "pack"]);
        let (job, probe) = (running(format.bytecode_script), running(include_str!("interpreter.py")));
        // With -S, only that variable could show it a wheel's module.
        let layers = if job.environment.contains_key("PYTHONPATH") { &image.layers } else { &image.layers[..top] };
        let ask = || {
            let said = machine.sandbox.output(layers, &probe)?.require("compiling bytecode")?.text()?;
            let named = said.lines().skip(1).chain([scheme.executable.as_str(), "/etc/ld.so.preload"]);
            Digest::of_value(&(&said, hashes(machine.store, layers, tree, named)?))
        };
        let files: Digest = machine.store.memoize(&InterpreterFiles { layers, probe: &probe }, |_| true, ask)?;
        let loading = ["LD_PRELOAD", "LD_AUDIT", "PYTHONHOME"].map(|name| job.environment.get(name));
        let identity = Digest::of_value(&(files, loading, Job::new(&job.command)))?;
        Ok(Self { machine, layers, job, scheme, identity })
    }

    pub fn compile(&self, layout: &Layout) -> Result<Bytecode> {
        let (Self { machine, layers, job, scheme, identity }, sources) = (self, Vec::from_iter(layout.sources()));
        let compile = || {
            if sources.is_empty() {
                return machine.store.put(std::io::empty());
            }
            let wheel = Wheel::open(machine.store, &layout.wheel.digest)?;
            let mut input = BufWriter::new(machine.store.temporary_file()?.into_file());
            for source in &sources {
                input.write_all(&u32::try_from(source.logical.len())?.to_le_bytes())?;
                input.write_all(source.logical.as_bytes())?;
                input.write_all(&u32::try_from(source.size_and_crc().0)?.to_le_bytes())?;
                match &source.content {
                    Content::Member { name, size, .. } => {
                        std::io::copy(&mut wheel.content(wheel.member(name)?)?.take(*size), &mut input)?;
                    }
                    Content::Bytes(bytes) => input.write_all(bytes)?,
                }
            }
            let mut input = input.into_inner()?;
            input.rewind()?;
            let output = machine.sandbox.collect(layers, job, input.into(), None)?.0.require("compiling bytecode")?;
            machine.store.put(output.stdout)
        };
        let paths = sources.iter().map(|file| file.logical.as_str()).collect();
        let key = BytecodeOf { interpreter: *identity, scheme, wheel: layout.wheel, sources: paths };
        let is_usable = |pack: &Blob| machine.reuses_results && machine.store.has(pack);
        let digest = machine.store.memoize(&key, is_usable, compile)?.digest;
        let pack = machine.store.open_blob(&digest)?;

        let (mut files, mut offset) = (Vec::new(), 0);
        for source in sources {
            let mut length = [0; 4];
            pack.read_exact_at(&mut length, offset).context("the compiler's output is cut short")?;
            let size = u64::from(u32::from_le_bytes(length));
            let (folder, stem) =
                source.logical[..source.logical.len() - ".py".len()].rsplit_once('/').unwrap_or_default();
            if size > 0 {
                files.push(Compiled {
                    logical: format!("{folder}/__pycache__/{stem}.{}.pyc", scheme.cache_tag),
                    offset: offset + 4,
                    size,
                });
            }
            offset += 4 + size;
        }
        Ok(Bytecode { pack: digest, files })
    }
}

/// Read from the layers. An image's own word would let one base put its bytecode into the images of another.
fn hashes<'a>(
    store: &Store,
    layers: &[Layer],
    tree: &Tree,
    named: impl Iterator<Item = &'a str>,
) -> Result<BTreeMap<String, Digest>> {
    let mut wanted = BTreeSet::new();
    for path in named {
        wanted.insert(tree.resolve(path)?);
        // The loader may have taken a namesake, whatever the image says.
        let library = path.rsplit('/').next().filter(|name| name.starts_with("lib") && name.contains(".so"));
        for namesake in library.into_iter().flat_map(|name| tree.paths_named(name)) {
            wanted.extend(tree.resolve(&namesake.to_string_lossy()).ok());
        }
    }
    let mut all = BTreeMap::new();
    for layer in layers.iter().rev() {
        let listed = layer::list(store, layer)?.into_iter().map(|listed| listed.path);
        let here: BTreeSet<_> = listed.filter(|path| wanted.remove(path)).collect();
        let read = || {
            let mut found = BTreeMap::new();
            layer::read_files(store, &[*layer], here.clone(), |path, content| {
                let mut bytes = Vec::new();
                content.read_to_end(&mut bytes)?;
                found.insert(path.to_owned(), Digest::of(bytes));
                Ok(())
            })?;
            Ok(found)
        };
        if !here.is_empty() {
            all.append(&mut store.memoize(&FileHashes { layer: layer.blob.digest, paths: &here }, |_| true, read)?);
        }
    }
    Ok(all)
}

impl Compiled {
    pub fn content(&self, mut pack: &std::fs::File) -> Result<impl Read> {
        pack.seek(std::io::SeekFrom::Start(self.offset))?;
        Ok(pack.take(self.size))
    }
}
