//! Raw inflation that stops at each block's end and says where that is. Only zlib's C interface
//! reports this.

use std::io;

use libz_rs_sys as zlib;

/// Boxed, because zlib keeps a pointer to the stream.
pub struct BlockInflater(Box<zlib::z_stream>);

pub struct Step {
    pub consumed: usize,
    pub produced: usize,
    pub boundary: Option<Boundary>,
}

pub struct Boundary {
    /// How many of the consumed bits lie beyond the block.
    pub unused_bits: u64,
    pub was_last_block: bool,
}

impl BlockInflater {
    pub fn new() -> io::Result<Self> {
        let mut stream = Box::new(zlib::z_stream::default());
        let size = size_of::<zlib::z_stream>() as i32;
        // SAFETY: the stream is initialised, and negative window bits select raw deflate.
        let status = unsafe { zlib::inflateInit2_(&mut *stream, -15, zlib::zlibVersion(), size) };
        if status != zlib::Z_OK {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        Ok(Self(stream))
    }

    pub fn step(&mut self, input: &[u8], output: &mut [u8]) -> io::Result<Step> {
        let stream = &mut *self.0;
        let length = |bytes: &[u8]| u32::try_from(bytes.len()).map_err(io::Error::other);
        (stream.next_in, stream.avail_in) = (input.as_ptr(), length(input)?);
        (stream.avail_out, stream.next_out) = (length(output)?, output.as_mut_ptr());
        // SAFETY: both buffers outlive the call, and their lengths were just set.
        let status = unsafe { zlib::inflate(stream, zlib::Z_BLOCK) };
        if status != zlib::Z_OK && status != zlib::Z_BUF_ERROR {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "the deflate stream is damaged"));
        }
        let state = stream.data_type;
        Ok(Step {
            consumed: input.len() - stream.avail_in as usize,
            produced: output.len() - stream.avail_out as usize,
            boundary: (state & 128 != 0)
                .then_some(Boundary { unused_bits: (state & 63) as u64, was_last_block: state & 64 != 0 }),
        })
    }
}

impl Drop for BlockInflater {
    fn drop(&mut self) {
        // SAFETY: `new` initialised the stream, and nothing uses it after this.
        unsafe { zlib::inflateEnd(&mut *self.0) };
    }
}
