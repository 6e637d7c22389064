//! Keeps secrets, and the proxy's certificate, out of what a step makes.

use std::io::{BufRead, BufReader, Read, Write};
use std::path::Path;

use anyhow::Result;
use memchr::memmem;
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
    pub fn first_in(all: &[Self], content: impl Read) -> Result<Option<&Self>> {
        if all.is_empty() {
            return Ok(None);
        }
        let mut search = Search::new(all);
        let mut content = BufReader::with_capacity(1 << 16, content);
        while search.found.is_none() && !content.fill_buf()?.is_empty() {
            search.write_all(content.buffer())?;
            content.consume(content.buffer().len());
        }
        Ok(search.found)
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

/// Looks through the pieces that are written to it.
pub struct Search<'a> {
    all: &'a [Forbidden],
    /// The end of the pieces so far, in which a match may start.
    seam: Vec<u8>,
    pub found: Option<&'a Forbidden>,
}

impl<'a> Search<'a> {
    pub fn new(all: &'a [Forbidden]) -> Self {
        Self { all, seam: Vec::new(), found: None }
    }
}

impl Write for Search<'_> {
    fn write(&mut self, piece: &[u8]) -> std::io::Result<usize> {
        let longest = self.all.iter().map(|one| one.bytes.len()).max().unwrap_or(0);
        let (start, rest) = piece.split_at(longest.min(piece.len()));
        self.seam.extend(start);
        let is_in = |one: &&Forbidden| [&self.seam, piece].iter().any(|it| memmem::find(it, &one.bytes).is_some());
        self.found = self.found.or_else(|| self.all.iter().find(is_in));
        self.seam.extend(&rest[rest.len().saturating_sub(longest)..]);
        self.seam.drain(..self.seam.len().saturating_sub(longest));
        Ok(piece.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

#[test]
fn a_secret_is_found_wherever_the_pieces_end() {
    let all = [Forbidden { bytes: b"secret".into(), what: String::new() }];
    let is_in = |text: &str, size: usize| {
        let mut search = Search::new(&all);
        text.as_bytes().chunks(size).for_each(|piece| search.write_all(piece).unwrap());
        search.found.is_some()
    };
    for size in 1..40 {
        assert!(is_in("the first of its secrets ends here", size), "{size}");
        assert!(!is_in("sec, and much later ret; secre-t", size), "{size}");
    }
}
