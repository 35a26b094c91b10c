//! `dlqd audit`: asks each broker for the settings that can lose dead letters, and prints each with its fix.

use std::io;
use std::process::ExitCode;

use anyhow::Context;
use serde::Serialize;
use serde_json::json;

use super::brokers::{BrokerUrls, NamedSource, open_sources};
use super::output::{print_json, print_line};
use crate::config::Overrides;
use crate::model::spelling::counted;
use crate::model::{Finding, Name};

#[derive(clap::Args)]
pub struct AuditArgs {
    #[command(flatten)]
    urls: BrokerUrls,
    /// Print JSON, with every finding in full
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct SourceFinding {
    source: Name,
    #[serde(flatten)]
    finding: Finding,
}

/// Exits with 1 if any setting can lose dead letters. Advice alone does not change the exit code.
pub async fn run(args: AuditArgs, overrides: Overrides) -> anyhow::Result<ExitCode> {
    let mut found = Vec::new();
    for NamedSource { name, source } in open_sources(&args.urls.load_config(overrides)?)? {
        let findings = source.audit().await.with_context(|| format!("cannot audit {name}"))?;
        found.extend(findings.into_iter().map(|finding| SourceFinding { source: name.clone(), finding }));
    }
    found.sort_by_key(|found| found.finding.advice_only);
    if args.json {
        print_json(&json!({ "findings": found }))?;
    } else {
        print_report(&found)?;
    }
    let can_lose = found.iter().any(|found| !found.finding.advice_only);
    Ok(if can_lose { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn print_report(found: &[SourceFinding]) -> io::Result<()> {
    for line in report(found) {
        print_line(line)?;
    }
    Ok(())
}

/// The lines of the report. Each loss is shown in full. Advice that applies to several queues is shown once.
fn report(found: &[SourceFinding]) -> Vec<String> {
    let (mut advice, losses): (Vec<_>, Vec<_>) = found.iter().partition(|found| found.finding.advice_only);
    let mut lines = Vec::new();
    for loss in &losses {
        lines.extend(describe("LOSS", loss));
        lines.push(String::new());
    }
    advice.sort_by_key(|found| (&found.source, &found.finding.check));
    for alike in advice.chunk_by(|one, next| one.source == next.source && one.finding.check == next.finding.check) {
        lines.extend(describe("ADVICE", alike[0]));
        let others: Vec<&str> = alike[1..].iter().map(|found| &*found.finding.queue).collect();
        if !others.is_empty() {
            let how_many = counted(others.len() as u64, "other queue");
            lines.push(format!(
                "  The same check also applies to {how_many} (--json has each fix): {}",
                others.join(", ")
            ));
        }
        lines.push(String::new());
    }
    lines.push(match losses.len() {
        0 => "No setting that loses dead letters was found.".into(),
        count => format!("{} can lose dead letters.", counted(count as u64, "setting")),
    });
    lines
}

fn describe(level: &str, SourceFinding { source, finding }: &SourceFinding) -> [String; 3] {
    [
        format!("{level}  {} on {source} [{}]", finding.queue, finding.check),
        format!("  {}", finding.problem),
        format!("  Fix: {}", finding.fix),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn advice_for_many_queues_is_shown_once_and_every_loss_in_full() {
        let found = |queue: &str, advice_only| {
            let check = if advice_only { "retention" } else { "eviction" }.into();
            let finding =
                Finding { queue: queue.into(), check, advice_only, problem: "problem".into(), fix: "fix".into() };
            SourceFinding { source: "main".into(), finding }
        };
        let lines =
            report(&[found("a", false), found("b", false), found("a", true), found("b", true), found("c", true)]);
        let blocks = |level| lines.iter().filter(|line| line.starts_with(level)).count();
        assert_eq!([blocks("LOSS"), blocks("ADVICE")], [2, 1]);
        assert!(lines.iter().any(|line| line.ends_with("2 other queues (--json has each fix): b, c")), "{lines:?}");
        assert_eq!(lines.last().unwrap(), "2 settings can lose dead letters.");
    }
}
