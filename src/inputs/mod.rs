//! What reaches a step from outside its image: responses from the network, and copied or mounted files.

pub mod cut;
pub mod record;
pub mod transfer;
