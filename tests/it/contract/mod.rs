//! One suite that every broker must pass.

pub mod polled;
pub mod replay;
pub mod watch;

use std::ops::Range;

use async_trait::async_trait;

use crate::support::{Daemon, eventually};

/// Makes a module `contract` with the whole suite. `$duplicates` is how many jobs one crash during a replay may run twice.
macro_rules! suite {
    ($fixture:ty, duplicates_per_crash = $duplicates:expr) => {
        mod contract {
            use super::*;

            crate::contract::suite!(@cases $fixture:
                watch::counts_equal_the_truth_across_a_crash(),
                watch::a_flood_after_a_deploy_pages_once_and_names_it(),
                watch::scan_shows_the_backlog_and_changes_nothing(),
                replay::halts_before_the_fix_and_replays_exactly_the_cause_after_it(500),
                replay::loses_nothing_to_crashes(4, $duplicates),
                replay::dismisses_only_what_was_selected(),
                replay::a_failed_replay_says_so_and_parked_ones_can_be_replayed_on_purpose()
            );

            mod long {
                use super::*;

                crate::contract::suite!(@cases $fixture:
                    watch::counts_survive_a_hundred_crashes_under_load(),
                    replay::halts_before_the_fix_and_replays_exactly_the_cause_after_it(5000),
                    replay::loses_nothing_to_crashes(30, $duplicates)
                );
            }
        }
    };
    // For a broker that is slow, or that shares its code with another: only three cases are outside the long tests.
    ($fixture:ty, duplicates_per_crash = $duplicates:expr, mostly_long) => {
        mod contract {
            use super::*;

            crate::contract::suite!(@cases $fixture:
                watch::counts_equal_the_truth_across_a_crash(),
                watch::a_flood_after_a_deploy_pages_once_and_names_it(),
                replay::halts_before_the_fix_and_replays_exactly_the_cause_after_it(500)
            );

            mod long {
                use super::*;

                crate::contract::suite!(@cases $fixture:
                    watch::scan_shows_the_backlog_and_changes_nothing(),
                    watch::counts_survive_a_hundred_crashes_under_load(),
                    replay::loses_nothing_to_crashes(20, $duplicates),
                    replay::dismisses_only_what_was_selected(),
                    replay::a_failed_replay_says_so_and_parked_ones_can_be_replayed_on_purpose()
                );
            }
        }
    };
    (@cases $fixture:ty: $($part:ident::$case:ident($($argument:expr),*)),*) => {$(
        #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
        #[ignore = "needs a broker"]
        async fn $case() {
            crate::contract::$part::$case::<$fixture>($($argument),*).await;
        }
    )*};
}
pub(crate) use suite;

/// A work queue and its dead letter queue on a real broker, with a real worker, apart from every other test.
#[async_trait]
pub trait BrokerFixture: Sized + Send + Sync {
    /// False if dlqd sees only the depth while it watches. It then learns causes only from `scan --inspect`.
    const SEES_CONTENTS: bool = true;
    /// How many jobs the largest replay has. A broker on which replay is slow takes fewer.
    const LARGE_REPLAY: usize = 5000;

    /// The dead letter queue exists, and is empty, when this returns.
    async fn new() -> Self;

    /// Sees this fixture's queues alone, with job types and causes.
    fn url(&self) -> String;

    /// The `queue` label of its dead letters.
    fn queue(&self) -> String;

    /// The job type under which dlqd counts such a job while it watches.
    fn watched_job_type(&self, job_type: &str) -> String {
        job_type.to_owned()
    }

    /// Keys to add to `[sources.main]` to allow replay, with any wait for inferred outcomes cut to a few seconds.
    fn replay_config(&self) -> String;

    /// Publishes the jobs, and returns when the worker has dead-lettered them all.
    async fn fail(&self, jobs: &[Job]);

    /// From now on the worker succeeds at every job.
    async fn fix(&self);

    /// The keys of the jobs that succeeded, once for each run.
    async fn succeeded(&self) -> Vec<String>;

    /// How many runs have failed so far, replays included.
    async fn failures(&self) -> usize;
}

#[derive(Clone, Debug)]
pub struct Job {
    /// Unique in the fixture, of letters, digits and hyphens. It travels in the payload.
    pub key: String,
    pub job_type: String,
    /// The message of the error that the worker throws until it is fixed. It travels in the payload.
    pub error: String,
}

/// `{n}` in the error stands for each job's number.
pub fn jobs(job_type: &str, numbers: Range<usize>, error: &str) -> Vec<Job> {
    let job = |n: usize| Job {
        key: format!("{job_type}-{n}"),
        job_type: job_type.into(),
        error: error.replace("{n}", &(1000 + n).to_string()),
    };
    numbers.map(job).collect()
}

/// Returns once dlqd sees the fixture's queue at this depth, with job types.
async fn watch(
    fixture: &impl BrokerFixture,
    args: &[&str],
    source_config: &str,
    more_config: &str,
    depth: usize,
) -> Daemon {
    let config = format!("{more_config}\n[sources.main]\nurl = {:?}\n{source_config}", fixture.url());
    let daemon = Daemon::start(args, &config).await;
    wait_for_inflow(&daemon, fixture).await;
    wait_for_depth(&daemon, fixture, depth).await;
    daemon
}

async fn wait_for_inflow<R: BrokerFixture>(daemon: &Daemon, fixture: &R) {
    let inflow = if R::SEES_CONTENTS { "exact" } else { "lower_bound" };
    eventually("dlqd to count the inflow", || async {
        let status = daemon.get("/v1/status").await;
        let sees = |queue: &serde_json::Value| {
            queue["queue"] == fixture.queue() && queue["inflow"] == inflow && queue["sees"].is_string()
        };
        if status["queues"].as_array().unwrap().iter().any(sees) { Ok(()) } else { Err(status.to_string()) }
    })
    .await;
}

async fn wait_for_depth(daemon: &Daemon, fixture: &impl BrokerFixture, depth: usize) {
    daemon.wait_for_metric("dlqd_depth", &[("queue", &fixture.queue())], depth as f64).await;
}
