//! Tells a backfill which of the deaths that it finds the ledger has already counted.
//!
//! A small ledger's identities are read once, and shared by the backfills of all queues. A large one is asked about
//! each batch, so that the memory does not grow with the ledger.

use std::sync::Arc;

use tokio::time::Instant;

use super::context::WatchContext;
use crate::model::{Identity, Span, Time};
use crate::sources::{Known, SourceError};

/// How far a worker's clock may be ahead of dlqd's for its stamps to be believed.
const MAX_CLOCK_LEAD: Span = Span::from_days(1);

pub enum CountedDeaths {
    /// `not_before` is when the queue's previous backfill ended. An earlier reading lacks what that one found.
    NotRead {
        not_before: Option<Instant>,
    },
    All(Arc<Known>),
    TooMany,
}

/// A death that the ledger may have counted.
pub struct FoundDeath {
    pub identity: Identity,
    /// The time of death that the job states.
    stamped_at: Time,
}

impl FoundDeath {
    pub fn new(identity: Identity, stamped_at: Time) -> Self {
        // A stamp from the future says nothing about when dlqd first saw the death.
        Self { identity, stamped_at: if stamped_at > Time::now() + MAX_CLOCK_LEAD { Time::EPOCH } else { stamped_at } }
    }
}

impl CountedDeaths {
    /// For each death, whether the ledger has counted it. One from before the ledger's oldest record is taken as counted.
    pub async fn look_up(&mut self, context: &WatchContext, deaths: &[FoundDeath]) -> Result<Vec<bool>, SourceError> {
        if deaths.is_empty() {
            return Ok(Vec::new());
        }
        if let Self::NotRead { not_before } = *self {
            *self = context.counted_deaths(not_before).await?.map_or(Self::TooMany, Self::All);
        }
        let counted = match self {
            Self::All(counted) => counted.clone(),
            _ => Arc::new(context.feed.known_among(deaths.iter().map(|death| death.identity).collect()).await?),
        };
        let first_watched = context.feed.first_watched();
        let is_counted =
            |it: &FoundDeath| counted.contains(it.identity) || it.stamped_at.max(first_watched) < counted.horizon;
        Ok(deaths.iter().map(is_counted).collect())
    }
}
