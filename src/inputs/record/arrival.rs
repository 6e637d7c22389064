//! A response on its way from its server, which any number of the step's connections follow as it grows.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use super::response::Response;
use crate::platform::held;

#[derive(Default)]
pub struct Arrival {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    head: Option<Response>,
    /// Until the body is whole and in the store, so that a run of thousands of requests keeps few files open.
    file: Option<Arc<File>>,
    length: u64,
    end: Option<End>,
}

#[derive(Clone)]
pub enum End {
    Recorded(Response),
    /// The store has the body without its tokens, and the step needs them.
    RecordedWithout(Response, Arc<[u8]>),
    /// With the cause, and what the server answered if it did.
    Failed(String, Option<Response>),
}

/// What there is to send a client.
pub enum Start<'a> {
    Ended(End),
    Growing(Response, Follower<'a>),
}

impl Arrival {
    /// Lets clients start on the body, which is being written to `file`.
    pub fn begin(&self, head: Response, file: File) {
        let mut state = held(&self.state);
        state.head = Some(head);
        state.file = Some(Arc::new(file));
        self.changed.notify_all();
    }

    pub fn grow(&self, count: usize) {
        held(&self.state).length += count as u64;
        self.changed.notify_all();
    }

    pub fn finish(&self, end: End) {
        let mut state = held(&self.state);
        state.end = Some(end);
        state.file = None;
        self.changed.notify_all();
    }

    pub fn end(&self) -> Option<End> {
        held(&self.state).end.clone()
    }

    fn once(&self, is_ready: impl Fn(&State) -> bool) -> MutexGuard<'_, State> {
        let waited = self.changed.wait_while(held(&self.state), |state| state.end.is_none() && !is_ready(state));
        waited.unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits for the end, or for a head that is `enough` to answer with.
    pub fn start(&self, enough: impl Fn(&Response) -> bool) -> Start<'_> {
        let state = self.once(|state| state.head.as_ref().is_some_and(&enough));
        match (&state.end, state.head.clone().zip(state.file.clone())) {
            (None, Some((head, file))) => Start::Growing(head, Follower { arrival: self, file, position: 0 }),
            (end, _) => Start::Ended(end.clone().unwrap_or(End::Failed("it has no head".into(), None))),
        }
    }
}

pub struct Follower<'a> {
    arrival: &'a Arrival,
    file: Arc<File>,
    pub position: u64,
}

impl Read for Follower<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let state = self.arrival.once(|state| state.length > self.position);
        if let Some(End::Failed(cause, _)) = &state.end {
            return Err(io::Error::other(cause.clone()));
        }
        let ready = state.length.saturating_sub(self.position).min(buffer.len() as u64);
        drop(state);
        let count = self.file.read_at(&mut buffer[..ready as usize], self.position)?;
        self.position += count as u64;
        Ok(count)
    }
}
