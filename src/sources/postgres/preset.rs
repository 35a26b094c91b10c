//! The SQL that describes one kind of job table. The built-in presets are in `presets.toml`, and a user's own query
//! becomes a preset too.

use std::sync::LazyLock;

use serde::Deserialize;

use super::config::QueryConfig;
use super::decode::Decoder;
use crate::model::Span;
use crate::sources::format::built_in_table;

/// The value of `type` that selects the user's own queries.
pub const OWN_QUERIES: &str = "query";

/// `retry` and `delete` may hold `{id}`, `{queue}` and `{mark}`, which stand for the values that `dead` gave.
#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Preset {
    /// The value of the source's `type` that selects it.
    #[serde(rename = "type")]
    pub type_name: String,
    /// The library's name as users see it.
    pub library: String,
    /// The library is recognised by a table or view with this name and at least these columns, in any schema.
    pub table: String,
    pub columns: Vec<String>,
    /// Selects the dead jobs, with the columns that the manual lists for a user's own query.
    /// A column `mark` orders them in place of `died_at`.
    pub dead: String,
    pub mark: MarkKind,
    pub decoder: Decoder,
    /// What dlqd can see, if that is less than usual.
    pub sees: Option<String>,
    /// Selects the `queue` of each queue that exists.
    pub queues: Option<String>,
    /// True when the table's index starts with the queue, so that each query must name the queues.
    pub per_queue: bool,
    /// Selects the `queue`, `job_type` and `mark` of the jobs that have ended, well or badly.
    pub finished: Option<String>,
    /// What to do when the table is slow to poll. `{schema}` stands for its schema.
    pub index: String,
    pub checks: Vec<PresetCheck>,
    /// The versions of the schema on which `retry` and `delete` are known to be right.
    pub version: Option<KnownVersions>,
    /// Gives one dead job another attempt. It affects no row if the job is no longer dead at that mark.
    pub retry: Option<String>,
    /// Why there is no `retry`, and what to do instead.
    pub no_replay: String,
    pub delete: Option<String>,
    /// Selects the `id`, `queue` and `outcome` of every job: `succeeded`, `failed`, `unknown`, or null while it is live.
    pub outcome: Option<String>,
    /// True when a job that succeeds may be deleted at once, so that a missing row is a success.
    pub deletes_successes: bool,
    /// How long a row must be missing for that.
    #[serde(skip)]
    pub settle: Span,
    /// Selects the `queue` of each job that waits for a worker.
    pub waiting: Option<String>,
}

/// The type of the column that orders the dead jobs.
#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MarkKind {
    /// A timestamp. One without a zone is in UTC.
    #[default]
    Timestamp,
    /// Milliseconds since 1970.
    Millis,
    /// A number from a sequence.
    Serial,
}

#[derive(Clone, Deserialize)]
pub struct KnownVersions {
    /// Selects the version as one number.
    pub query: String,
    pub from: i64,
    pub to: i64,
}

/// A check of the audit.
#[derive(Clone, Deserialize)]
pub struct PresetCheck {
    pub check: String,
    /// Selects each `queue` that has the problem.
    pub query: String,
    pub problem: String,
    pub fix: String,
}

pub static PRESETS: LazyLock<Vec<Preset>> = LazyLock::new(|| {
    #[derive(Deserialize)]
    struct PresetFile {
        presets: Vec<Preset>,
    }
    built_in_table::<PresetFile>(include_str!("presets.toml")).presets
});

impl Preset {
    pub fn of_query(name: &str, query: &QueryConfig) -> Self {
        let statement = |sql: &String| sql.trim().trim_end_matches(';').replace("{died_at}", "{mark}");
        Self {
            type_name: OWN_QUERIES.into(),
            library: "PostgreSQL".into(),
            sees: Some(format!("each row of the query {name}")),
            table: name.into(),
            dead: statement(&query.dead),
            index: "Create an index on the column behind died_at, with the query's WHERE clause.".into(),
            retry: query.retry.as_ref().map(statement),
            no_replay: format!("postgres.queries.{name} has no retry statement"),
            delete: query.delete.as_ref().map(statement),
            outcome: query.outcome.as_ref().map(statement),
            deletes_successes: query.outcome.is_none(),
            settle: query.settle,
            ..Self::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_preset_either_retries_one_death_on_known_versions_or_says_why_not() {
        assert_eq!(PRESETS.len(), 9);
        for preset in PRESETS.iter() {
            let name = &preset.type_name;
            assert_eq!(preset.retry.is_some(), preset.no_replay.is_empty(), "{name}");
            assert!(preset.retry.is_none() || (preset.version.is_some() && preset.outcome.is_some()), "{name}");
            for statement in preset.retry.iter().chain(&preset.delete) {
                assert!(statement.contains("{id}") && statement.contains("{mark}"), "{name}");
            }
        }
    }
}
