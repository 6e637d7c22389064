//! The lines of git's protocol, versions 0 and 2. Each starts with its length in four hex digits.

use std::io::Read;

pub const FLUSH: &[u8] = b"0000";
/// Of a pack, in one line.
pub const LONGEST_PIECE: u64 = 65_515;
const ID_LENGTH: usize = 40;

/// What a line of a reply carries.
pub enum Band<'a> {
    Data(&'a [u8]),
    Progress,
    Failure(&'a [u8]),
    Other,
}

impl<'a> Band<'a> {
    pub fn of(line: &'a [u8]) -> Self {
        match &line[4..] {
            [1, bytes @ ..] => Self::Data(bytes),
            [2, ..] => Self::Progress,
            [3, message @ ..] => Self::Failure(message),
            _ => Self::Other,
        }
    }
}

/// The repository that a request for `url` reads, if it is one of git's.
pub fn repository_of(url: &str) -> Option<&str> {
    url.strip_suffix("/git-upload-pack").or_else(|| url.strip_suffix("/info/refs?service=git-upload-pack"))
}

/// With its length. `None` at the end, and at anything that is no such line.
pub fn read_line(input: &mut impl Read) -> Option<Vec<u8>> {
    let mut line = vec![0; 4];
    input.read_exact(&mut line).ok()?;
    let length = usize::from_str_radix(str::from_utf8(&line).ok()?, 16).ok()?;
    // The lengths below four stand for the marks between sections.
    line.resize(length.max(4), 0);
    input.read_exact(&mut line[4..]).ok()?;
    Some(line)
}

pub fn lines(mut bytes: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    std::iter::from_fn(move || read_line(&mut bytes))
}

pub fn data_line(piece: &[u8]) -> Vec<u8> {
    [format!("{:04x}\x01", piece.len() + 5).as_bytes(), piece].concat()
}

/// Whether it names a commit at which a shallow history ends. Those come in any order.
pub fn is_boundary(line: &[u8]) -> bool {
    line[4..].starts_with(b"shallow ") || line[4..].starts_with(b"unshallow ")
}

/// The IDs of the objects that a request asks for. Those of a repository with SHA-256 are not found.
pub fn wants(request: &[u8]) -> impl Iterator<Item = &str> {
    let words = str::from_utf8(request).unwrap_or_default().split("want ").skip(1);
    words.filter_map(|rest| rest.split([' ', '\n']).next()).filter(|id| id.len() == ID_LENGTH)
}

/// A thin pack cannot be read without the client's objects. The option in its place is as long, and harmless.
pub fn without_thin_pack(request: &[u8]) -> Vec<u8> {
    String::from_utf8_lossy(request).replace("thin-pack", "ofs-delta").into()
}

/// The name of the ref that a line of a server's list is about.
pub fn ref_in(line: &[u8]) -> Option<&str> {
    let (id, rest) = str::from_utf8(&line[4..]).ok()?.split_once(' ')?;
    let is_id = id.len() == ID_LENGTH && id.bytes().all(|letter| letter.is_ascii_hexdigit());
    rest.split([' ', '\0', '\n']).next().filter(|_| is_id)
}
