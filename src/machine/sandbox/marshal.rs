//! Takes out of Python's bytecode what depends on the files that the same process compiled before.
//!
//! Python marks an object as shared if anything in the process refers to it. uv hands files to its workers in any order.

const IS_SHARED: u8 = 0x80;
const HEADER: usize = 16;
/// As Python's own limit.
const DEEPEST: usize = 2000;

/// `None` if it is not understood, and then nothing has changed.
pub fn even_out(bytes: &mut [u8]) -> Option<()> {
    // How many numbers a code object starts with, and how many objects follow its first line's number.
    let layout = match u16::from_le_bytes(*bytes.first_chunk()?) {
        3390..3400 => (5, 1),
        3400..3450 => (6, 1),
        3490..3700 => (5, 2),
        _ => return None,
    };
    let mut reader =
        Reader { bytes, position: HEADER, layout, shared: Vec::new(), references: Vec::new(), letters: Vec::new() };
    reader.object(0)?;
    let Reader { position, shared, references, letters, .. } = reader;
    let mut is_used = vec![false; shared.len()];
    for (_, number) in &references {
        *is_used.get_mut(*number)? = true;
    }
    if position != bytes.len() {
        return None;
    }

    let mut new_numbers = Vec::new();
    let mut next = 0u32;
    for (place, is_used) in shared.into_iter().zip(is_used) {
        new_numbers.push(next);
        if is_used {
            next += 1;
        } else {
            bytes[place] &= !IS_SHARED;
        }
    }
    for (place, number) in references {
        bytes[place..place + 4].copy_from_slice(&new_numbers[number].to_le_bytes());
    }
    for place in letters {
        bytes[place] = bytes[place] & IS_SHARED | b'Z';
    }
    Some(())
}

struct Reader<'a> {
    bytes: &'a [u8],
    position: usize,
    layout: (usize, usize),
    /// Where the objects that are marked as shared start. A reference has its object's number in this list.
    shared: Vec<usize>,
    /// Where each reference has its number, and that number.
    references: Vec<(usize, usize)>,
    /// Where the texts of at most one letter start. A process has one copy of each, which any file may have interned.
    letters: Vec<usize>,
}

impl Reader<'_> {
    fn take(&mut self, count: usize) -> Option<&[u8]> {
        let taken = self.bytes.get(self.position..self.position.checked_add(count)?)?;
        self.position += count;
        Some(taken)
    }

    fn number(&mut self) -> Option<usize> {
        Some(i32::from_le_bytes(*self.take(4)?.first_chunk()?).unsigned_abs() as usize)
    }

    fn small_number(&mut self) -> Option<usize> {
        Some(self.take(1)?[0].into())
    }

    fn objects(&mut self, count: usize, depth: usize) -> Option<()> {
        (0..count).try_for_each(|_| self.object(depth + 1))
    }

    fn object(&mut self, depth: usize) -> Option<()> {
        let start = self.position;
        let kind = self.take(1).filter(|_| depth < DEEPEST)?[0];
        self.shared.extend((kind & IS_SHARED != 0).then_some(start));
        let length = match kind & !IS_SHARED {
            b'N' | b'F' | b'T' | b'S' | b'.' => 0,
            b'i' => 4,
            b'g' => 8,
            b'y' => 16,
            b'l' => 2 * self.number()?,
            b's' | b't' | b'u' | b'a' | b'A' => self.number()?,
            b'z' | b'Z' => {
                let length = self.small_number()?;
                self.letters.extend((length <= 1).then_some(start));
                length
            }
            b'r' => {
                let number = self.number()?;
                self.references.push((start + 1, number));
                0
            }
            b')' => return self.small_number().and_then(|count| self.objects(count, depth)),
            b'(' | b'[' | b'<' | b'>' => return self.number().and_then(|count| self.objects(count, depth)),
            b':' => return self.objects(3, depth),
            b'c' => return self.code(depth),
            _ => return None,
        };
        self.take(length).map(drop)
    }

    fn code(&mut self, depth: usize) -> Option<()> {
        let (numbers, last_objects) = self.layout;
        self.take(4 * numbers)?;
        self.objects(8, depth)?;
        self.take(4)?;
        self.objects(last_objects, depth)
    }
}

#[test]
fn only_what_is_referred_to_stays_shared() {
    let file = |objects: &[u8]| [&3495u16.to_le_bytes()[..], &[0; 14], objects].concat();
    let mut bytes = file(b"\xa9\x03\xfa\x01a\xfa\x02bcr\x02\0\0\0");
    even_out(&mut bytes).unwrap();
    assert_eq!(bytes, file(b")\x03Z\x01a\xfa\x02bcr\0\0\0\0"));
    assert!(even_out(&mut file(b")\x01r\x05\0\0\0")).is_none());
}
