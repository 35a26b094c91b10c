//! Finds the signs that Sidekiq loses dead jobs. Its settings are not in Redis, so they are inferred from the sets.

use std::collections::{BTreeMap, BTreeSet};

use super::dead_set::{DeadSet, is_at_limit};
use super::job::SidekiqJob;
use crate::model::{Finding, spelling};
use crate::sources::SourceError;
use crate::sources::polled::DeadList;

/// How many jobs of the retry set are read. More would find rarer job types.
const RETRIES_TO_READ: usize = 1000;
/// How many job types one finding names.
const NAMED_JOB_TYPES: usize = 5;

pub async fn audit(list: &DeadSet) -> Result<Vec<Finding>, SourceError> {
    let mut findings = Vec::new();
    let size = list.keys.size("dead").await?;
    if is_at_limit(size) {
        findings.push(Finding {
            queue: list.keys.key("*").into(),
            check: "dead_set_full".into(),
            advice_only: false,
            problem: format!(
                "Sidekiq's dead set holds {} jobs, which looks like its limit. Each new death then deletes the oldest.",
                spelling::count(size)
            ),
            fix: "Replay or dismiss the old jobs, or raise dead_max_jobs in sidekiq.yml.".into(),
        });
    }

    let mut unkept = BTreeMap::<String, BTreeSet<String>>::new();
    for member in list.keys.range("retry", f64::NEG_INFINITY, f64::INFINITY, RETRIES_TO_READ).await? {
        let job = SidekiqJob::parse(&member.bytes);
        if job.skips_dead_set() {
            unkept.entry(job.queue()).or_default().extend(job.job_type());
        }
    }
    for (queue, job_types) in unkept {
        let named: Vec<_> = job_types.iter().take(NAMED_JOB_TYPES).map(|name| spelling::shorten(name, 80)).collect();
        findings.push(Finding {
            queue: list.label(&queue),
            check: "dead_set_skipped".into(),
            advice_only: false,
            problem: format!("Jobs with dead: false are deleted after their last retry: {}.", named.join(", ")),
            fix: "Remove dead: false from their sidekiq_options.".into(),
        });
    }
    Ok(findings)
}
