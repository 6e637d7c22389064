//! Where a deflate stream ends, which is all that splicing must know of it beside its content.

use std::io::{self, BufRead};

use serde::{Deserialize, Serialize};

use super::inflate::{BlockInflater, Boundary, ends_early};

/// In bits from the stream's start.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Ending {
    pub(super) last_block: u64,
    pub(super) end: u64,
}

impl Ending {
    /// Fails unless the raw `stream` inflates to `size` bytes with this `crc`.
    pub fn of(mut stream: impl BufRead, size: u64, crc: u32) -> io::Result<Self> {
        let mut inflater = BlockInflater::new(size, crc)?;
        let mut inflated = vec![0; 1 << 18];
        let mut last_block = 0;
        loop {
            let step = inflater.step(stream.fill_buf()?, &mut inflated)?;
            stream.consume(step.consumed);
            match step.boundary {
                Some(Boundary::NextBlock(start)) => last_block = start,
                Some(Boundary::End(end)) => return Ok(Self { last_block, end }),
                None if step.consumed + step.produced == 0 => return Err(ends_early()),
                None => {}
            }
        }
    }
}
