//! How long a request may outlast its step. A read from a server cannot be interrupted, so it gets a thread of its own.

use std::io::Read;
use std::sync::OnceLock;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

/// For a reply that was about to come.
const GRACE: Duration = Duration::from_secs(3);
/// A body that the step has read only a part of is still recorded whole, if it comes at so many bytes a second.
const SLOWEST: f64 = 32_768.0;
/// A body that states no length may have no end.
const LONGEST_WITHOUT_LENGTH: Duration = Duration::from_mins(1);

#[derive(Default)]
pub struct Patience {
    /// When the step ended, and whether it succeeded.
    end: OnceLock<(Instant, bool)>,
}

impl Patience {
    pub fn step_has_ended(&self, has_succeeded: bool) {
        self.end.get_or_init(|| (Instant::now(), has_succeeded));
    }

    fn since_the_end(&self) -> Option<Duration> {
        self.end.get().map(|(time, _)| time.elapsed())
    }

    /// `None` once the sender has done.
    fn receive<T>(&self, receiver: &Receiver<T>, allowed: Duration) -> Result<Option<T>> {
        loop {
            if self.end.get().is_some_and(|(time, has_succeeded)| !has_succeeded || time.elapsed() > allowed) {
                bail!(Abandoned);
            }
            match receiver.recv_timeout(Duration::from_millis(100)) {
                Ok(value) => return Ok(Some(value)),
                Err(RecvTimeoutError::Disconnected) => return Ok(None),
                Err(RecvTimeoutError::Timeout) => {}
            }
        }
    }

    pub fn wait_for<T: Send + 'static>(&self, work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
        let (sender, receiver) = mpsc::channel();
        std::thread::spawn(move || sender.send(work()).ok());
        let waited = self.since_the_end().unwrap_or_default();
        self.receive(&receiver, waited + GRACE)?.unwrap_or_else(|| bail!("its thread has ended"))
    }

    /// Gives `take` each piece of the body. A cut is returned as a value, as it is worth resuming.
    pub fn read(
        &self,
        mut body: reqwest::blocking::Response,
        mut take: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<Option<std::io::Error>> {
        let longest = if body.content_length().is_some() { Duration::MAX } else { LONGEST_WITHOUT_LENGTH };
        let (sender, receiver) = mpsc::sync_channel(4);
        std::thread::spawn(move || {
            let mut buffer = vec![0; 1 << 18];
            loop {
                let piece = body.read(&mut buffer).map(|count| buffer[..count].to_vec());
                let is_last = !piece.as_ref().is_ok_and(|bytes| !bytes.is_empty());
                if sender.send(piece).is_err() || is_last {
                    return;
                }
            }
        });
        let mut allowed = self.since_the_end().unwrap_or_default() + GRACE;
        while let Some(piece) = self.receive(&receiver, allowed.min(longest))? {
            let bytes = match piece {
                Ok(bytes) => bytes,
                Err(cut) => return Ok(Some(cut)),
            };
            take(&bytes)?;
            if self.end.get().is_some() {
                allowed += Duration::from_secs_f64(bytes.len() as f64 / SLOWEST);
            }
        }
        Ok(None)
    }
}

#[derive(Debug, derive_more::Display)]
#[display("its server had not finished answering when the step ended")]
pub struct Abandoned;

impl std::error::Error for Abandoned {}
