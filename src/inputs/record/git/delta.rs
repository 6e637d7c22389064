//! One object as git's instructions to copy from another. They are part of the image format, and must not change.

use std::collections::HashMap;

const BLOCK: usize = 16;
const LONGEST_INSERT: usize = 127;
const LONGEST_COPY: usize = 0xFFFF;

/// `base` is shorter than 4 GiB.
pub fn between(base: &[u8], target: &[u8]) -> Vec<u8> {
    let mut places = HashMap::with_capacity(base.len() / BLOCK);
    for (number, block) in base.chunks_exact(BLOCK).enumerate() {
        places.entry(block).or_insert(number * BLOCK);
    }
    let mut delta = [size(base.len()), size(target.len())].concat();
    let mut written = 0;
    let mut position = 0;
    while let Some(block) = target.get(position..position + BLOCK) {
        let Some(&found) = places.get(block) else {
            position += 1;
            continue;
        };
        let before = common(base[..found].iter().rev(), target[written..position].iter().rev());
        let after = common(base[found..].iter(), target[position..].iter());
        insert(&mut delta, &target[written..position - before]);
        copy(&mut delta, found - before, found + after);
        position += after;
        written = position;
    }
    insert(&mut delta, &target[written..]);
    delta
}

fn common<'a>(one: impl Iterator<Item = &'a u8>, other: impl Iterator<Item = &'a u8>) -> usize {
    one.zip(other).take_while(|(one, other)| one == other).count()
}

/// Seven bits to a byte, the lowest first.
pub fn size(mut number: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    while number >= 0x80 {
        bytes.push(number as u8 | 0x80);
        number >>= 7;
    }
    bytes.push(number as u8);
    bytes
}

fn insert(delta: &mut Vec<u8>, bytes: &[u8]) {
    for piece in bytes.chunks(LONGEST_INSERT) {
        delta.push(piece.len() as u8);
        delta.extend(piece);
    }
}

fn copy(delta: &mut Vec<u8>, start: usize, end: usize) {
    /// Four bytes of offset and two of length follow.
    const COPY: u8 = 0b1011_1111;
    for offset in (start..end).step_by(LONGEST_COPY) {
        delta.push(COPY);
        delta.extend((offset as u32).to_le_bytes());
        delta.extend(((end - offset).min(LONGEST_COPY) as u16).to_le_bytes());
    }
}
