//! Raw inflation that stops at each block's end and says where that is. Only zlib's C interface
//! reports this.

use std::io;

use libz_rs_sys as zlib;

/// It fails unless its stream gives the stated content.
pub struct BlockInflater {
    /// Boxed, because zlib keeps a pointer to it.
    stream: Box<zlib::z_stream>,
    stated_size: u64,
    stated_crc: u32,
    consumed: u64,
    produced: u64,
    crc: crc32fast::Hasher,
}

pub struct Step {
    pub consumed: usize,
    pub produced: usize,
    pub boundary: Option<Boundary>,
}

/// In bits from the stream's start.
pub enum Boundary {
    NextBlock(u64),
    End(u64),
}

pub fn ends_early() -> io::Error {
    invalid("the deflate stream ends early")
}

fn invalid(message: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message)
}

impl BlockInflater {
    pub fn new(stated_size: u64, stated_crc: u32) -> io::Result<Self> {
        let mut stream = Box::new(zlib::z_stream::default());
        let size = size_of::<zlib::z_stream>() as i32;
        // SAFETY: the stream is initialised, and negative window bits select raw deflate.
        let status = unsafe { zlib::inflateInit2_(&mut *stream, -15, zlib::zlibVersion(), size) };
        if status != zlib::Z_OK {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        Ok(Self { stream, stated_size, stated_crc, consumed: 0, produced: 0, crc: crc32fast::Hasher::new() })
    }

    pub fn step(&mut self, input: &[u8], output: &mut [u8]) -> io::Result<Step> {
        let stream = &mut *self.stream;
        let length = |bytes: &[u8]| u32::try_from(bytes.len()).map_err(io::Error::other);
        (stream.next_in, stream.avail_in) = (input.as_ptr(), length(input)?);
        (stream.avail_out, stream.next_out) = (length(output)?, output.as_mut_ptr());
        // SAFETY: both buffers outlive the call, and their lengths were just set.
        let status = unsafe { zlib::inflate(stream, zlib::Z_BLOCK) };
        if status != zlib::Z_OK && status != zlib::Z_BUF_ERROR {
            return Err(invalid("the deflate stream is damaged"));
        }
        let consumed = input.len() - stream.avail_in as usize;
        let produced = output.len() - stream.avail_out as usize;
        self.consumed += consumed as u64;
        self.produced += produced as u64;
        if self.produced > self.stated_size {
            return Err(invalid("it holds more than its stated size"));
        }
        self.crc.update(&output[..produced]);
        Ok(Step { consumed, produced, boundary: self.boundary()? })
    }

    fn boundary(&self) -> io::Result<Option<Boundary>> {
        const UNUSED_BITS: i32 = 63;
        const IN_LAST_BLOCK: i32 = 64;
        const AT_END_OF_BLOCK: i32 = 128;
        let state = self.stream.data_type;
        if state & AT_END_OF_BLOCK == 0 {
            return Ok(None);
        }
        let position = self.consumed * 8 - (state & UNUSED_BITS) as u64;
        if state & IN_LAST_BLOCK == 0 {
            return Ok(Some(Boundary::NextBlock(position)));
        }
        if (self.produced, self.crc.clone().finalize()) != (self.stated_size, self.stated_crc) {
            return Err(invalid("its size or checksum is not the stated one"));
        }
        Ok(Some(Boundary::End(position)))
    }
}

impl Drop for BlockInflater {
    fn drop(&mut self) {
        // SAFETY: `new` initialised the stream, and nothing uses it after this.
        unsafe { zlib::inflateEnd(&mut *self.stream) };
    }
}
