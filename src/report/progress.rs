//! Lets any module report long work without knowing how it is shown.

use std::io::{self, Read};
use std::ops::Deref;
use std::sync::OnceLock;

/// One piece of work on screen. Dropping it ends it.
pub trait Meter: Send + Sync {
    fn advance(&self, bytes: u64);
    fn reset_to(&self, bytes: u64);
}

type Factory = Box<dyn Fn(&str, Option<u64>) -> Box<dyn Meter> + Send + Sync>;
static FACTORY: OnceLock<Factory> = OnceLock::new();

pub fn install(factory: Factory) {
    FACTORY.get_or_init(|| factory);
}

pub struct Task(Option<Box<dyn Meter>>);

impl Task {
    pub fn start(label: &str, total_bytes: Option<u64>) -> Self {
        Self(FACTORY.get().map(|factory| factory(label, total_bytes)))
    }

    pub fn silent() -> Self {
        Self(None)
    }

    pub fn advance(&self, bytes: u64) {
        if let Some(meter) = &self.0 {
            meter.advance(bytes);
        }
    }

    pub fn reset_to(&self, bytes: u64) {
        self.0.iter().for_each(|meter| meter.reset_to(bytes));
    }

    /// Like `watch`, for a reader that another thread takes.
    pub fn watch_shared<R: Read>(task: impl Deref<Target = Self>, inner: R) -> impl Read {
        Watched(inner, move |count| {
            task.advance(count);
            Ok(())
        })
    }

    /// Advances by what is read through the result.
    pub fn watch<R: Read>(&self, inner: R) -> impl Read {
        Self::watch_shared(self, inner)
    }
}

/// Tells its second part how many bytes each read gave. That may fail the read.
pub struct Watched<R, F>(pub R, pub F);

impl<R: Read, F: Fn(u64) -> io::Result<()>> Read for Watched<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        self.1(count as u64).map(|()| count)
    }
}
