//! One gzip member, made of freshly compressed chunks and of deflate streams taken over as they
//! are. One member matters: some readers stop after the first.

use std::io::{self, BufRead, BufReader, Read, Write};

use zlib_rs::{Deflate, DeflateFlush};

use super::ending::Ending;
use super::inflate::{BlockInflater, Boundary, ends_early};
use crate::platform::parallel;
use crate::platform::store::{Digest, Hasher};

/// No name, no time, unknown system.
const HEADER: [u8; 10] = [0x1F, 0x8B, 8, 0, 0, 0, 0, 0, 0, 255];
const EMPTY_LAST_BLOCK: [u8; 2] = [3, 0];
/// The length and its complement that end an empty stored block.
const EMPTY_STORED_BLOCK: [u8; 4] = [0, 0, 0xFF, 0xFF];
const LEVEL: i32 = 6;
/// Each chunk gets a fresh compressor, so the output does not depend on how writes were split.
const CHUNK: usize = 1 << 20;
/// Each has a few chunks in memory.
const MOST_WORKERS: usize = 8;
/// With more than one for each worker, they wait less for each other.
const CHUNKS_PER_WORKER: usize = 2;
const BUFFER: usize = 1 << 18;
/// The inflater may read this far ahead, so these bytes may still hold a block's header.
const HELD_BACK: usize = 16;

pub struct GzipWriter<W> {
    output: W,
    workers: usize,
    pending: Vec<u8>,
    compressed: Vec<u8>,
    inflated: Vec<u8>,
    crc: crc32fast::Hasher,
    hasher: Hasher,
    size: u64,
}

impl<W: Write> GzipWriter<W> {
    pub fn new(mut output: W, workers: usize) -> io::Result<Self> {
        output.write_all(&HEADER)?;
        Ok(Self {
            output,
            workers: workers.clamp(1, MOST_WORKERS),
            pending: Vec::new(),
            compressed: vec![0; BUFFER],
            inflated: vec![0; BUFFER],
            crc: crc32fast::Hasher::new(),
            hasher: Hasher::default(),
            size: 0,
        })
    }

    /// With all that was written so far in it. That ends a chunk, as a splice would.
    pub fn output(&mut self) -> io::Result<&W> {
        self.compress_pending().map(|()| &self.output)
    }

    fn compress_pending(&mut self) -> io::Result<()> {
        if self.pending.is_empty() {
            return Ok(());
        }
        let chunks = Vec::from_iter(self.pending.chunks(CHUNK));
        let compressed = match chunks[..] {
            [only] => compress(only).map(|bytes| vec![bytes]),
            _ => parallel::map(self.workers, &chunks, |chunk| compress(chunk)),
        };
        for bytes in compressed.map_err(io::Error::other)? {
            self.output.write_all(&bytes)?;
        }
        self.crc.update(&self.pending);
        self.hasher.update(&self.pending);
        self.size += self.pending.len() as u64;
        self.pending.clear();
        Ok(())
    }

    /// Appends a whole raw deflate stream that must inflate to `size` bytes with this `crc`.
    ///
    /// The stream is copied with its "last block" bit cleared, and an empty stored block after it
    /// brings the output back to a byte boundary. Returns how many of its first bytes are unchanged.
    pub fn splice(&mut self, mut stream: impl Read, size: u64, crc: u32) -> io::Result<u64> {
        self.compress_pending()?;
        let mut inflater = BlockInflater::new(size, crc)?;
        let window = &mut self.compressed[..BUFFER];
        let (mut filled, mut consumed, mut written, mut unchanged) = (0, 0, 0, 0);
        // In bits from the window's start. It is `None` once that bit has been cleared.
        let mut block_start = Some(0);
        let end = loop {
            let step = inflater.step(&window[consumed..filled], &mut self.inflated)?;
            consumed += step.consumed;
            self.hasher.update(&self.inflated[..step.produced]);
            if let Some(bit) = block_start.take_if(|bit| *bit / 8 < consumed) {
                window[bit / 8] &= !(1 << (bit % 8));
                unchanged = written + (bit / 8) as u64;
            }
            let in_window = |bit: u64| (bit - written * 8) as usize;
            match step.boundary {
                Some(Boundary::NextBlock(start)) => block_start = Some(in_window(start)),
                Some(Boundary::End(end)) => break in_window(end),
                None if consumed == filled && step.produced == 0 => {
                    let done = filled.saturating_sub(HELD_BACK);
                    self.output.write_all(&window[..done])?;
                    window.copy_within(done..filled, 0);
                    block_start = block_start.map(|bit| bit - done * 8);
                    consumed -= done;
                    written += done as u64;
                    filled = consumed + stream.read(&mut window[consumed..])?;
                    if filled == consumed {
                        return Err(ends_early());
                    }
                }
                None => {}
            }
        };
        self.output.write_all(&window[..end / 8])?;
        if end % 8 != 0 {
            fill_up(&mut self.output, window[end / 8], end % 8)?;
        }
        self.crc.combine(&crc32fast::Hasher::new_with_initial_len(crc, size));
        self.size += size;
        Ok(unchanged)
    }

    /// Gives the bytes that [`Self::splice`] would, and inflates nothing. `content` is what the stream inflates to.
    pub fn splice_with(
        &mut self,
        stream: impl Read,
        Ending { last_block, end }: Ending,
        content: impl Read,
        (size, crc): (u64, u32),
    ) -> io::Result<()> {
        self.compress_pending()?;
        let mut stream = BufReader::with_capacity(BUFFER, stream);
        copy_exactly(&mut stream, last_block / 8, &mut self.output)?;
        self.output.write_all(&[next_byte(&mut stream)? & !(1 << (last_block % 8))])?;
        // No block is so short as to end in the byte in which it starts.
        copy_exactly(&mut stream, end / 8 - last_block / 8 - 1, &mut self.output)?;
        if end % 8 != 0 {
            fill_up(&mut self.output, next_byte(&mut stream)?, (end % 8) as usize)?;
        }

        let mut content = content.take(size);
        let mut actual_crc = crc32fast::Hasher::new();
        while let count @ 1.. = content.read(&mut self.inflated)? {
            actual_crc.update(&self.inflated[..count]);
            self.hasher.update(&self.inflated[..count]);
        }
        if content.limit() > 0 || actual_crc.clone().finalize() != crc {
            return Err(io::Error::other("an installed file has changed since its step ended"));
        }
        self.crc.combine(&actual_crc);
        self.size += size;
        Ok(())
    }

    /// Returns the output, and the digest of what it decompresses to.
    pub fn finish(mut self) -> io::Result<(W, Digest)> {
        self.compress_pending()?;
        self.output.write_all(&EMPTY_LAST_BLOCK)?;
        self.output.write_all(&self.crc.finalize().to_le_bytes())?;
        self.output.write_all(&(self.size as u32).to_le_bytes())?;
        Ok((self.output, self.hasher.finish()))
    }
}

/// Writes a stream's last `byte`, of which so many `bits` are its own, and an empty stored block.
fn fill_up(output: &mut impl Write, byte: u8, bits: usize) -> io::Result<()> {
    // The stored block's header is three zero bits, which may spill into another byte.
    let last = [byte & ((1 << bits) - 1), 0];
    output.write_all(&last[..if bits > 5 { 2 } else { 1 }])?;
    output.write_all(&EMPTY_STORED_BLOCK)
}

fn next_byte(stream: &mut impl Read) -> io::Result<u8> {
    let mut byte = [0];
    stream.read_exact(&mut byte).map(|()| byte[0])
}

fn copy_exactly(stream: &mut impl BufRead, count: u64, output: &mut impl Write) -> io::Result<()> {
    let mut part = stream.take(count);
    while let piece @ [_, ..] = part.fill_buf()? {
        output.write_all(piece)?;
        let length = piece.len();
        part.consume(length);
    }
    if part.limit() > 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(()) }
}

fn compress(chunk: &[u8]) -> anyhow::Result<Vec<u8>> {
    let mut deflate = Deflate::new(LEVEL, false, 15);
    // zlib may end its blocks otherwise if it runs short of room, so there is plenty.
    let mut compressed = vec![0; chunk.len() + chunk.len() / 4 + 1024];
    let status = deflate.compress(chunk, &mut compressed, DeflateFlush::SyncFlush);
    let length = deflate.total_out() as usize;
    let is_whole = deflate.total_in() == chunk.len() as u64 && length < compressed.len();
    anyhow::ensure!(status.is_ok() && is_whole, "the compressor failed");
    compressed.truncate(length);
    Ok(compressed)
}

impl<W: Write> Write for GzipWriter<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let batch = if self.workers == 1 { CHUNK } else { CHUNK * CHUNKS_PER_WORKER * self.workers };
        let count = bytes.len().min(batch - self.pending.len());
        self.pending.extend_from_slice(&bytes[..count]);
        if self.pending.len() == batch {
            self.compress_pending()?;
        }
        Ok(count)
    }

    /// Does nothing, as a flush would change the output.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use flate2::read::GzDecoder;
    use flate2::write::DeflateEncoder;
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    /// Bytes drawn from `alphabet` values, so from very compressible to not at all.
    fn noise(mut state: u64, length: usize, alphabet: u64) -> Vec<u8> {
        let mut next = || {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
            ((state >> 33) % alphabet) as u8
        };
        (0..length).map(|_| next()).collect()
    }

    fn deflate(data: &[u8], level: u32, flush_every: usize) -> Vec<u8> {
        let mut encoder = DeflateEncoder::new(Vec::new(), flate2::Compression::new(level));
        for (position, piece) in data.chunks(flush_every).enumerate() {
            if position > 0 {
                encoder.flush().unwrap();
            }
            encoder.write_all(piece).unwrap();
        }
        encoder.finish().unwrap()
    }

    /// Gives at most so many bytes a read, which moves the window's edges about.
    struct Trickle<'a>(&'a [u8], usize);

    impl Read for Trickle<'_> {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            let most = buffer.len().min(self.1);
            self.0.read(&mut buffer[..most])
        }
    }

    /// With a decoder that stops after one member.
    fn gunzip(bytes: &[u8]) -> Vec<u8> {
        let mut data = Vec::new();
        GzDecoder::new(bytes).read_to_end(&mut data).unwrap();
        data
    }

    proptest! {
        #![proptest_config(Config { cases: 96, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn splicing_decodes_to_the_same_as_plain_compression(
            members in prop::collection::vec(
                (any::<u64>(), prop_oneof![0..40usize, 0..5000usize, 0..700_000usize], 1..=256u64, 0..=9u32,
                 prop_oneof![50..3000usize, Just(usize::MAX)], 0..600usize),
                0..6,
            ),
            read_size in prop_oneof![1..20usize, 1..400_000usize],
        ) {
            let mut writers = [(); 4].map(|()| GzipWriter::new(Vec::new(), 1).unwrap());
            let mut expected = Vec::new();
            for (seed, length, alphabet, level, flush_every, gap) in members {
                let (between, data) = (noise(!seed, gap, 7), noise(seed, length, alphabet));
                let (stream, crc) = (deflate(&data, level, flush_every), crc32fast::hash(&data));
                writers.iter_mut().for_each(|writer| writer.write_all(&between).unwrap());
                writers[0].write_all(&data).unwrap();
                let start = writers[1].output().unwrap().len();
                let same = writers[1].splice(stream.as_slice(), length as u64, crc).unwrap() as usize;
                prop_assert!(writers[1].output[start..][..same] == stream[..same]);
                writers[2].splice(Trickle(&stream, read_size), length as u64, crc).unwrap();
                let ending = Ending::of(BufReader::new(Trickle(&stream, read_size)), length as u64, crc).unwrap();
                writers[3].splice_with(stream.as_slice(), ending, data.as_slice(), (length as u64, crc)).unwrap();
                expected.extend(between.into_iter().chain(data));
            }
            let [plain, spliced, trickled, unread] = writers.map(|writer| writer.finish().unwrap());
            prop_assert!(gunzip(&plain.0) == expected && gunzip(&spliced.0) == expected);
            prop_assert_eq!([plain.1, spliced.1], [Digest::of(&expected); 2]);
            prop_assert!(spliced == trickled && spliced == unread);
        }

        #[test]
        fn a_damaged_stream_is_refused_or_harmless(seed: u64, place in 0..100_000usize, bit in 0..8u8, cut: bool) {
            let data = noise(seed, 20_000, 20);
            let mut stream = deflate(&data, 6, 3000);
            let place = place % stream.len();
            if cut { stream.truncate(place) } else { stream[place] ^= 1 << bit }
            let mut writer = GzipWriter::new(Vec::new(), 1).unwrap();
            let (size, crc) = (data.len() as u64, crc32fast::hash(&data));
            let is_taken = writer.splice(stream.as_slice(), size, crc).is_ok();
            prop_assert_eq!(Ending::of(stream.as_slice(), size, crc).is_ok(), is_taken);
            if is_taken {
                prop_assert!(gunzip(&writer.finish().unwrap().0) == data);
            }
        }
    }

    #[test]
    fn a_stream_is_not_spliced_with_another_content() {
        let stream = deflate(b"right", 6, usize::MAX);
        let crc = crc32fast::hash(b"right");
        let ending = Ending::of(stream.as_slice(), 5, crc).unwrap();
        let is_taken = |content: &str| {
            GzipWriter::new(Vec::new(), 1).unwrap().splice_with(&*stream, ending, content.as_bytes(), (5, crc)).is_ok()
        };
        assert_eq!(["right", "wrong", "righ"].map(is_taken), [true, false, false]);
    }

    #[test]
    fn the_compressor_gives_its_golden_bytes_however_writes_are_split() {
        let data = noise(7, 3 * CHUNK + 12_345, 11);
        for (piece, workers) in [(4099, 1), (data.len(), 1), (4099, 3)] {
            let mut writer = GzipWriter::new(Vec::new(), workers).unwrap();
            data.chunks(piece).for_each(|piece| writer.write_all(piece).unwrap());
            assert_eq!(
                Digest::of(writer.finish().unwrap().0).hex(),
                "63420ce5aec6157cd16f466c2dc5c6cdc502a09b2de0adefbcfc8c92ca404b96"
            );
        }
    }
}
