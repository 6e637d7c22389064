//! Seeded choices for tests that build values by hand.

use crate::platform::store::Digest;

pub struct Dice {
    seed: u32,
    throws: u32,
}

impl Dice {
    pub fn new(seed: u32) -> Self {
        Self { seed, throws: 0 }
    }

    pub fn digest(&mut self) -> Digest {
        self.throws += 1;
        Digest::of(format!("{} {}", self.seed, self.throws))
    }

    pub fn below(&mut self, end: usize) -> usize {
        usize::from_str_radix(&self.digest().hex()[..8], 16).unwrap() % end
    }

    pub fn one_of<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    /// Three letters and digits, which are a valid name of any kind.
    pub fn word(&mut self) -> String {
        format!("w{}", &self.digest().hex()[..2])
    }

    pub fn parsed<T: std::str::FromStr<Err: std::fmt::Debug>>(&mut self) -> T {
        self.word().parse().unwrap()
    }
}
