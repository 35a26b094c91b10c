//! The `[sources.NAME.postgres]` table of the config file.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::model::{Globs, Span};
use crate::sources::SourceError;

/// The `postgres` table of a source.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct PostgresConfig {
    /// Look for job tables only in the schemas that match.
    pub schemas: Globs,
    /// The time zone of a Laravel application, such as "Asia/Seoul". Laravel stores its times without one. The default is UTC.
    pub time_zone: Option<String>,
    /// Your own queries, for tables that no supported library made.
    pub queries: BTreeMap<String, QueryConfig>,
}

/// One `[sources.NAME.postgres.queries.NAME]` table.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct QueryConfig {
    /// A SELECT of the dead jobs. It must have the columns id and died_at. It may have queue, job_type, error, error_class, stack, attempts, created_at, first_failed_at and payload.
    pub dead: String,
    /// A statement that gives one dead job another attempt, with {id} and {died_at} in it. It must affect no row if the job is no longer dead.
    pub retry: Option<String>,
    /// A statement that deletes one dead job, with {id} and {died_at} in it.
    pub delete: Option<String>,
    /// A SELECT of every job's id and outcome: 'succeeded', 'failed', or null while it waits or runs.
    pub outcome: Option<String>,
    /// Without `outcome`, how long a replayed job must stay out of `dead` to count as a success.
    #[serde(default = "default_settle")]
    pub settle: Span,
}

fn default_settle() -> Span {
    Span::from_secs(30)
}

impl PostgresConfig {
    pub(super) fn validate(&self) -> Result<(), SourceError> {
        for (name, query) in &self.queries {
            for (key, statement) in [("retry", &query.retry), ("delete", &query.delete)] {
                let Some(statement) = statement else { continue };
                let wrong = |problem| Err(SourceError::Config(format!("postgres.queries.{name}.{key} {problem}")));
                if !statement.contains("{id}") || !statement.contains("{died_at}") {
                    return wrong("must hold {id} and {died_at}, so that it touches only the death that was approved");
                }
                if ["'{id}", "'{died_at}", "'{queue}"].iter().any(|quoted| statement.contains(quoted)) {
                    return wrong("has quotes around a placeholder: leave them out, because dlqd adds them");
                }
            }
        }
        Ok(())
    }
}
