//! One job table as a list for the polled driver. It wraps the preset's `dead` query in each request.
//!
//! PostgreSQL merges such a subquery into the outer query. So a filter on the mark can use the table's index, and
//! the columns that a request leaves out cost nothing.

use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use foldhash::HashMap;
use tokio_postgres::SimpleQueryRow;

use super::preset::{MarkKind, Preset};
use super::server::Rows;
use super::sql::{fill, literal, literals};
use super::{DatabaseSession, audit, replay};
use crate::model::{Finding, Name, Span, Time};
use crate::sources::SourceError;
use crate::sources::polled::{
    DeadList, DeathRef, Entry, Fate, FinishedJobs, ListInfo, ListOrder, ListSummary, ListedJob, Moved, SentJob,
};

/// A listing has only a few short columns. Where no index helps, each page reads the whole table, so pages are large.
const PAGE_SIZE: usize = 50_000;
/// An error or a stack trace is cut at this many characters. It bounds the memory for one request.
const MAX_TEXT: usize = 65_536;
/// Jobs are counted as finished this long afterwards, so that their transactions have been committed.
const COMMIT_DELAY: Span = Span::from_secs(2);
/// Bounds the memory for the names of queues and job types in one answer.
const MAX_NAMES: usize = 5000;

/// Where a job table is, and how to read it.
#[derive(Clone)]
pub struct TablePlace {
    pub preset: Arc<Preset>,
    /// It is `None` for a user's own query.
    pub schema: Option<String>,
}

pub struct JobTable {
    pub session: Arc<DatabaseSession>,
    pub preset: Arc<Preset>,
    pub schema: Option<String>,
    /// The preset's `dead` query, and the names of its columns.
    dead: String,
    columns: Vec<String>,
    /// `naming` is what the label of each queue starts with.
    info: ListInfo,
    /// The time up to which finished jobs have been counted.
    counted_until: Mutex<Option<Time>>,
}

impl TablePlace {
    pub fn key(&self) -> String {
        format!("{}/{}", self.preset.type_name, self.schema.as_ref().unwrap_or(&self.preset.table))
    }
}

/// Reads a column with seconds since 1970, or with a time as text.
fn time_in(row: &SimpleQueryRow, index: usize) -> Option<Time> {
    row.get(index)?.parse().ok()
}

impl JobTable {
    /// Asks which columns the query has, which also proves that the role may run it.
    pub async fn open(session: Arc<DatabaseSession>, place: TablePlace, prefix: String) -> Result<Self, SourceError> {
        let preset = place.preset.clone();
        let time_zone = literal(session.settings.config.time_zone.as_deref().unwrap_or("UTC"));
        let info = ListInfo {
            key: place.key(),
            library: preset.library.clone(),
            naming: prefix,
            order: if preset.mark == MarkKind::Serial { ListOrder::Sequence } else { ListOrder::Time },
            page_size: PAGE_SIZE,
            round_trip: session.database.round_trip,
            settle: preset.settle,
            records_success: !preset.deletes_successes,
            shows_first_failures: false,
            sees: preset.sees.clone().unwrap_or_else(|| format!("each dead job of {}", preset.library)),
            replay_notes: Vec::new(),
        };
        let mut table = Self {
            dead: fill(&preset.dead, &[("time_zone", &time_zone)]),
            columns: Vec::new(),
            counted_until: Mutex::new(None),
            schema: place.schema,
            session,
            preset,
            info,
        };
        table.columns = table.select(&format!("SELECT * FROM ({}\n) AS d LIMIT 0", table.dead)).await?.columns;
        if let Some(missing) = ["id", "died_at"].into_iter().find(|column| !table.has(column)) {
            return Err(SourceError::Config(format!("{}: the query must have a column {missing}", table.describe())));
        }
        Ok(table)
    }

    /// The table's name for messages.
    pub fn describe(&self) -> String {
        match &self.schema {
            Some(schema) => format!("{} in the schema {schema}", self.preset.library),
            None => format!("postgres.queries.{}", self.preset.table),
        }
    }

    /// Runs a statement with the credentials for watching.
    pub async fn select(&self, statement: &str) -> Result<Rows, SourceError> {
        let result = self.session.database.read(self.schema.as_deref(), statement).await;
        result.map_err(|error| error.explain(&self.describe()))
    }

    fn has(&self, column: &str) -> bool {
        self.columns.iter().any(|own| own == column)
    }

    /// The column that orders the dead jobs.
    pub fn mark(&self) -> &'static str {
        if self.schema.is_some() && self.has("mark") { "d.mark" } else { "d.died_at" }
    }

    /// The expression for a job's queue. A user's own query may have none, and its name is then the queue.
    pub fn queue(&self) -> String {
        let own_name = literal(&self.preset.table);
        match &self.schema {
            Some(_) => "d.queue".into(),
            None if self.has("queue") => format!("coalesce(d.queue::text, {own_name})"),
            None => format!("{own_name}::text"),
        }
    }

    /// The part of a statement that takes the rows of `query`, as `d`. More conditions can follow with `AND`.
    fn rows_of(&self, query: &str) -> String {
        match &self.preset.queues {
            Some(queues) if self.preset.per_queue => {
                format!("FROM ({query}\n) AS d WHERE d.queue = ANY (ARRAY({queues}))")
            }
            _ => format!("FROM ({query}\n) AS d WHERE true"),
        }
    }

    /// The same for the dead jobs.
    pub fn dead_rows(&self) -> String {
        self.rows_of(&self.dead)
    }

    /// The expressions for a row's queue, id and position. `job_in` reads them.
    fn job_columns(&self) -> String {
        format!("{}, d.id, {}", self.queue(), self.preset.mark.select(self.mark()))
    }

    fn job_in(&self, row: &SimpleQueryRow) -> Option<DeathRef> {
        Some(DeathRef {
            queue: row.get(0)?.to_owned(),
            // A row without an id is still a death.
            id: row.get(1).unwrap_or_default().to_owned(),
            position: self.preset.mark.position(row.get(2)?)?,
        })
    }

    /// The expressions that `details_in` reads, after those of `job_columns`.
    fn detail_columns(&self, with_payload: bool) -> String {
        let column = |name: &str, expression: String| if self.has(name) { expression } else { "NULL".into() };
        let text = |name: &str| column(name, format!("left(d.{name}::text, {MAX_TEXT})"));
        // As JSON, a timestamp has one spelling whatever the server's settings, and a text stays as it is.
        let time = |name: &str| column(name, format!("to_json(d.{name}) #>> '{{}}'"));
        let wants_payload = with_payload || self.preset.decoder.needs_payload();
        let payload = if wants_payload { column("payload", "d.payload".into()) } else { "NULL".into() };
        let texts = ["job_type", "error_class", "error", "stack", "attempts"].map(text).join(", ");
        format!("{texts}, {}, {}, {payload}", time("created_at"), time("first_failed_at"))
    }

    fn details_in(&self, row: &SimpleQueryRow) -> ListedJob {
        let text = |index: usize| row.get(index).filter(|text| !text.is_empty()).map(String::from);
        // A timestamp without a zone is in UTC.
        let time = |index: usize| time_in(row, index).or_else(|| format!("{}Z", row.get(index)?).parse().ok());
        let mut job = ListedJob {
            job_type: text(3),
            error_class: text(4),
            message: text(5),
            stack: text(6),
            attempts: row.get(7).and_then(|count| count.parse().ok()),
            enqueued_at: time(8),
            first_failed_at: time(9),
            payload: text(10).unwrap_or_default().into_bytes(),
            obstacle: None,
        };
        self.preset.decoder.apply(&mut job);
        job
    }
}

#[async_trait]
impl DeadList for JobTable {
    fn info(&self) -> &ListInfo {
        &self.info
    }

    fn label(&self, queue: &str) -> Name {
        let is_own_name = self.schema.is_none() && queue == self.preset.table;
        if is_own_name { queue.into() } else { format!("{}{queue}", self.info.naming).into() }
    }

    async fn queues(&self) -> Result<Vec<String>, SourceError> {
        let Some(queues) = &self.preset.queues else {
            return Ok(if self.has("queue") { Vec::new() } else { vec![self.preset.table.clone()] });
        };
        let found = self.select(&format!("SELECT queue FROM ({queues}) AS d LIMIT {MAX_NAMES}")).await?;
        Ok(found.rows.iter().filter_map(|row| row.get(0)).map(String::from).collect())
    }

    async fn entries(&self, from: i64, limit: usize) -> Result<Vec<Entry>, SourceError> {
        let mark = self.mark();
        let statement = format!(
            "SELECT {}, extract(epoch FROM d.died_at) {} AND {mark} >= {} ORDER BY {mark} LIMIT {limit}",
            self.job_columns(),
            self.dead_rows(),
            self.preset.mark.literal(from),
        );
        let entry = |row: &SimpleQueryRow| {
            let seconds = row.get(3).and_then(|seconds| seconds.parse::<f64>().ok());
            let died_at = seconds.map_or_else(Time::now, |seconds| Time::from_millis((seconds * 1000.0) as i64));
            Some(Entry { job: self.job_in(row)?, died_at, bytes: Vec::new() })
        };
        Ok(self.select(&statement).await?.rows.iter().filter_map(entry).collect())
    }

    async fn summary(&self, up_to: i64) -> Result<ListSummary, SourceError> {
        let kind = self.preset.mark;
        let mark = self.mark();
        let lowest = kind.select(&format!("min({mark})"));
        let statement = format!("SELECT count(*), {lowest} {} AND {mark} <= {}", self.dead_rows(), kind.literal(up_to));
        let found = self.select(&statement).await?;
        let column = |index: usize| found.rows.first()?.get(index);
        Ok(ListSummary {
            count: column(0).and_then(|count| count.parse().ok()).unwrap_or_default(),
            lowest: column(1).and_then(|lowest| kind.position(lowest)),
            is_full: false,
        })
    }

    async fn read(&self, entries: &[Entry], with_payload: bool) -> Result<Vec<Option<ListedJob>>, SourceError> {
        let (Some(first), Some(last)) = (entries.first(), entries.last()) else { return Ok(Vec::new()) };
        let ids = literals(entries.iter().map(|entry| entry.job.id.as_str()).filter(|id| !id.is_empty()));
        let has_row_without_id = entries.iter().any(|entry| entry.job.id.is_empty());
        let statement = format!(
            "SELECT {}, {} {} AND {} BETWEEN {} AND {} {}",
            self.job_columns(),
            self.detail_columns(with_payload),
            self.dead_rows(),
            self.mark(),
            self.preset.mark.literal(first.job.position),
            self.preset.mark.literal(last.job.position),
            if has_row_without_id { String::new() } else { format!("AND d.id IN ({ids})") },
        );
        let found = self.select(&statement).await?;
        let rows: HashMap<DeathRef, &SimpleQueryRow> =
            found.rows.iter().filter_map(|row| Some((self.job_in(row)?, row))).collect();
        Ok(entries.iter().map(|entry| rows.get(&entry.job).map(|row| self.details_in(row))).collect())
    }

    async fn finished(&self) -> Result<Vec<FinishedJobs>, SourceError> {
        let until = Time::now() - COMMIT_DELAY;
        let since = self.counted_until.lock().unwrap().replace(until);
        let (Some(finished), Some(since)) = (&self.preset.finished, since) else { return Ok(Vec::new()) };
        let [since, until] = [since, until].map(|time| self.preset.mark.literal(self.preset.mark.position_at(time)));
        let statement = format!(
            "SELECT d.queue, d.job_type, count(*) {} AND d.mark > {since} AND d.mark <= {until} GROUP BY 1, 2 LIMIT {MAX_NAMES}",
            self.rows_of(finished)
        );
        let jobs = |row: &SimpleQueryRow| {
            let count = row.get(2)?.parse().ok()?;
            Some(FinishedJobs { queue: row.get(0)?.into(), job_type: row.get(1).map(String::from), count })
        };
        Ok(self.select(&statement).await?.rows.iter().filter_map(jobs).collect())
    }

    async fn audit(&self) -> Result<Vec<Finding>, SourceError> {
        audit::audit(self).await
    }

    async fn replay_obstacle(&self) -> Result<Option<String>, SourceError> {
        if self.preset.retry.is_none() {
            return Ok(Some(self.preset.no_replay.clone()));
        }
        replay::unknown_version(self).await
    }

    async fn retry(&self, jobs: &[SentJob]) -> Result<Vec<Moved>, SourceError> {
        let statement =
            self.preset.retry.as_ref().ok_or_else(|| SourceError::Refused(self.preset.no_replay.clone()))?;
        replay::run_for_each(self, statement, jobs).await
    }

    async fn delete(&self, jobs: &[SentJob]) -> Result<Vec<Moved>, SourceError> {
        replay::delete(self, jobs).await
    }

    async fn fates(&self, jobs: &[SentJob]) -> Result<Vec<Fate>, SourceError> {
        replay::fates(self, jobs).await
    }

    async fn waiting(&self, queue: &str) -> Result<Option<u64>, SourceError> {
        replay::waiting(self, queue).await
    }
}
