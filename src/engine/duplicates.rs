//! Recognises a death that has already been counted. Brokers and senders may both report one death twice.

use crate::ledger::{LedgerError, Reader};
use crate::model::{Identity, PUSH, Recent, Span, Time};

/// A repeat is recognised among at least this many of the latest deaths. Each takes 9 to 36 bytes.
const REMEMBERED_DEATHS: usize = 200_000;
const REMEMBERED_UNTIMED_DEATHS: usize = 100_000;
/// How long a pushed death that has no time is remembered. If the same job dies again within this time, it is taken
/// for a repeat. If a sender retries after this time, the death is counted twice.
const UNTIMED_REPEAT_WINDOW: Span = Span::from_mins(10);

/// The identities of recent deaths. At start they are read back from the journal.
pub(super) struct RecentDeaths {
    /// Identities that include the time of the death, and the idempotency keys of pushed batches.
    timed: Recent<()>,
    /// Identities that consist of only a queue and an id, each with the time at which it was counted.
    untimed: Recent<Time>,
}

impl RecentDeaths {
    pub fn load(ledger: &Reader, now: Time) -> Result<Self, LedgerError> {
        let mut timed = Recent::new(REMEMBERED_DEATHS);
        let mut loaded = 0;
        ledger.identities(None, Time::EPOCH, |_, identities| {
            for identity in identities {
                loaded += usize::from(timed.insert(identity.0, ()));
            }
            loaded < REMEMBERED_DEATHS
        })?;

        let mut untimed = Recent::new(REMEMBERED_UNTIMED_DEATHS);
        let mut loaded = 0;
        ledger.identities(Some(PUSH), now - UNTIMED_REPEAT_WINDOW, |seen_at, identities| {
            for identity in identities {
                loaded += usize::from(untimed.insert(identity.0, seen_at));
            }
            loaded < REMEMBERED_UNTIMED_DEATHS
        })?;
        Ok(Self { timed, untimed })
    }

    /// Remembers an identity that includes a time. Returns false if it is a repeat.
    pub fn insert_timed(&mut self, identity: Identity) -> bool {
        self.timed.insert(identity.0, ())
    }

    /// Remembers an identity that includes no time. Returns false if it is a repeat.
    pub fn insert_untimed(&mut self, identity: Identity, now: Time) -> bool {
        let is_new = self.untimed.get(identity.0).is_none_or(|counted_at| now - *counted_at > UNTIMED_REPEAT_WINDOW);
        if is_new {
            self.untimed.insert(identity.0, now);
        }
        is_new
    }
}
