//! Bytecode for a wheel, from the image's own interpreter.

use std::io::{BufWriter, Read, Seek, Write};
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};

use super::layout::Content;
use super::{Layout, Scheme, Wheel};
use crate::layer::Layer;
use crate::machine::Machine;
use crate::sandbox::Job;
use crate::store::{Blob, Digest};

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

impl Bytecode {
    /// `job` runs the format's bytecode script on `layers`.
    pub fn of(
        machine: &Machine,
        layers: &[Layer],
        job: &Job,
        scheme: &Scheme,
        layout: &Layout,
        wheel: &Wheel,
    ) -> Result<Self> {
        let sources: Vec<_> = layout.files.values().filter(|file| file.logical.ends_with(".py")).collect();
        let compile = || {
            if sources.is_empty() {
                return machine.store.put(std::io::empty());
            }
            let mut input = BufWriter::new(machine.store.temporary_file()?.into_file());
            for source in &sources {
                input.write_all(&u32::try_from(source.logical.len())?.to_le_bytes())?;
                input.write_all(source.logical.as_bytes())?;
                input.write_all(&u32::try_from(source.size_and_crc().0)?.to_le_bytes())?;
                match &source.content {
                    Content::Member(member) => {
                        std::io::copy(&mut wheel.content(member)?.take(member.size), &mut input)?;
                    }
                    Content::Bytes(bytes) => input.write_all(bytes)?,
                }
            }
            let mut input = input.into_inner()?;
            input.rewind()?;
            let output = machine.sandbox.collect(layers, job, input.into(), None)?.0.require("compiling bytecode")?;
            machine.store.put(output.stdout)
        };
        let key = (layers, job, scheme, layout.wheel, sources.iter().map(|file| &file.logical).collect::<Vec<_>>());
        let is_usable = |pack: &Blob| machine.reuses_results && machine.store.has(pack);
        let digest = machine.store.memoize("bytecode", &key, is_usable, compile)?.digest;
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
        Ok(Self { pack: digest, files })
    }
}

impl Compiled {
    pub fn content(&self, mut pack: &std::fs::File) -> Result<impl Read> {
        pack.seek(std::io::SeekFrom::Start(self.offset))?;
        Ok(pack.take(self.size))
    }
}
