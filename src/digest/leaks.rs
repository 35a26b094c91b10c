//! Decides whether a cause is a slow leak: one that kills jobs steadily, at a rate that may be too low for an alert.
//!
//! The constants trade a short digest against an early mention. They are estimates, and not fitted to real traffic.

use super::report::DigestCause;
use crate::model::{Span, Time};

/// The fewest dead letters in a period that make a leak. With fewer, every rare error would be one.
const MIN_DEAD_LETTERS: u64 = 10;
/// A cause is steady if it had dead letters in this many different hours. It is less than a working day, so that
/// a job type that is idle at night can leak too.
const STEADY_HOURS: u32 = 6;
/// A cause that began lately needs only this many hours, if that is half of its life. Two could be one short burst.
const STEADY_HOURS_WHEN_YOUNG: u32 = 3;
/// For this long after its first dead letter, a steady cause is a leak whatever its share. After that it is routine.
const RECENT: Span = Span::from_days(7);
/// For how long a cause must have been absent to count as recent. Without this, every everyday error would be a leak
/// in dlqd's first week. A longer time overlooks more of the leaks that begin on its first day.
const MIN_ABSENCE: Span = Span::from_hours(3);
/// The share of a job type's jobs that is worth a line every day. Less would list every job type's everyday errors.
const NOTABLE_SHARE: f64 = 0.005;
/// How many times its usual count a cause needs in order to be growing. Traffic alone often varies by less than this.
const GROWTH: f64 = 2.0;
/// The standard deviations by which the count must also exceed that, so that small counts do not grow by chance.
const GROWTH_DEVIATIONS: f64 = 3.0;

/// How a cause's dead letters are spread over time.
pub struct Spread {
    /// The number of different hours in the period in which it had one.
    pub active_hours: u32,
    /// For how long dlqd had watched the queue before the cause's first dead letter. `None` if the backlog had one.
    pub absent_for: Option<Span>,
}

pub fn is_leak(cause: &DigestCause, spread: &Spread, now: Time) -> bool {
    let age = now - cause.first_seen;
    let fills_half_its_life = Span::from_hours(2 * i64::from(spread.active_hours)) >= age;
    let is_steady =
        spread.active_hours >= STEADY_HOURS || (spread.active_hours >= STEADY_HOURS_WHEN_YOUNG && fills_half_its_life);
    let is_recent = age < RECENT && spread.absent_for.is_some_and(|absent| absent >= MIN_ABSENCE);
    let has_notable_share = cause.failure_share.is_some_and(|share| share >= NOTABLE_SHARE);
    cause.dead_letters >= MIN_DEAD_LETTERS && is_steady && (is_recent || has_notable_share || is_growing(cause))
}

fn is_growing(cause: &DigestCause) -> bool {
    let Some(usual) = cause.usual else { return false };
    let limit = GROWTH * usual;
    cause.dead_letters as f64 > limit + GROWTH_DEVIATIONS * limit.sqrt()
}
