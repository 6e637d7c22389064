//! Replacing the folder that a package was built in by the one that it is installed in.

use std::io::{self, Read};

use anyhow::{Result, ensure};
use memchr::memmem;

/// What the kernel reads of a script's first line, in its older versions.
const LONGEST_SHEBANG: usize = 127;
const CHUNK: u64 = 1 << 20;

fn replaced(bytes: &[u8], from: &str, to: &str) -> Vec<u8> {
    let (mut result, mut done) = (Vec::with_capacity(bytes.len()), 0);
    for start in memmem::find_iter(bytes, from) {
        result.extend([&bytes[done..start], to.as_bytes()].concat());
        done = start + from.len();
    }
    result.extend(&bytes[done..]);
    result
}

pub fn in_text(bytes: &[u8], placeholder: &str, prefix: &str) -> Vec<u8> {
    let text = replaced(bytes, placeholder, prefix);
    let (line, rest) = text.split_at(memchr::memchr(b'\n', &text).unwrap_or(text.len()));
    if !line.starts_with(b"#!") || line.len() <= LONGEST_SHEBANG {
        return text;
    }
    let program = line.split(|byte| *byte == b' ').next().unwrap_or_default();
    [b"#!/usr/bin/env ", &line[memchr::memrchr(b'/', program).map_or(2, |slash| slash + 1)..], rest].concat()
}

/// Keeps the file's length, by padding each C string that it changes. A file may be larger than memory.
pub struct InBinary<'a, R> {
    input: R,
    placeholder: &'a str,
    prefix: &'a str,
    ready: io::Cursor<Vec<u8>>,
    /// The end of what was read, which may be the start of a placeholder.
    held: Vec<u8>,
    /// How much shorter the present string has become.
    owed: usize,
}

impl<'a, R: Read> InBinary<'a, R> {
    pub fn new(input: R, placeholder: &'a str, prefix: &'a str) -> Result<Self> {
        ensure!(
            prefix.len() <= placeholder.len(),
            "it has room for a prefix of {} bytes; shorten `prefix` in [conda]",
            placeholder.len()
        );
        Ok(Self { input, placeholder, prefix, ready: io::Cursor::default(), held: Vec::new(), owed: 0 })
    }

    fn refill(&mut self) -> io::Result<()> {
        let has_ended = self.input.by_ref().take(CHUNK).read_to_end(&mut self.held)? < CHUNK as usize;
        let (bytes, finder) = (&self.held, memmem::Finder::new(self.placeholder));
        let end = bytes.len().saturating_sub(if has_ended { 0 } else { self.placeholder.len() });
        let (mut output, mut done) = (Vec::with_capacity(bytes.len()), 0);
        while done < end {
            let found = finder.find(&bytes[done..]).map(|at| done + at).filter(|at| *at < end);
            let plain = &bytes[done..found.unwrap_or(end)];
            let (string, rest) = plain.split_at(memchr::memchr(0, plain).unwrap_or(plain.len()));
            output.extend(string);
            if !rest.is_empty() {
                output.resize(output.len() + std::mem::take(&mut self.owed), 0);
                output.extend(rest);
            }
            done += plain.len();
            if found.is_some() {
                output.extend(self.prefix.as_bytes());
                self.owed += self.placeholder.len() - self.prefix.len();
                done += self.placeholder.len();
            }
        }
        if has_ended {
            output.resize(output.len() + std::mem::take(&mut self.owed), 0);
        }
        self.held.drain(..done);
        self.ready = io::Cursor::new(output);
        Ok(())
    }
}

impl<R: Read> Read for InBinary<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.ready.position() == self.ready.get_ref().len() as u64 {
            self.refill()?;
        }
        self.ready.read(buffer)
    }
}

#[test]
fn a_c_string_keeps_its_length_wherever_a_chunk_ends() {
    let (before, after) =
        (b"/long/old/a:/long/old/b\0rest\0/long/old", b"/new/a:/new/b\0\0\0\0\0\0\0\0\0\0\0rest\0/new\0\0\0\0\0");
    for gap in 0..50 {
        let (start, mut result) = (vec![1; CHUNK as usize - gap], Vec::new());
        InBinary::new(start.chain(&before[..]), "/long/old", "/new").unwrap().read_to_end(&mut result).unwrap();
        assert_eq!(&result[start.len()..], after, "{gap}");
    }
    assert!(InBinary::new(io::empty(), "/a", "/longer").is_err());
}

#[test]
fn a_first_line_that_grows_too_long_asks_env() {
    assert_eq!(in_text(b"#!/old/bin/python -u\n/old", "/old", "/new"), b"#!/new/bin/python -u\n/new");
    assert_eq!(in_text(b"#!/old/bin/python -u\nx", "/old", &"/a".repeat(70)), b"#!/usr/bin/env python -u\nx");
}
