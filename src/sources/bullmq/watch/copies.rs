//! Recognises an envelope that is a copy of a death which dlqd has counted, when the envelope does not name its queue.
//!
//! Several queues often share one envelope queue, such as `dead-letter`. So dlqd keeps a log of the latest deaths in
//! all ordinary queues, and compares each such envelope with it.
//!
//! The log can be incomplete: it starts empty, it is bounded, and a follower can fall behind. At such times, dlqd goes
//! by what it has learned: if a queue has held copies before, its unmatched envelopes are taken for copies too.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Mutex;
use std::time::Duration;

use foldhash::HashSet;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use crate::model::{Name, Span, Time};
use crate::sources::bullmq::dead_job::DeadBullJob;
use crate::sources::bullmq::envelope_match::{EnvelopeMatching, MatchClues, SAME_JOB_WINDOW, match_envelopes};

/// How many deaths the log holds, at about 60 bytes each. More would match more of a large backlog exactly.
const MAX_LOGGED_DEATHS: usize = 50_000;

pub struct DeathLog {
    /// In the order in which they were counted.
    deaths: Mutex<VecDeque<LoggedDeath>>,
    /// How long the follower of an ordinary queue may take to count a death, or discovery to find the queue.
    patience: Duration,
    started: Instant,
    /// The bases of the ordinary queues whose followers have deaths left to read.
    lagging_queues: Mutex<HashSet<Name>>,
    backlogs: watch::Sender<UnreadBacklogs>,
}

struct LoggedDeath {
    /// The hash of its queue.
    queue: u64,
    clues: MatchClues,
}

#[derive(Default)]
struct UnreadBacklogs {
    knows_all_queues: bool,
    /// The bases of the ordinary queues whose backlog has not been read yet.
    queues: HashSet<Name>,
}

/// Who read a death: the queue's follower, or one of its backfills.
#[derive(Clone, Copy, PartialEq)]
pub enum ReadBy {
    Follower,
    Backfill,
}

impl DeathLog {
    pub fn new(patience: Duration) -> Self {
        Self {
            deaths: Mutex::default(),
            patience,
            started: Instant::now(),
            lagging_queues: Mutex::default(),
            backlogs: watch::Sender::default(),
        }
    }

    /// Logs deaths of the ordinary queue with this hash.
    pub fn add(&self, queue: u64, jobs: &[DeadBullJob], read_by: ReadBy) {
        let mut deaths = self.deaths.lock().unwrap();
        for job in jobs {
            // A backlog is read oldest first, and so are its envelopes. So its start is kept, and not its end.
            if read_by == ReadBy::Backfill && deaths.len() >= MAX_LOGGED_DEATHS / 2 {
                break;
            }
            if deaths.len() >= MAX_LOGGED_DEATHS {
                deaths.pop_front();
            }
            deaths.push_back(LoggedDeath { queue, clues: MatchClues::of_failed_job(job, None) });
        }
    }

    /// Drops the copies among the envelopes that do not name their queue. Returns true if there were any.
    ///
    /// `origins` holds the hashes of the queues that this envelope queue is known to copy. Those found now are added.
    pub async fn drop_copies(
        &self,
        envelopes: &mut Vec<DeadBullJob>,
        origins: &Mutex<BTreeSet<u64>>,
        read_by: ReadBy,
    ) -> bool {
        let count_before = envelopes.len();
        self.drop_matches(envelopes, origins);
        // An envelope can be read before the death that it copies, so the other followers are given time.
        let newest = envelopes.iter().filter(|envelope| !envelope.names_origin).map(|envelope| envelope.at).max();
        if read_by == ReadBy::Follower
            && let Some(newest) = newest
        {
            let age = (Time::now() - newest).max(Span::from_millis(0)).duration();
            sleep(self.patience.saturating_sub(age.min(self.started.elapsed()))).await;
            self.drop_matches(envelopes, origins);
        }
        if !origins.lock().unwrap().is_empty() {
            let is_current = read_by == ReadBy::Follower && self.lagging_queues.lock().unwrap().is_empty();
            let complete_since = Time::now() - Span::from(self.started.elapsed()) + Span::from(self.patience);
            envelopes.retain(|envelope| envelope.names_origin || (is_current && envelope.at > complete_since));
        }
        envelopes.len() < count_before
    }

    /// Notes whether the follower of an ordinary queue has deaths left to read, and whether its backlog is among them.
    pub fn set_progress(&self, base: &Name, is_lagging: bool, has_unread_backlog: bool) {
        let mut lagging = self.lagging_queues.lock().unwrap();
        if is_lagging {
            lagging.insert(base.clone());
        } else {
            lagging.remove(base);
        }
        self.backlogs.send_if_modified(|backlogs| {
            if has_unread_backlog { backlogs.queues.insert(base.clone()) } else { backlogs.queues.remove(base) }
        });
    }

    /// Notes that every queue has been looked for once.
    pub fn set_all_queues_known(&self) {
        self.backlogs.send_modify(|backlogs| backlogs.knows_all_queues = true);
    }

    /// Waits until the backlog of every ordinary queue has been read.
    pub async fn wait_for_backlogs(&self) {
        _ = self.backlogs.subscribe().wait_for(|it| it.knows_all_queues && it.queues.is_empty()).await;
    }

    /// Drops each envelope that matches a logged death. That death leaves the log, so that it is matched only once.
    fn drop_matches(&self, envelopes: &mut Vec<DeadBullJob>, origins: &Mutex<BTreeSet<u64>>) {
        let unplaced = envelopes.iter().filter(|envelope| !envelope.names_origin);
        let clues: Vec<_> = unplaced.map(|envelope| MatchClues::of_envelope(envelope, None)).collect();
        let times = || clues.iter().map(|clues| clues.at);
        let (Some(oldest), Some(newest)) = (times().min(), times().max()) else { return };
        let nearby = oldest - SAME_JOB_WINDOW..=newest + SAME_JOB_WINDOW;

        let mut deaths = self.deaths.lock().unwrap();
        let candidates: Vec<_> = (0..deaths.len()).filter(|&index| nearby.contains(&deaths[index].clues.at)).collect();
        let candidate_clues: Vec<_> = candidates.iter().map(|&index| deaths[index].clues).collect();
        let matches = match_envelopes(&clues, &candidate_clues, EnvelopeMatching::AnyClue);

        let matched: HashSet<usize> = matches.iter().flatten().map(|&candidate| candidates[candidate]).collect();
        origins.lock().unwrap().extend(matched.iter().map(|&index| deaths[index].queue));
        let mut indices = 0..;
        deaths.retain(|_| indices.next().is_some_and(|index| !matched.contains(&index)));
        let mut matches = matches.into_iter();
        envelopes.retain(|envelope| envelope.names_origin || matches.next().flatten().is_none());
    }
}
