//! Makes the image's programs trust the proxy for one run, and takes every trace of that out again.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use memchr::memmem;
use serde::{Deserialize, Serialize};

/// Where OpenSSL looks for a certificate by the hash of its subject.
const FOLDER_BY_HASH: &str = "/etc/ssl/certs";
/// A bundle with every public authority has about 200 kB.
pub const LARGEST_BUNDLE: u64 = 16 << 20;

/// The proxy's authority, in each form in which it is given to the job.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Certificate {
    pub pem: String,
    /// The name under which OpenSSL looks for it in a folder.
    pub hashed_name: String,
    /// For Java.
    pub keystore: Vec<u8>,
}

impl Certificate {
    /// What is added to a bundle.
    fn addition(&self) -> String {
        format!("\n# Added by mlimg for this step\n{}", self.pem)
    }

    fn own_file(&self) -> String {
        format!("# Put here by mlimg for this step\n{}", self.pem)
    }

    /// Text that a file has if it holds the certificate. The first line has the random serial number.
    pub fn mark(&self) -> &str {
        self.pem.lines().nth(1).unwrap_or_default()
    }

    /// Whether a file with these bytes is one that mlimg made, or a copy of that.
    pub fn is_own_file(&self, bytes: &[u8]) -> bool {
        bytes == self.keystore || bytes == self.own_file().as_bytes()
    }

    /// What a bundle, or a file that was made from bundles, would be without mlimg.
    pub fn taken_out_of(&self, mut bytes: Vec<u8>) -> Vec<u8> {
        for text in [self.addition(), self.own_file()] {
            while let Some(start) = memmem::find(&bytes, text.as_bytes()) {
                bytes.drain(start..start + text.len());
            }
        }
        bytes
    }
}

/// An inode and the time of its last change.
type Version = (u64, i64, i64);

pub struct Trust {
    certificate: Certificate,
    /// Each with its version when it was last seen to have the authority.
    bundles: BTreeMap<PathBuf, Option<Version>>,
    own_files: BTreeSet<PathBuf>,
}

fn version_of(path: &Path) -> Option<Version> {
    let status = path.metadata().ok().filter(|status| status.is_file() && status.len() <= LARGEST_BUNDLE)?;
    Some((status.ino(), status.ctime(), status.ctime_nsec()))
}

impl Trust {
    /// A bundle need not exist yet.
    pub fn new(certificate: Certificate, bundles: Vec<PathBuf>) -> Self {
        Self {
            certificate,
            bundles: bundles.into_iter().map(|path| (path, None)).collect(),
            own_files: BTreeSet::new(),
        }
    }

    /// Where this fails, the program that reads the bundle is refused, and says so.
    pub fn lay_over_bundles(&mut self) {
        for (path, seen) in &mut self.bundles {
            if version_of(path).is_some_and(|version| Some(version) != *seen) && add(&self.certificate, path).is_ok() {
                *seen = version_of(path);
            }
        }
        let by_hash = Path::new(FOLDER_BY_HASH).join(&self.certificate.hashed_name);
        self.put(by_hash, self.certificate.own_file().as_bytes());
    }

    /// Java prefers a `jssecacerts` to the `cacerts` beside it, which so stays as it is.
    pub fn lay_for_java(&mut self, program: &Path) {
        // Each of a runtime's tools starts Java itself, so the program's name tells nothing.
        let Ok(real) = program.canonicalize() else { return };
        let Some(home) = real.ancestors().nth(2) else { return };
        for folder in ["lib/security", "jre/lib/security"].map(|folder| home.join(folder)) {
            if folder.join("cacerts").symlink_metadata().is_ok() {
                self.put(folder.join("jssecacerts"), &self.certificate.keystore.clone());
            }
        }
    }

    /// Only into a folder that exists, and never over a file of the image's.
    fn put(&mut self, path: PathBuf, content: &[u8]) {
        if File::create_new(&path).and_then(|mut file| file.write_all(content)).is_ok() {
            self.own_files.insert(path);
        }
    }

    /// Copies that the job has made are seen to when its changes are collected.
    pub fn take_back(self) -> Result<()> {
        for path in self.bundles.keys().filter(|path| version_of(path).is_some()) {
            let bytes = fs_err::read(path)?;
            let plain = self.certificate.taken_out_of(bytes.clone());
            if plain != bytes {
                rewrite(path, &plain).with_context(|| format!("cannot restore {}", path.display()))?;
            }
        }
        for path in &self.own_files {
            if std::fs::read(path).is_ok_and(|bytes| self.certificate.is_own_file(&bytes)) {
                fs_err::remove_file(path)?;
            }
        }
        Ok(())
    }
}

fn add(certificate: &Certificate, bundle: &Path) -> io::Result<()> {
    let bytes = std::fs::read(bundle)?;
    let addition = certificate.addition();
    if memmem::find(&bytes, addition.as_bytes()).is_some() {
        return Ok(());
    }
    if is_being_written(&File::open(bundle)?) {
        return Err(io::ErrorKind::WouldBlock.into());
    }
    rewrite(bundle, &[&bytes, addition.as_bytes()].concat())
}

/// The kernel grants no read lease on a file that is open for writing.
fn is_being_written(file: &File) -> bool {
    // SAFETY: the call takes no pointer. The lease ends when the file is closed.
    let status = unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_RDLCK) };
    status != 0 && io::Error::last_os_error().kind() == io::ErrorKind::WouldBlock
}

/// In place, and with the time that it had. A program that is reading it never sees it empty.
fn rewrite(path: &Path, content: &[u8]) -> io::Result<()> {
    let mut file = File::options().write(true).open(path)?;
    let time = file.metadata()?.modified()?;
    file.write_all(content)?;
    file.set_len(content.len() as u64)?;
    file.set_modified(time)
}
