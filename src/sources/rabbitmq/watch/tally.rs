//! Squares the deaths that dlqd has counted with the depth that the broker shows.
//!
//! Depth lags by seconds, and hides an arrival that a removal offsets. So `accounted` errs high:
//! it rises with every counted death, and falls only by removals that are certain. Whatever
//! depth shows beyond it has surely not been counted.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use crate::model::{Span, Time};

/// No arrival takes longer to show in depth, even where statistics are collected once a minute.
const LONGEST_LAG: Span = Span::from_mins(2);
const COHORT_SPAN: Span = Span::from_secs(1);
const MAX_COHORTS: usize = 32;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tally {
    /// Below zero while a tap has yet to deliver messages that have already left the queue.
    accounted: i64,
    last_depth: Option<u64>,
    /// When the backlog was taken in. Before that, depth says nothing of inflow.
    first_seen: Option<Time>,
    /// The accounted messages by arrival, oldest first. Removals are taken to be from the head.
    cohorts: VecDeque<Cohort>,
}

/// From, to, and how many.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct Cohort(Time, Time, u64);

/// Whether deaths that show in depth may yet come through a tap.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TapLag {
    NoTap,
    /// The tap has delivered all that the previous reading of depth could include.
    CaughtUp,
    Behind,
}

impl Tally {
    pub fn first_seen(&self) -> Option<Time> {
        self.first_seen
    }

    pub fn take_backlog(&mut self, depth: u64, now: Time) {
        self.first_seen = Some(now);
        self.accounted = self.accounted.saturating_add_unsigned(depth);
        self.cohorts.push_front(Cohort(now, now, depth));
    }

    pub fn arrived(&mut self, count: u64, from: Time, to: Time) {
        self.accounted = self.accounted.saturating_add_unsigned(count);
        match self.cohorts.back_mut() {
            Some(Cohort(first, last, all)) if to - *first < COHORT_SPAN => {
                *last = to.max(*last);
                *all = all.saturating_add(count);
            }
            _ => self.cohorts.push_back(Cohort(from, to, count)),
        }
        if self.cohorts.len() > MAX_COHORTS {
            self.merge_closest(to);
        }
    }

    /// How many of the messages in the queue were never counted. The caller counts them, with `arrived`.
    pub fn read(&mut self, depth: u64, tap: TapLag, now: Time) -> u64 {
        let previous = self.last_depth.replace(depth);
        let fall = previous.unwrap_or(0).saturating_sub(depth);
        let recent = self.cohorts.iter().filter(|cohort| now - cohort.1 < LONGEST_LAG);
        let at_most = recent.fold(depth, |sum, cohort| sum.saturating_add(cohort.2));
        self.accounted = self.accounted.saturating_sub_unsigned(fall).min(at_most.try_into().unwrap_or(i64::MAX));
        self.drop_removed();
        let judged = match (tap, previous) {
            (TapLag::NoTap, _) => depth,
            (TapLag::CaughtUp, Some(previous)) => previous.min(depth),
            (TapLag::CaughtUp | TapLag::Behind, _) => return 0,
        };
        judged.saturating_sub_signed(self.accounted)
    }

    /// When the oldest message arrived, and whether it is backlog, which is older by an unknown time.
    pub fn oldest(&self) -> Option<(Time, bool)> {
        let Cohort(from, ..) = *self.cohorts.iter().find(|cohort| cohort.2 > 0)?;
        Some((from, Some(from) == self.first_seen))
    }

    fn drop_removed(&mut self) {
        let held = self.cohorts.iter().fold(0, |sum: u64, cohort| sum.saturating_add(cohort.2));
        let mut removed = held.saturating_sub(self.accounted.try_into().unwrap_or(0));
        while let Some(Cohort(from, to, count)) = self.cohorts.front_mut() {
            if *count > removed {
                let gone = (*to - *from).millis() as f64 * removed as f64 / *count as f64;
                *from += Span::from_millis(gone as i64);
                *count = *count - removed;
                return;
            }
            removed -= *count;
            self.cohorts.pop_front();
        }
    }

    /// Joins the neighbours whose ages differ by the smallest share.
    fn merge_closest(&mut self, now: Time) {
        let blur = |&index: &usize| {
            let from = self.cohorts[index - 1].0;
            let to = self.cohorts[index].1;
            (to - from).millis().saturating_mul(1000) / ((now - to).millis() + 1000)
        };
        let index = (1..self.cohorts.len()).min_by_key(blur).unwrap_or(1);
        if let Some(Cohort(_, to, count)) = self.cohorts.remove(index) {
            let earlier = &mut self.cohorts[index - 1];
            earlier.1 = earlier.1.max(to);
            earlier.2 = earlier.2.saturating_add(count);
        }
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

    fn with_backlog(depth: u64) -> Tally {
        let mut tally = Tally::default();
        tally.take_backlog(depth, at(0));
        tally
    }

    fn poll(tally: &mut Tally, depth: u64, tap: TapLag, seconds: i64) -> u64 {
        let uncounted = tally.read(depth, tap, at(seconds));
        if uncounted > 0 {
            tally.arrived(uncounted, at(seconds), at(seconds));
        }
        uncounted
    }

    #[test]
    fn rises_count_and_backlog_does_not() {
        let mut tally = with_backlog(7);
        let counted: Vec<_> =
            (1..).zip([0, 7, 10, 2, 5]).map(|(n, depth)| poll(&mut tally, depth, TapLag::NoTap, n * 10)).collect();
        assert_eq!(counted, [0, 0, 3, 0, 3]);
    }

    #[test]
    fn what_a_tap_missed_is_counted_once_it_has_caught_up() {
        let mut tally = with_backlog(0);
        assert_eq!(poll(&mut tally, 50, TapLag::Behind, 10), 0);
        tally.arrived(20, at(11), at(11));
        assert_eq!(poll(&mut tally, 50, TapLag::CaughtUp, 20), 30);
        assert_eq!(poll(&mut tally, 50, TapLag::CaughtUp, 30), 0);
    }

    #[test]
    fn removals_that_depth_never_showed_are_forgotten_in_time() {
        let mut tally = with_backlog(0);
        tally.arrived(100, at(5), at(5));
        assert_eq!(poll(&mut tally, 0, TapLag::CaughtUp, 200), 0);
        assert_eq!(poll(&mut tally, 4, TapLag::NoTap, 210), 4);
    }

    #[test]
    fn the_oldest_follows_removals_from_the_head() {
        let mut tally = with_backlog(5);
        for minute in 1..=1000 {
            poll(&mut tally, 5 + minute as u64, TapLag::NoTap, minute * 60);
        }
        assert_eq!(tally.oldest(), Some((at(0), true)));
        poll(&mut tally, 100, TapLag::NoTap, 60_010);
        let (oldest, backlog) = tally.oldest().unwrap();
        assert!(!backlog && (at(890 * 60)..at(912 * 60)).contains(&oldest), "{oldest}");
        assert!(tally.cohorts.len() <= MAX_COHORTS);
    }

    proptest! {
        #![proptest_config(seeded())]

        /// Each step is ten seconds, with its arrivals, removals, whether the tap is there, and the lag of depth.
        #[test]
        fn nothing_is_counted_twice(
            steps in prop::collection::vec((0..50_u64, 0..60_u64, any::<bool>(), 0..4_usize), 1..80),
            removing: bool,
        ) {
            let mut tally = with_backlog(0);
            let mut depths = vec![0_u64];
            let mut sampled = 0;
            let mut died = 0;
            let mut counted = 0;
            for (step, &(arrivals, removals, tapped, lag)) in steps.iter().chain(&[(0, 0, true, 0); 2]).enumerate() {
                let seconds = 10 * (step as i64 + 1);
                died += arrivals;
                depths.push((depths[step] + arrivals).saturating_sub(if removing { removals } else { 0 }));
                if tapped {
                    tally.arrived(arrivals, at(seconds), at(seconds));
                    counted += arrivals;
                }
                sampled = sampled.max((step + 1).saturating_sub(lag));
                counted += poll(&mut tally, depths[sampled], if tapped { TapLag::CaughtUp } else { TapLag::NoTap }, seconds);
                prop_assert!(counted <= died);
            }
            prop_assert!(removing || counted == died);
        }
    }
}
