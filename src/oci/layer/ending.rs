//! Where a deflate stream ends, which is all that splicing must know of it beside its content.

use std::io::{self, BufRead};

use serde::{Deserialize, Serialize};

use super::inflate::BlockInflater;

/// In bits from the stream's start.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Ending {
    pub(super) last_block: u64,
    pub(super) end: u64,
}

impl Ending {
    /// Fails unless the raw `stream` inflates to `size` bytes with this `crc`.
    pub fn of(mut stream: impl BufRead, size: u64, crc: u32) -> io::Result<Self> {
        let mut inflater = BlockInflater::new()?;
        let mut inflated = vec![0; 1 << 18];
        let mut actual_crc = crc32fast::Hasher::new();
        let (mut consumed, mut produced, mut last_block) = (0, 0, 0);
        while produced <= size {
            let step = inflater.step(stream.fill_buf()?, &mut inflated)?;
            stream.consume(step.consumed);
            consumed += step.consumed as u64;
            produced += step.produced as u64;
            actual_crc.update(&inflated[..step.produced]);
            match step.boundary {
                Some(boundary) if !boundary.was_last_block => last_block = consumed * 8 - boundary.unused_bits,
                Some(boundary) if (produced, actual_crc.clone().finalize()) == (size, crc) => {
                    return Ok(Self { last_block, end: consumed * 8 - boundary.unused_bits });
                }
                None if step.consumed + step.produced > 0 => {}
                _ => break,
            }
        }
        Err(io::Error::new(io::ErrorKind::InvalidData, "the deflate stream does not have its stated content"))
    }
}
