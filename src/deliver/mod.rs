//! What is done with a finished image: checking it, publishing it, looking into it and starting it.

pub mod inspect;
pub mod launch;
pub mod publish;
pub mod verify;
