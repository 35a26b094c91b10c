//! Audits one job table: the preset's own checks, whether a poll has an index, and rows that cannot be listed.

use super::sql::{fill, identifier};
use super::table::JobTable;
use crate::model::{Finding, Time};
use crate::sources::SourceError;
use crate::sources::polled::DeadList;

/// A poll whose plan costs more than this is slow. It is the planner's cost of reading about 50,000 rows.
const SLOW_PLAN_COST: f64 = 2000.0;

pub async fn audit(table: &JobTable) -> Result<Vec<Finding>, SourceError> {
    let mut findings = Vec::new();
    for check in &table.preset.checks {
        for row in table.select(&check.query).await?.rows {
            findings.push(Finding {
                queue: table.label(row.get(0).unwrap_or("*")),
                check: check.check.clone(),
                advice_only: false,
                problem: check.problem.clone(),
                fix: check.fix.clone(),
            });
        }
    }
    if cost_of_poll(table).await? > SLOW_PLAN_COST {
        findings.push(Finding {
            queue: table.label("*"),
            check: "no_index".into(),
            advice_only: true,
            problem: format!(
                "{}: no index leads to the newest dead jobs. dlqd reads the table less often, so alerts come later.",
                table.describe()
            ),
            fix: fill(&table.preset.index, &[("schema", &identifier(table.schema.as_deref().unwrap_or_default()))]),
        });
    }
    // A library always sets the time, and a user's own query may not.
    if table.schema.is_none() {
        let untimed = table.select(&format!("SELECT {} AND d.died_at IS NULL LIMIT 1", table.dead_rows())).await?;
        if untimed.affected > 0 {
            findings.push(Finding {
                queue: table.label("*"),
                check: "no_time_of_death".into(),
                advice_only: false,
                problem: format!("{}: died_at is null in some rows, and dlqd does not see those.", table.describe()),
                fix: "Give every row a time, as with coalesce(failed_at, created_at) AS died_at.".into(),
            });
        }
    }
    Ok(findings)
}

/// The planner's estimate for a poll that finds nothing new.
async fn cost_of_poll(table: &JobTable) -> Result<f64, SourceError> {
    let kind = table.preset.mark;
    let now = kind.literal(kind.position_at(Time::now()));
    let explain = format!("EXPLAIN (FORMAT JSON) SELECT d.id {} AND {} >= {now}", table.dead_rows(), table.mark());
    let found = table.select(&explain).await?;
    let plan: Option<serde_json::Value> = found.rows.first().and_then(|row| serde_json::from_str(row.get(0)?).ok());
    Ok(plan.and_then(|plan| plan[0]["Plan"]["Total Cost"].as_f64()).unwrap_or_default())
}
