//! Keeps secrets, and the proxy's certificate, out of what a step makes.

use std::io::Read;
use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::report::Problem;

const REFUSAL: &str = "which no image may";

/// Bytes that no file may hold.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Forbidden {
    pub bytes: Vec<u8>,
    /// Such as `the secret TOKEN`.
    pub what: String,
}

impl Forbidden {
    pub const CERTIFICATE: &str = "the proxy's certificate";

    /// The first of `all` that `content` has.
    pub fn first_in(all: &[Self], mut content: impl Read) -> Result<Option<&Self>> {
        let Some(longest) = all.iter().map(|one| one.bytes.len()).max() else { return Ok(None) };
        let mut window = Vec::new();
        while content.by_ref().take(1 << 18).read_to_end(&mut window)? > 0 {
            if let Some(found) = all.iter().find(|one| memchr::memmem::find(&window, &one.bytes).is_some()) {
                return Ok(Some(found));
            }
            window.drain(..window.len().saturating_sub(longest));
        }
        Ok(None)
    }

    pub fn refusal(&self, place: &str) -> Problem {
        let hint = if Path::new(place).iter().any(|part| part == ".git") {
            "a clone keeps its address: give it one without the secret, with `git remote set-url`, and remove its logs"
        } else if self.what == Self::CERTIFICATE {
            "remove that file in the same step, or make it in a step with no network, such as `RUN --network=none`"
        } else {
            "remove that file in the same step"
        };
        Problem::failed(format!("{place} holds {}, {REFUSAL}", self.what)).hint(hint)
    }

    /// An error comes out of the sandbox as text.
    pub fn is_refusal(error: &anyhow::Error) -> bool {
        Problem::of(error).message.ends_with(REFUSAL)
    }
}
