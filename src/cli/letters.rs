//! `dlqd letters`: lists a running daemon's dead letters, shows one, or counts who was affected.

use std::io::{self, Write};

use anyhow::bail;
use reqwest::header::CONTENT_TYPE;
use reqwest::{Method, RequestBuilder};

use super::client::DaemonClient;
use super::output::{or_dash, print_json, print_line, print_table};
use super::selection::SelectionArgs;
use crate::http::{MAX_LETTERS_PER_PAGE, MaskedPayload};
use crate::letters::{
    Breakdown, FieldBreakdown, LetterDetail, LetterId, LetterPage, LetterStatus, LetterView, Selection,
};
use crate::model::spelling::{count, counted, percent, shorten};

const DEFAULT_LIMIT: usize = 50;
/// The longest error and kept fields in the table, in characters. Longer ones would wrap in a wide terminal.
const MAX_ERROR_LENGTH: usize = 70;
const MAX_FIELDS_LENGTH: usize = 60;

#[derive(clap::Args)]
pub struct LettersArgs {
    #[command(subcommand)]
    command: Option<LettersSubcommand>,
    #[command(flatten)]
    selection: SelectionArgs,
    /// Count the values of this kept field, to see who was affected
    #[arg(long, value_name = "FIELD")]
    by: Vec<String>,
    /// How many dead letters to list, or with --by how many values [default: 50, with --by 10, with --csv all]
    #[arg(long)]
    limit: Option<usize>,
    /// List the next page: the dead letters that dlqd saw before this one
    #[arg(long, value_name = "ID", conflicts_with = "by")]
    before: Option<LetterId>,
    /// Print CSV
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    server: DaemonClient,
}

#[derive(clap::Subcommand)]
enum LettersSubcommand {
    /// Show one dead letter with its stack trace and history
    Show {
        /// The id of its row, such as dl_42. With the id of a job or message, it shows the latest death
        id: String,
    },
    /// Read one dead letter's payload from its broker, masked. It needs the admin scope, and the view is recorded
    Payload {
        /// The id of its row, or of the job or message
        id: String,
    },
}

pub async fn run(args: LettersArgs) -> anyhow::Result<()> {
    let selection = args.selection.selection();
    match &args.command {
        Some(_) if selection != Selection::default() || !args.by.is_empty() || args.csv => {
            bail!("options such as --queue, --by and --csv are for a list, so they cannot be used with a subcommand")
        }
        Some(LettersSubcommand::Show { id }) => args.show(id).await,
        Some(LettersSubcommand::Payload { id }) => args.show_payload(id).await,
        None if args.csv => args.print_csv(&selection).await,
        None if args.by.is_empty() => args.list(&selection).await,
        None => args.count_values(&selection).await,
    }
}

impl LettersArgs {
    async fn list(&self, selection: &Selection) -> anyhow::Result<()> {
        let limit = self.limit.unwrap_or(DEFAULT_LIMIT);
        let mut page = self.page(selection, self.before, limit).await?;
        while page.letters.len() < limit && page.next.is_some() {
            let more = self.page(selection, page.next, limit - page.letters.len()).await?;
            page.letters.extend(more.letters);
            page.next = more.next;
        }
        if self.json {
            return Ok(print_json(&page)?);
        }
        print_letters(&page.letters)?;
        if let Some(next) = page.next {
            let of_total = page.total.map(|total| format!(" of {}", count(total))).unwrap_or_default();
            let shown = count(page.letters.len() as u64);
            print_line(format!(
                "These are {shown}{of_total}. Add --before {next} for the next page, or --csv for all."
            ))?;
        } else if page.letters.is_empty() {
            print_line("dlqd has no dead letter that matches.")?;
        }
        Ok(())
    }

    /// The row with this id, or else that of the latest death of the job with this id.
    async fn find_row(&self, id: &str) -> anyhow::Result<LetterId> {
        if let Ok(row) = id.parse() {
            return Ok(row);
        }
        let page = self.page(&Selection { ids: vec![id.into()], ..Selection::default() }, None, 1).await?;
        let Some(latest) = page.letters.first() else { bail!("dlqd has no dead letter with that id") };
        Ok(latest.id)
    }

    async fn show_payload(&self, id: &str) -> anyhow::Result<()> {
        let path = format!("/v1/letters/{}/payload", self.find_row(id).await?);
        let shown: MaskedPayload = self.server.post(&path, &()).await?;
        Ok(if self.json { print_json(&shown) } else { shown.payload.lines().try_for_each(print_line) }?)
    }

    async fn show(&self, id: &str) -> anyhow::Result<()> {
        let row = self.find_row(id).await?;
        let detail: LetterDetail = self.server.get(&format!("/v1/letters/{row}")).await?;
        Ok(if self.json { print_json(&detail) } else { print_detail(&detail) }?)
    }

    async fn count_values(&self, selection: &Selection) -> anyhow::Result<()> {
        let breakdown: Breakdown = self.server.json(self.request(selection, None, self.limit)?).await?;
        Ok(if self.json { print_json(&breakdown) } else { print_breakdown(&breakdown) }?)
    }

    async fn print_csv(&self, selection: &Selection) -> anyhow::Result<()> {
        let mut reply = self.server.send(self.request(selection, self.before, self.limit)?).await?;
        while let Some(chunk) = reply.chunk().await? {
            io::stdout().write_all(&chunk)?;
        }
        Ok(())
    }

    async fn page(&self, selection: &Selection, before: Option<LetterId>, limit: usize) -> anyhow::Result<LetterPage> {
        self.server.json(self.request(selection, before, Some(limit.min(MAX_LETTERS_PER_PAGE)))?).await
    }

    /// The parameters go in the body, because a URL with a real address in it may end up in a proxy's log.
    fn request(
        &self,
        selection: &Selection,
        before: Option<LetterId>,
        limit: Option<usize>,
    ) -> anyhow::Result<RequestBuilder> {
        let mut form = url::form_urlencoded::Serializer::new(String::new());
        form.extend_pairs(selection.to_pairs());
        form.extend_pairs(self.by.iter().map(|field| ("by", field)));
        form.extend_pairs(before.map(|id| ("before", id.to_string())));
        form.extend_pairs(limit.map(|limit| ("limit", limit.to_string())));
        form.append_pair("format", if self.csv { "csv" } else { "json" });
        let path = if self.by.is_empty() { "/v1/letters" } else { "/v1/letters/breakdown" };
        let request = self.server.request(Method::POST, path)?;
        Ok(request.header(CONTENT_TYPE, "application/x-www-form-urlencoded").body(form.finish()))
    }
}

fn print_letters(letters: &[LetterView]) -> io::Result<()> {
    let row = |letter: &LetterView| {
        let fields: Vec<_> = letter.fields.iter().map(|(name, value)| format!("{name}={value}")).collect();
        let error = letter.error.lines().next().unwrap_or(&letter.cause_title);
        [
            letter.id.to_string(),
            letter.died_at.utc().format("%Y-%m-%d %H:%M:%S").to_string(),
            letter.status.as_str().into(),
            letter.queue.to_string(),
            letter.job_type.to_string(),
            or_dash(letter.job_id.as_deref(), String::from),
            if fields.is_empty() { "-".into() } else { shorten(&fields.join(" "), MAX_FIELDS_LENGTH) },
            shorten(error, MAX_ERROR_LENGTH),
        ]
    };
    print_table(["ID", "DIED (UTC)", "STATUS", "QUEUE", "JOB TYPE", "JOB ID", "KEPT", "ERROR"], letters.iter().map(row))
}

fn print_detail(detail: &LetterDetail) -> io::Result<()> {
    let letter = &detail.letter;
    let facts = [
        ("Status", Some(letter.status.as_str().to_owned())),
        ("Queue", Some(format!("{} on {}", letter.queue, letter.source))),
        ("Came from", letter.origin.as_ref().map(ToString::to_string)),
        ("Job type", Some(letter.job_type.to_string())),
        ("Job id", letter.job_id.clone()),
        ("Cause", Some(format!("{} ({}): {}", letter.cause, letter.nature.as_str(), letter.cause_title))),
        ("Attempts", letter.attempts.map(|attempts| attempts.to_string())),
        ("Enqueued", letter.enqueued_at.map(|at| at.to_string())),
        ("First failed", letter.first_failed_at.map(|at| at.to_string())),
        ("Died", Some(letter.died_at.to_string())),
        ("Version", letter.version.as_ref().map(ToString::to_string)),
    ];
    print_line(format!("Dead letter {}", letter.id))?;
    for (label, value) in facts {
        if let Some(value) = value {
            print_line(format!("  {label:<13}{value}"))?;
        }
    }
    let fields: Vec<_> = letter.fields.iter().map(|(name, value)| format!("{name} = {value}")).collect();
    print_section("Kept fields", &fields.join("\n"))?;
    print_section("Error", &letter.error)?;
    let stack_title =
        if detail.stack_is_example { "Stack trace of another dead letter with this cause" } else { "Stack trace" };
    print_section(stack_title, detail.stack.as_deref().unwrap_or_default())?;

    let mut history = Vec::new();
    for entry in &detail.history {
        let replay = entry.replay.as_ref().map(|id| format!(" (replay {id})")).unwrap_or_default();
        history.push(format!("{}  {}  {}{replay}", entry.at, entry.letter, entry.describe()));
    }
    print_section("History", &history.join("\n"))
}

/// Prints a title and indented lines. With no text, it prints nothing.
fn print_section(title: &str, text: &str) -> io::Result<()> {
    if !text.is_empty() {
        print_line("")?;
        print_line(title)?;
    }
    text.lines().try_for_each(|line| print_line(format!("  {}", line.replace('\t', "    "))))
}

fn print_breakdown(breakdown: &Breakdown) -> io::Result<()> {
    if breakdown.total == 0 {
        return print_line("dlqd has no dead letter that matches.");
    }
    let statuses = LetterStatus::ALL.map(|status| (breakdown.statuses.of(status), status.as_str()));
    let statuses: Vec<_> =
        statuses.iter().filter(|(rows, _)| *rows > 0).map(|(rows, name)| format!("{} {name}", count(*rows))).collect();
    print_line(format!("{}: {}", counted(breakdown.total, "dead letter"), statuses.join(", ")))?;
    for field in &breakdown.fields {
        print_line("")?;
        print_field(field, breakdown.total)?;
    }
    for payload in &breakdown.payload_fields {
        print_line("")?;
        print_line(format!(
            "The source {} keeps no field. Its payloads have: {}",
            payload.source,
            payload.names.join(", ")
        ))?;
        print_line(format!("To keep one from now on, add this to the source in the config: {}", payload.config_line))?;
    }
    Ok(())
}

fn print_field(field: &FieldBreakdown, total: u64) -> io::Result<()> {
    let name = &field.field;
    if field.missing == total {
        return print_line(format!(
            "None has a kept field named {name}. The source's keep setting names the fields to keep."
        ));
    }
    let at_least = if field.distinct_complete { "" } else { "at least " };
    let missing =
        if field.missing > 0 { format!(", and is missing in {}", count(field.missing)) } else { String::new() };
    print_line(format!("{name} has {at_least}{}{missing}", counted(field.distinct, "different value")))?;
    let rows = field.top.iter().map(|it| [count(it.count), percent(it.count as f64 / total as f64), it.value.clone()]);
    print_table(["COUNT", "SHARE", "VALUE"], rows)?;
    field.hint.as_ref().map_or(Ok(()), print_line)
}
