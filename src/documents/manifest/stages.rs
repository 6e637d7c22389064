//! What it takes to read manifests that name each other.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use crate::format::Format;
use crate::report::Problem;

/// A stage is read, and locked, once for each use.
const MOST_USES: usize = 500;
const DEEPEST: usize = 20;

pub struct Reader {
    pub format: Format,
    chain: Vec<PathBuf>,
    uses: usize,
}

impl Reader {
    pub fn new(format: Format) -> Self {
        Self { format, chain: Vec::new(), uses: 0 }
    }

    pub fn enter(&mut self, path: &Path) -> Result<()> {
        let real = path.canonicalize().unwrap_or(path.to_owned());
        if self.chain.contains(&real) {
            bail!(Problem::usage(format!("{} is a stage of itself", path.display())));
        }
        self.chain.push(real);
        self.uses += 1;
        if self.uses > MOST_USES || self.chain.len() > DEEPEST {
            bail!(Problem::usage(format!("stages are used more than {MOST_USES} times, or more than {DEEPEST} deep")));
        }
        Ok(())
    }

    pub fn leave(&mut self) {
        self.chain.pop();
    }
}
