//! Retries and deletes the rows of a job table, and reads what became of retried ones.
//!
//! Each row has a statement and a transaction of its own, so one that fails does not hold back the others.

use foldhash::HashMap;
use futures_util::future::join_all;

use super::sql::{fill, literal, literals};
use super::table::JobTable;
use crate::model::Time;
use crate::sources::SourceError;
use crate::sources::polled::{DeadList, Entry, Fate, Moved, SentJob};

/// Waiting jobs are counted up to this number. It is above any useful `replay.max_waiting`, and bounds the cost.
const MAX_WAITING: usize = 100_000;

/// Why the table must not be changed, if its schema has a version that dlqd does not know.
pub async fn unknown_version(table: &JobTable) -> Result<Option<String>, SourceError> {
    let Some(known) = &table.preset.version else { return Ok(None) };
    let version = match table.select(&known.query).await {
        Ok(found) => found.rows.first().and_then(|row| row.get(0)?.parse::<i64>().ok()),
        // Even the place of the version has changed.
        Err(SourceError::Config(_)) => None,
        Err(error) => return Err(error),
    };
    let library = &table.preset.library;
    Ok(match version {
        Some(version) if (known.from..=known.to).contains(&version) => None,
        Some(version) => Some(format!(
            "the schema of {library} has version {version}, and dlqd can change only versions {} to {}",
            known.from, known.to
        )),
        None => Some(format!("the schema of {library} has a version that dlqd does not know")),
    })
}

pub async fn delete(table: &JobTable, jobs: &[SentJob]) -> Result<Vec<Moved>, SourceError> {
    let cannot = || SourceError::Refused(format!("{}: dlqd has no statement to delete its jobs", table.describe()));
    let statement = table.preset.delete.as_ref().ok_or_else(cannot)?;
    if let Some(obstacle) = unknown_version(table).await? {
        return Err(SourceError::Refused(obstacle));
    }
    run_for_each(table, statement, jobs).await
}

/// Runs the statement for each job, with the replay credentials. The server runs them in order.
pub async fn run_for_each(table: &JobTable, statement: &str, jobs: &[SentJob]) -> Result<Vec<Moved>, SourceError> {
    let writer = table.session.writer().await?;
    let mut statements = Vec::new();
    for SentJob { job, .. } in jobs {
        let mark = table.preset.mark.literal(job.position);
        statements
            .push(fill(statement, &[("id", &literal(&job.id)), ("queue", &literal(&job.queue)), ("mark", &mark)]));
    }
    let requests: Vec<_> =
        statements.iter().map(|statement| writer.write(table.schema.as_deref(), statement)).collect();
    let mut moves = Vec::new();
    for (result, sent) in join_all(requests).await.into_iter().zip(jobs) {
        moves.push(match result {
            Ok(rows) if rows.affected > 0 => Moved::Done,
            Ok(_) if is_still_dead(table, sent).await? => Moved::Left("the statement for it changed no row"),
            Ok(_) => Moved::NotThere,
            Err(error) if error.is_unique_violation() => Moved::Left("a live job has the same unique key"),
            Err(error) => return Err(error.explain(&table.describe())),
        });
    }
    Ok(moves)
}

async fn is_still_dead(table: &JobTable, sent: &SentJob) -> Result<bool, SourceError> {
    let entry = Entry { job: sent.job.clone(), died_at: Time::EPOCH, bytes: Vec::new() };
    Ok(table.read(&[entry], false).await?.iter().any(Option::is_some))
}

/// The jobs must be of one queue.
pub async fn fates(table: &JobTable, jobs: &[SentJob]) -> Result<Vec<Fate>, SourceError> {
    let Some(first) = jobs.first() else { return Ok(Vec::new()) };
    let ids = literals(jobs.iter().map(|sent| sent.job.id.as_str()));
    let queue = literal(&first.job.queue);
    let statement = match &table.preset.outcome {
        Some(outcome) if table.schema.is_none() => {
            format!("SELECT id, outcome FROM ({outcome}\n) AS d WHERE id IN ({ids})")
        }
        Some(outcome) => format!("SELECT id, outcome FROM ({outcome}) AS d WHERE id IN ({ids}) AND queue = {queue}"),
        None => {
            format!("SELECT d.id, 'failed' {} AND d.id IN ({ids}) AND {} = {queue}", table.dead_rows(), table.queue())
        }
    };
    let found = table.select(&statement).await?;
    let outcomes: HashMap<&str, Option<&str>> =
        found.rows.iter().filter_map(|row| Some((row.get(0)?, row.get(1)))).collect();
    let fate = |sent: &SentJob| match outcomes.get(sent.job.id.as_str()) {
        Some(Some("succeeded")) => Fate::Succeeded,
        Some(Some("failed")) => Fate::Failed,
        Some(None) => Fate::Live,
        None if table.preset.deletes_successes => Fate::Missing,
        Some(Some(_)) | None => Fate::Unknown,
    };
    Ok(jobs.iter().map(fate).collect())
}

pub async fn waiting(table: &JobTable, queue: &str) -> Result<Option<u64>, SourceError> {
    let Some(waiting) = &table.preset.waiting else { return Ok(None) };
    let queue = literal(queue);
    let statement = format!(
        "SELECT count(*) FROM (SELECT FROM ({waiting}) AS d WHERE queue = {queue} LIMIT {MAX_WAITING}) AS some_jobs"
    );
    Ok(table.select(&statement).await?.rows.first().and_then(|row| row.get(0)?.parse().ok()))
}
