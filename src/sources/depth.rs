//! Compares the deaths that dlqd has counted with the depth that the broker shows, to find deaths that it missed.
//!
//! Depth is some seconds old, and a removal can hide an arrival. So the number of messages that dlqd has accounted for
//! is kept on the high side: it rises with every counted death, and falls only by removals that are certain. Any
//! depth beyond that number has surely not been counted. The account also estimates the age of the oldest message.
//!
//! On SQS this is the only count of deaths. On RabbitMQ a tap, which delivers a copy of each dead letter, may count too.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::Feed;
use super::interval::{Interval, TIMELINE_GRAIN, cheapest_merge};
use crate::intake::DeadLetter;
use crate::model::{Span, Time};

/// The longest that an arrival takes to show in the depth. It allows for brokers that collect statistics once a minute.
pub const LONGEST_LAG: Span = Span::from_mins(2);
/// A rise in depth over a longer time than this is spread over that time, so that catching up is not a burst.
pub const SPREAD_STEP: Span = Span::from_secs(20);
/// The most events that one rise is spread into. It bounds the size of a commit.
const MAX_SPREAD_STEPS: u64 = 500;
/// The most cohorts that are kept. More would give better ages, but all are written at each commit.
const MAX_COHORTS: usize = 32;

/// The messages of one dead letter queue that dlqd knows of, and when they arrived.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DepthAccount {
    /// How many of the messages in the queue were counted or are backlog. It is below zero while a tap has yet to
    /// deliver the copies of messages that have already left the queue.
    accounted: i64,
    last_depth: Option<u64>,
    /// When the backlog was measured. Until then, the depth says nothing about inflow.
    first_seen: Option<Time>,
    /// The accounted messages, grouped by arrival with the oldest first. Removals are assumed to take the oldest.
    cohorts: VecDeque<Cohort>,
}

/// Messages that arrived at about the same time. It is stored as a triple.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "(Time, Time, u64)", into = "(Time, Time, u64)")]
struct Cohort {
    first_at: Time,
    last_at: Time,
    count: u64,
}

/// Whether deaths that show in the depth may still come through a tap.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TapLag {
    NoTap,
    /// The tap has delivered everything that the previous reading of the depth could include.
    CaughtUp,
    /// The tap may hold copies that it has not delivered.
    Behind,
}

impl DepthAccount {
    pub fn first_seen(&self) -> Option<Time> {
        self.first_seen
    }

    /// The last reading of the depth. Before the first, it is what was accounted for since the backlog was measured.
    pub fn believed_depth(&self) -> Option<u64> {
        self.last_depth.or(self.first_seen.map(|_| self.accounted()))
    }

    /// Returns how many of the messages in the queue were counted or are backlog.
    pub fn accounted(&self) -> u64 {
        self.accounted.try_into().unwrap_or(0)
    }

    /// Accounts for the messages that were in the queue before dlqd watched it.
    pub fn take_backlog(&mut self, depth: u64, now: Time) {
        self.first_seen = Some(now);
        self.accounted = self.accounted.saturating_add_unsigned(depth);
        self.cohorts.push_front(Cohort { first_at: now, last_at: now, count: depth });
    }

    /// Accounts for deaths that the caller has counted.
    pub fn add_arrivals(&mut self, count: u64, at: Time) {
        self.accounted = self.accounted.saturating_add_unsigned(count);
        let arrivals = Cohort { first_at: at, last_at: at, count };
        match self.cohorts.back_mut() {
            Some(newest) if at - newest.first_at < TIMELINE_GRAIN => newest.absorb(arrivals),
            _ => self.cohorts.push_back(arrivals),
        }
        if self.cohorts.len() > MAX_COHORTS {
            self.merge_closest(at);
        }
    }

    /// Takes a new reading of the depth, and returns how many of the messages in the queue were never counted.
    /// The caller must pass that number to `count_rise`.
    pub fn read(&mut self, depth: u64, tap: TapLag, now: Time) -> u64 {
        let previous = self.last_depth.replace(depth);
        let fall = previous.unwrap_or(0).saturating_sub(depth);
        // The queue can hold no more than its depth, plus the arrivals that are too recent to show in it.
        let recent = self.cohorts.iter().filter(|cohort| now - cohort.last_at < LONGEST_LAG);
        let at_most = recent.fold(depth, |sum, cohort| sum.saturating_add(cohort.count));
        self.accounted = self.accounted.saturating_sub_unsigned(fall).min(at_most.try_into().unwrap_or(i64::MAX));
        self.drop_removed();
        // The part of the depth for which no tap can still deliver a copy.
        let final_depth = match (tap, previous) {
            (TapLag::NoTap, _) => depth,
            (TapLag::CaughtUp, Some(previous)) => previous.min(depth),
            (TapLag::CaughtUp | TapLag::Behind, _) => return 0,
        };
        final_depth.saturating_sub_signed(self.accounted)
    }

    /// Reports deaths of which only the number is known, spread evenly over the period in which they happened.
    /// `letter` holds what is true of all of them.
    pub fn count_rise(&mut self, count: u64, period: Interval, mut letter: DeadLetter<'_>, feed: &mut Feed) {
        let length = period.until - period.from;
        let steps = (length.millis() / SPREAD_STEP.millis()).unsigned_abs().max(1).min(count).min(MAX_SPREAD_STEPS);
        for step in 0..steps {
            let share = count / steps + u64::from(step < count % steps);
            let middle_of_step = Span::from_millis(length.millis() * (2 * step as i64 + 1) / (2 * steps as i64));
            letter.at = if length < SPREAD_STEP { period.until } else { period.from + middle_of_step };
            feed.died_many(&letter, share.try_into().unwrap_or(u32::MAX));
            self.add_arrivals(share, letter.at);
        }
    }

    /// Returns when the oldest message arrived. For backlog that is `first_seen`, although it is really older.
    pub fn oldest_arrival(&self) -> Option<Time> {
        self.cohorts.iter().find(|cohort| cohort.count > 0).map(|cohort| cohort.first_at)
    }

    /// Takes messages off the oldest cohorts until the cohorts hold only as many as are accounted for.
    fn drop_removed(&mut self) {
        let held = self.cohorts.iter().fold(0, |sum: u64, cohort| sum.saturating_add(cohort.count));
        let mut removed = held.saturating_sub(self.accounted());
        while let Some(oldest) = self.cohorts.front_mut() {
            if oldest.count > removed {
                // A cohort's messages are assumed to have arrived at an even pace.
                let length = (oldest.last_at - oldest.first_at).millis() as f64;
                oldest.first_at += Span::from_millis((length * removed as f64 / oldest.count as f64) as i64);
                oldest.count -= removed;
                return;
            }
            removed -= oldest.count;
            self.cohorts.pop_front();
        }
    }

    /// Merges the two neighbouring cohorts that lose the least precision, relative to their age.
    fn merge_closest(&mut self, now: Time) {
        let timeline = self.cohorts.iter().map(|cohort| Interval { from: cohort.first_at, until: cohort.last_at });
        let index = cheapest_merge(timeline, now);
        if let Some(later) = self.cohorts.remove(index) {
            self.cohorts[index - 1].absorb(later);
        }
    }
}

impl Cohort {
    fn absorb(&mut self, later: Self) {
        self.last_at = self.last_at.max(later.last_at);
        self.count = self.count.saturating_add(later.count);
    }
}

impl From<(Time, Time, u64)> for Cohort {
    fn from((first_at, last_at, count): (Time, Time, u64)) -> Self {
        Self { first_at, last_at, count }
    }
}

impl From<Cohort> for (Time, Time, u64) {
    fn from(cohort: Cohort) -> Self {
        (cohort.first_at, cohort.last_at, cohort.count)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::sources::rabbitmq::seeded;

    fn at(seconds: i64) -> Time {
        Time::from_millis(seconds * 1000)
    }

    fn with_backlog(depth: u64) -> DepthAccount {
        let mut account = DepthAccount::default();
        account.take_backlog(depth, at(0));
        account
    }

    /// Reads a depth and counts what was missed, as the watcher does.
    fn poll(account: &mut DepthAccount, depth: u64, tap: TapLag, seconds: i64) -> u64 {
        let uncounted = account.read(depth, tap, at(seconds));
        if uncounted > 0 {
            account.add_arrivals(uncounted, at(seconds));
        }
        uncounted
    }

    #[test]
    fn a_measured_backlog_is_believed_until_the_first_reading() {
        assert_eq!(DepthAccount::default().believed_depth(), None);
        let mut account = with_backlog(7);
        assert_eq!(account.believed_depth(), Some(7));
        poll(&mut account, 3, TapLag::NoTap, 5);
        assert_eq!(account.believed_depth(), Some(3));
    }

    #[test]
    fn rises_count_and_backlog_does_not() {
        let mut account = with_backlog(7);
        let counted: Vec<_> =
            (1..).zip([0, 7, 10, 2, 5]).map(|(n, depth)| poll(&mut account, depth, TapLag::NoTap, n * 10)).collect();
        assert_eq!(counted, [0, 0, 3, 0, 3]);
    }

    #[test]
    fn what_a_tap_missed_is_counted_once_it_has_caught_up() {
        let mut account = with_backlog(0);
        assert_eq!(poll(&mut account, 50, TapLag::Behind, 10), 0);
        account.add_arrivals(20, at(11));
        assert_eq!(poll(&mut account, 50, TapLag::CaughtUp, 20), 30);
        assert_eq!(poll(&mut account, 50, TapLag::CaughtUp, 30), 0);
    }

    #[test]
    fn removals_that_depth_never_showed_are_forgotten_in_time() {
        let mut account = with_backlog(0);
        account.add_arrivals(100, at(5));
        assert_eq!(poll(&mut account, 0, TapLag::CaughtUp, 200), 0);
        assert_eq!(poll(&mut account, 4, TapLag::NoTap, 210), 4);
    }

    #[test]
    fn the_oldest_follows_removals_from_the_head() {
        let mut account = with_backlog(5);
        for minute in 1..=1000 {
            poll(&mut account, 5 + minute as u64, TapLag::NoTap, minute * 60);
        }
        assert_eq!((account.oldest_arrival(), account.first_seen()), (Some(at(0)), Some(at(0))));
        poll(&mut account, 100, TapLag::NoTap, 60_010);
        let oldest = account.oldest_arrival().unwrap();
        assert!((at(890 * 60)..at(912 * 60)).contains(&oldest), "{oldest}");
        assert!(account.cohorts.len() <= MAX_COHORTS);
    }

    proptest! {
        #![proptest_config(seeded())]

        /// Each step is ten seconds, with its arrivals, removals, whether the tap is there, and the lag of depth.
        #[test]
        fn nothing_is_counted_twice(
            steps in prop::collection::vec((0..50_u64, 0..60_u64, any::<bool>(), 0..4_usize), 1..80),
            removing: bool,
        ) {
            let mut account = with_backlog(0);
            let mut depths = vec![0_u64];
            let mut sampled = 0;
            let mut died = 0;
            let mut counted = 0;
            for (step, &(arrivals, removals, tapped, lag)) in steps.iter().chain(&[(0, 0, true, 0); 2]).enumerate() {
                let seconds = 10 * (step as i64 + 1);
                died += arrivals;
                depths.push((depths[step] + arrivals).saturating_sub(if removing { removals } else { 0 }));
                if tapped {
                    account.add_arrivals(arrivals, at(seconds));
                    counted += arrivals;
                }
                sampled = sampled.max((step + 1).saturating_sub(lag));
                counted += poll(&mut account, depths[sampled], if tapped { TapLag::CaughtUp } else { TapLag::NoTap }, seconds);
                prop_assert!(counted <= died);
            }
            prop_assert!(removing || counted == died);
        }
    }
}
