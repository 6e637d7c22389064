//! Lets equal work run once, where only the inputs' contents show that it is equal.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use crate::platform::held;
use crate::platform::store::Digest;

#[derive(Default)]
pub struct InFlight(Mutex<HashMap<Digest, Arc<Mutex<()>>>>);

impl InFlight {
    /// Waits for other work with this key. `work` then finds that one's result in the store.
    pub fn alone<T>(&self, key: Digest, work: impl FnOnce() -> T) -> T {
        let turn = held(&self.0).entry(key).or_default().clone();
        let _own_turn = held(&turn);
        work()
    }
}
