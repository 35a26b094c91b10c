//! `dlqd incidents`: lists, shows, acknowledges and annotates a running daemon's incidents.

use std::io;

use super::client::{DaemonClient, segment};
use super::output::{print_json, print_line, print_table};
use crate::http::incidents::{IncidentList, NewNote};
use crate::incidents::{ImpactGroup, IncidentReport, IncidentSummary, TimelineEntry};
use crate::model::Time;
use crate::model::spelling::{counted, shorten};

/// The longest title of a cause in a table, in characters. The other columns need the rest of the line.
const MAX_TITLE_LENGTH: usize = 70;

#[derive(clap::Args)]
pub struct IncidentsArgs {
    #[command(subcommand)]
    command: Option<IncidentsSubcommand>,
    /// List only the incidents that have not resolved
    #[arg(long)]
    open: bool,
    /// The most incidents to list
    #[arg(long, default_value_t = 50)]
    limit: u32,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    server: DaemonClient,
}

#[derive(clap::Subcommand)]
enum IncidentsSubcommand {
    /// Show an incident: what failed, who was affected, what is still dead, and its timeline
    Show {
        id: String,
        /// Print Markdown, as the start of a post-mortem
        #[arg(long, conflicts_with = "json")]
        markdown: bool,
    },
    /// Say that you are dealing with an incident. This tells its receivers, and stops its reminders
    #[command(visible_alias = "ack")]
    Acknowledge { id: String },
    /// Add a note to an incident's timeline
    Note { id: String, text: String },
}

pub async fn run(IncidentsArgs { command, open, limit, json, server }: IncidentsArgs) -> anyhow::Result<()> {
    let path = |id: &str, action: &str| format!("/v1/incidents/{}{action}", segment(id));
    match command {
        None => {
            let list: IncidentList = server.get(&format!("/v1/incidents?open={open}&limit={limit}")).await?;
            if json { print_json(&list)? } else { print_list(&list.incidents, open)? }
        }
        Some(IncidentsSubcommand::Show { id, markdown: true }) => {
            server.copy_to_stdout(&path(&id, "/markdown")).await?
        }
        Some(IncidentsSubcommand::Show { id, .. }) => {
            let report: IncidentReport = server.get(&path(&id, "")).await?;
            if json { print_json(&report)? } else { print_report(&report)? }
        }
        Some(IncidentsSubcommand::Acknowledge { id }) => {
            let incident: IncidentSummary = server.post(&path(&id, "/acknowledge"), &()).await?;
            let by = incident.acknowledged.as_ref().map_or("", |acknowledgement| &acknowledgement.by);
            if json { print_json(&incident)? } else { print_line(format!("Incident {id} is acknowledged by {by}."))? }
        }
        Some(IncidentsSubcommand::Note { id, text }) => {
            let entry: TimelineEntry = server.post(&path(&id, "/notes"), &NewNote { text }).await?;
            if json {
                print_json(&entry)?
            } else {
                print_line(format!("The note is on the timeline of incident {id}."))?
            }
        }
    }
    Ok(())
}

fn print_list(incidents: &[IncidentSummary], only_open: bool) -> io::Result<()> {
    if incidents.is_empty() {
        return print_line(if only_open { "No incident is open." } else { "There has been no incident." });
    }
    let now = Time::now();
    let row = |incident: &IncidentSummary| {
        [
            incident.id.to_string(),
            incident.status.as_str().into(),
            incident.severity.as_str().into(),
            time(incident.began_at),
            (incident.resolved_at.unwrap_or(now) - incident.began_at).rounded(),
            incident.alert_count.to_string(),
            incident.title.clone(),
        ]
    };
    print_table(["ID", "STATUS", "SEVERITY", "BEGAN (UTC)", "LENGTH", "ALERTS", "TITLE"], incidents.iter().map(row))
}

fn print_report(report: &IncidentReport) -> io::Result<()> {
    let incident = &report.incident;
    print_line(format!("Incident {}: {}", incident.id, incident.title))?;
    let state = format!("{}, {}", report.status.as_str(), incident.severity.as_str());
    print_line(format!("{state}, for {} from {} UTC", report.duration().rounded(), time(incident.began_at)))?;
    print_line(&report.link)?;

    if !incident.places.is_empty() {
        print_line("")?;
        let header = ["QUEUE", "JOB TYPE", "DEAD LETTERS", "STILL DEAD", "UNKNOWN", "CAUSE"];
        print_table(header, report.impact.groups.iter().map(group_row))?;
        print_line(report.remaining())?;
        for field in report.impact.affected.fields.iter().filter(|field| field.distinct > 0) {
            let at_least = if field.distinct_complete && report.impact.affected.complete { "" } else { "at least " };
            print_line(format!("Affected: {at_least}{} of {}.", counted(field.distinct, "value"), field.field))?;
        }
        print_line(format!("List them with: dlqd letters --incident {}", incident.id))?;
        if report.impact.statuses.dead > 0 {
            print_line(format!("Plan a replay with: dlqd replay --incident {}", incident.id))?;
        }
    }

    print_line("")?;
    let row = |entry: &TimelineEntry| {
        let by = entry.by.as_ref().map(|by| format!(" ({by})")).unwrap_or_default();
        [time(entry.at), entry.kind.label().into(), format!("{}{by}", entry.text.replace('\n', " "))]
    };
    print_table(["TIME (UTC)", "KIND", "WHAT HAPPENED"], report.timeline.iter().map(row))
}

fn group_row(group: &ImpactGroup) -> [String; 6] {
    let counts = group.statuses;
    let [total, dead, unknown] = [counts.total(), counts.dead, counts.unknown].map(|count| count.to_string());
    let cause = shorten(&group.cause_title, MAX_TITLE_LENGTH);
    [group.queue.to_string(), group.job_type.to_string(), total, dead, unknown, cause]
}

fn time(at: Time) -> String {
    at.utc().format("%Y-%m-%d %H:%M:%S").to_string()
}
