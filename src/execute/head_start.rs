//! Inflating a wheel's members is the largest cost of splicing them, and can be done while the step still runs.
//!
//! A member that was checked then is spliced unread, and the layer's diff ID comes from the file that was installed.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::sync::Mutex;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use anyhow::Result;

use super::unshipped::Wheels;
use crate::inputs::record::{Response, Tape};
use crate::machine::Machine;
use crate::oci::layer::{Coding, Ending, Fingerprint, Inflated, Loose, Place, Places};
use crate::packages::python::members_of;
use crate::platform::held;
use crate::platform::store::{Digest, Store, key};

const SMALLEST_MEMBER: u64 = 4 << 20;
const MOST_OPEN_FILES: usize = 200;
const BETWEEN_LOOKS: Duration = Duration::from_millis(250);
const WAIT_FOR_A_CORE: Duration = Duration::from_millis(10);

key! {
    struct EndingOf: "ending" => Ending { wheel: Digest, offset: u64 }
}

impl EndingOf {
    fn member(place: &Place) -> Self {
        Self { wheel: place.holder.digest, offset: place.offset }
    }
}

/// Runs `step`, and meanwhile checks the large members of the wheels that it has got from `tape`.
pub fn inflate_during<T>(machine: &Machine, tape: &Tape, step: impl FnOnce() -> T) -> T {
    let (running, line) = mpsc::channel();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            // A fault that matters is met again when the member is spliced.
            if let Err(error) = inflate_all(machine, tape, &line) {
                tracing::debug!("cannot inflate a wheel ahead: {error:#}");
            }
        });
        let _running = running;
        step()
    })
}

/// Until `line` is closed.
fn inflate_all(machine: &Machine, tape: &Tape, line: &Receiver<()>) -> Result<()> {
    let store = machine.store;
    let mut seen = BTreeSet::new();
    let mut waiting = Vec::new();
    while stays_open(line, if waiting.is_empty() { BETWEEN_LOOKS } else { Duration::ZERO }) {
        // A step of npm or apt may have thousands of other responses.
        let responses = tape.responses_to(|asked| asked.url.contains(".whl"));
        for wheel in Wheels::among(&responses).responses().filter_map(Response::blob) {
            if wheel.size >= SMALLEST_MEMBER && store.find(&wheel.digest).is_some() && seen.insert(wheel.digest) {
                let mut members = members_of(store, wheel)?;
                members.retain(|content, place| is_large(content, place) && ending_of(store, place).is_none());
                waiting.extend(members);
            }
        }
        waiting.sort_by_key(|(content, _)| content.size);
        let Some((content, place)) = waiting.pop() else { continue };
        let stream = InSpareTime { inner: place.open_raw(store)?, cores: machine.workers, line };
        if let Ok(ending) = Ending::of(Fingerprint::buffered(stream, place.length), content.size, content.crc) {
            store.remember(&EndingOf::member(&place), &ending)?;
        }
    }
    Ok(())
}

fn stays_open(line: &Receiver<()>, time: Duration) -> bool {
    line.recv_timeout(time) != Err(RecvTimeoutError::Disconnected)
}

fn is_large(content: &Fingerprint, place: &Place) -> bool {
    place.coding == Coding::Deflate && content.size >= SMALLEST_MEMBER
}

fn ending_of(store: &Store, member: &Place) -> Option<Ending> {
    store.recall(&EndingOf::member(member))
}

/// Each read waits for a core that the step leaves idle. It ends early once `line` is closed.
///
/// A low priority would not do, as Linux may share the cores out by session first, and the step has its own.
struct InSpareTime<'l, R> {
    inner: R,
    cores: usize,
    line: &'l Receiver<()>,
}

impl<R: Read> Read for InSpareTime<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut pause = Duration::ZERO;
        while stays_open(self.line, pause) {
            if runnable_threads().is_some_and(|count| count <= self.cores) {
                return self.inner.read(buffer);
            }
            pause = WAIT_FOR_A_CORE;
        }
        Ok(0)
    }
}

/// On the whole machine, the caller among them.
fn runnable_threads() -> Option<usize> {
    let load = std::fs::read_to_string("/proc/loadavg").ok()?;
    load.split([' ', '/']).nth(3)?.parse().ok()
}

/// The files that steps have installed from checked members. They are open, so they outlast their folders.
#[derive(Default)]
pub struct InstalledCopies(Mutex<HashMap<Fingerprint, File>>);

impl InstalledCopies {
    /// `files` are those of `folder`.
    pub fn keep(&self, store: &Store, files: &Loose, folder: &Path) {
        let is_checked = |content: &Fingerprint| {
            files.places.get(content).is_some_and(|place| is_large(content, place) && ending_of(store, place).is_some())
        };
        let contents = files.items.iter().filter_map(|(path, item)| Some((item.content.filter(is_checked)?, path)));
        let mut contents = Vec::from_iter(contents);
        contents.sort_by_key(|(content, _)| Reverse(content.size));
        let mut open = held(&self.0);
        for (content, path) in contents.into_iter().take(MOST_OPEN_FILES - open.len()) {
            // One that belongs to a subordinate ID may not be readable.
            open.extend(File::open(folder.join(path)).ok().map(|file| (content, file)));
        }
    }

    /// Those of one layer's `files`.
    pub fn take(&self, files: &Loose) -> HashMap<Fingerprint, File> {
        held(&self.0).extract_if(|content, _| files.places.contains_key(content)).collect()
    }
}

/// Pairs each of the `copies` with the ending of the member that it is to be spliced from.
pub fn inflated(store: &Store, members: &Places, copies: HashMap<Fingerprint, File>) -> HashMap<Fingerprint, Inflated> {
    let pair = |(content, file)| Some((content, Inflated { ending: ending_of(store, members.get(&content)?)?, file }));
    copies.into_iter().filter_map(pair).collect()
}
