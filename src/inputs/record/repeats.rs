//! A request that one run makes more than once: when its server is asked again, and when a lock cannot hold the answers.

use std::sync::Arc;

use super::arrival::{Arrival, End};
use super::response::Response;
use crate::platform::store::Digest;

/// A step that asks more often than this for one small response is waiting for it to change.
const REPEATS_OF_POLLING: u32 = 5;
const LARGEST_POLLED: u64 = 1 << 20;

#[derive(Clone)]
pub enum Source {
    Known(Box<Response>),
    Server(Arc<Arrival>),
}

/// What a request has beyond what a lock may say of it.
#[derive(Clone, Copy)]
pub struct Occasion {
    pub credentials: Digest,
    pub only_reads: bool,
    pub is_for_a_range: bool,
}

pub struct Repeats {
    /// Where it was last answered from.
    pub source: Source,
    pub count: u32,
    credentials: Digest,
    /// The earlier answers that were not replaced for being outdated, and so must equal the last.
    others: Vec<Arc<Arrival>>,
}

impl Repeats {
    pub fn first(source: Source, occasion: Occasion) -> Self {
        Self { source, count: 1, credentials: occasion.credentials, others: Vec::new() }
    }

    /// Whether its server may take it for another request than the last.
    fn is_another(&self, occasion: Occasion) -> bool {
        matches!(self.source, Source::Server(_)) && (!occasion.only_reads || occasion.credentials != self.credentials)
    }

    /// With no lock in the making, nothing is gained by giving a small answer twice.
    pub fn is_worth_asking_again(&self, occasion: Occasion, is_for_a_lock: bool) -> bool {
        let is_waiting = self.count > REPEATS_OF_POLLING || !(is_for_a_lock || occasion.is_for_a_range);
        let is_polled = |response: &Response| is_waiting && response.size < Some(LARGEST_POLLED);
        let is_outdated = match &self.source {
            Source::Known(response) => response.made.is_none() && is_polled(response),
            Source::Server(arrival) => match arrival.end() {
                None => false,
                Some(End::Failed(..)) => true,
                Some(End::Recorded(response) | End::RecordedWithout(response, _)) => {
                    response.status >= 400 || is_polled(&response)
                }
            },
        };
        is_outdated || self.is_another(occasion)
    }

    pub fn answer_from(&mut self, source: Source, occasion: Occasion) {
        if let Source::Server(earlier) = &self.source
            && self.is_another(occasion)
        {
            self.others.push(earlier.clone());
        }
        self.source = source;
        self.credentials = occasion.credentials;
    }

    /// Whether the step got two answers, of which a replay could give it only one.
    pub fn is_ambiguous(&self) -> bool {
        // A token service's answers always differ, and a replay needs none of its tokens.
        let body_of = |arrival: &Arc<Arrival>| match arrival.end()? {
            End::Recorded(response) => response.is_success().then_some(response.sha256),
            _ => None,
        };
        let Source::Server(last) = &self.source else { return false };
        body_of(last).is_some_and(|last| self.others.iter().filter_map(body_of).any(|other| other != last))
    }
}
