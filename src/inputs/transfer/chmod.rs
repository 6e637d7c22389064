//! A mode as chmod takes it.

use crate::text::checked_text;

checked_text!(Chmod, "a mode, such as \"755\" or \"u+x,go-w\"", |text| apply(text, 0, false).is_some());

impl Chmod {
    pub fn applied_to(&self, mode: u32, is_folder: bool) -> u32 {
        apply(self.as_str(), mode, is_folder).unwrap_or(mode)
    }
}

fn apply(text: &str, mode: u32, is_folder: bool) -> Option<u32> {
    if text.starts_with(|first: char| first.is_ascii_digit()) {
        return u32::from_str_radix(text, 8).ok().filter(|mode| *mode <= 0o7777);
    }
    let bits = |letters: &str, names: &str, values: &[u32]| {
        letters.chars().try_fold(0, |all, letter| Some(all | values[names.find(letter)?]))
    };
    text.split(',').try_fold(mode, |mode, clause| {
        let (who, rest) = clause.split_at(clause.find(['+', '-', '='])?);
        let whom = bits(if who.is_empty() { "a" } else { who }, "ugoa", &[0o4700, 0o2070, 0o1007, 0o7777])?;
        let search = if is_folder || mode & 0o111 != 0 { 0o111 } else { 0 };
        let rights = whom & bits(&rest[1..], "rwxXst", &[0o444, 0o222, 0o111, search, 0o6000, 0o1000])?;
        Some(match &rest[..1] {
            "+" => mode | rights,
            "-" => mode & !rights,
            _ => mode & !whom | rights,
        })
    })
}

#[test]
fn modes_are_octal_or_symbolic() {
    let found = ["0750", "+x", "u=rwX,go=rX", "o-r,g+ws", "8", "u", "u+q"].map(|text| apply(text, 0o644, false));
    assert_eq!(found, [Some(0o750), Some(0o755), Some(0o644), Some(0o2660), None, None, None]);
}
