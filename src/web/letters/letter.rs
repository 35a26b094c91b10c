//! The page of one dead letter: its error, its details, its kept fields and links, and what has happened to its job.

use maud::{Markup, html};
use serde::Deserialize;

use super::{payload, status_badge};
use crate::config::{Config, LinkValues};
use crate::engine::SourceView;
use crate::http::{ApiError, QueryParams};
use crate::letters::{FieldValue, HistoryEntry, HistoryKind, LetterDetail, LetterId, LetterView, Selection};
use crate::model::Time;
use crate::web::controls::{self, QueueAddress};
use crate::web::layout::{self, Page};
use crate::web::link::Link;
use crate::web::session::Visitor;
use crate::web::{format, health, timeline};

/// The most characters of an earlier error in the history. The page of that death has all of it.
const MAX_ERROR_CHARS: usize = 160;

#[derive(Deserialize)]
pub struct LetterPageQuery {
    pub id: LetterId,
}

pub async fn page(
    mut visitor: Visitor,
    QueryParams(LetterPageQuery { id }): QueryParams<LetterPageQuery>,
) -> Result<Markup, ApiError> {
    let detail = visitor.caller.letter(id).await?;
    let letter = &detail.letter;
    visitor.visit_queue(&letter.source, &letter.queue);
    let (mut sources, now) = visitor.caller.read(|view| (view.sources(), view.now())).await?;
    sources.retain(|source| source.name == letter.source);
    let payload_card = payload::card(letter, &visitor, now).await?;
    let actions = html! { @if letter.status.is_open() { (replay_buttons(letter, &visitor, &sources)) } };
    let content = html! {
        (heading(letter, actions))
        div.width.stack {
            (health::unobserved_sources(&sources))
            div.columns {
                div.stack { (error_card(&detail)) (history_card(&detail, now)) }
                aside.stack {
                    (fields_card(letter))
                    (links_card(letter, &visitor.caller.config()))
                    (details_card(letter))
                    (payload_card)
                }
            }
        }
    };
    Ok(Page::new(&title(letter), "letters").render(&visitor, content))
}

/// The job type and the job's id, as in "charge 1150".
pub fn title(letter: &LetterView) -> String {
    format!("{} {}", letter.job_type, letter.job_id.clone().unwrap_or_else(|| letter.id.to_string()))
}

pub fn heading(letter: &LetterView, actions: Markup) -> Markup {
    let trail =
        html! { a href=(Link::to("letters")) { "Dead letters" } a href=(Link::letter(letter.id)) { (letter.id) } };
    let about = html! {
        span { (status_badge(letter.status)) }
        span { "Died in " a href=(Link::queue(&letter.source, &letter.queue)) { (letter.queue) } " on " (letter.source) }
        span { (format::date_time(letter.died_at)) }
    };
    layout::heading(trail, title(letter), about, actions)
}

/// The buttons that plan a replay or a dismissal of this dead letter alone.
fn replay_buttons(letter: &LetterView, visitor: &Visitor, sources: &[SourceView]) -> Markup {
    let selection = Selection { ids: vec![letter.id.to_string()], ..Selection::default() };
    if !controls::allows_replay(sources, &letter.source) {
        return controls::replay_selection(visitor, &selection, &[QueueAddress::of_letter(letter)], sources);
    }
    let action = Link::to("replays").with_selection(&selection).back_to(&visitor.here);
    let buttons = html! { div.line {
        button name="action" value="dismiss" { "Dismiss" }
        button.primary name="action" value="replay" { "Replay" }
    } };
    controls::for_admin(visitor, "Replay", controls::form(&action, buttons))
}

fn error_card(detail: &LetterDetail) -> Markup {
    let letter = &detail.letter;
    let stack = detail.stack.as_deref().unwrap_or_default();
    let content = html! { div.inset.stack {
        p { "Cause: " (format::cause_link(&letter.cause, Some(&letter.cause_title))) " " (format::nature(letter.nature)) }
        @if detail.stack_is_example {
            (format::trace(&letter.error, "", None))
            p.hint { "Its own stack trace was not kept. This one is from another dead letter with the same cause." }
            (format::trace("", stack, None))
        } @else if letter.error.is_empty() && stack.is_empty() {
            p.hint { "No error was recorded with this dead letter." }
        } @else {
            (format::trace(&letter.error, stack, None))
        }
    } };
    layout::card("error", "Error", html! { small { "Personal data is masked" } }, content)
}

/// The kept fields. Each value links to all dead letters that have it.
fn fields_card(letter: &LetterView) -> Markup {
    let with_value = |field: &str, value: &str| {
        let fields = vec![FieldValue { field: field.into(), value: value.into() }];
        Link::letters(&Selection { fields, ..Selection::default() })
    };
    let content = html! { dl.terms { @for (name, value) in &letter.fields {
        dt { (name) } dd { a href=(with_value(name, value)) title="List all dead letters with this value" { (value) } }
    } } };
    html! { @if !letter.fields.is_empty() { (layout::card("fields", "Kept fields", "", content)) } }
}

/// The links that the config's templates give for this dead letter.
fn links_card(letter: &LetterView, config: &Config) -> Markup {
    let LetterView { source, queue, job_type, job_id, fields, died_at, .. } = letter;
    let values = LinkValues { source, queue, job_type, id: job_id.as_deref(), fields, died_at: *died_at };
    let links: Vec<_> = config.links.iter().filter_map(|(name, link)| Some((name, link.expand(&values)?))).collect();
    let content =
        html! { ul.rows { @for (name, address) in &links { li { (format::external_link(Some(address), name)) } } } };
    html! { @if !links.is_empty() { (layout::card("links", "Links", "", content)) } }
}

fn details_card(letter: &LetterView) -> Markup {
    let not_recorded = || format::unknown("The dead letter does not say");
    let time = |at: Option<Time>| at.map_or_else(not_recorded, format::date_time);
    let content = html! { dl.terms {
        dt { "Job type" } dd { a href=(Link::queue(&letter.source, &letter.queue).with("job_type", &letter.job_type)) { (letter.job_type) } }
        @if let Some(id) = &letter.job_id { dt { "Id" } dd { (id) } }
        @if let Some(origin) = &letter.origin { dt { "Came from" } dd { (origin) } }
        @if let Some(class) = &letter.error_class { dt { "Error class" } dd { (class) } }
        @if let Some(version) = &letter.version { dt { "Version" } dd { (version) } }
        dt { "Attempts" } dd { @match letter.attempts { Some(attempts) => (attempts), None => (not_recorded()) } }
        dt { "Enqueued" } dd { (time(letter.enqueued_at)) }
        dt { "First failed" } dd { (time(letter.first_failed_at)) }
        dt { "Died" } dd { (format::date_time(letter.died_at)) }
        @if letter.backlog { dt { "Found" } dd { (format::date_time(letter.seen_at)) ", in the backlog" } }
    } };
    layout::card("details", "Details", "", content)
}

/// The deaths and replays of the same job, newest first.
fn history_card(detail: &LetterDetail, now: Time) -> Markup {
    let content = html! { ol.timeline { @for entry in detail.history.iter().rev() {
        (timeline::entry(tone(entry.what), history_text(entry, detail.letter.id), format::ago(entry.at, now)))
    } } };
    layout::card("history", "History", "", content)
}

fn history_text(entry: &HistoryEntry, shown: LetterId) -> Markup {
    html! {
        span.sentence { (entry.describe()) }
        @if let Some(replay) = &entry.replay { " (" a href=(Link::replay(replay)) { (replay) } ")" }
        @if entry.what == HistoryKind::Died && entry.letter != shown {
            " as " a href=(Link::letter(entry.letter)) { (entry.letter) }
        }
        @if let Some(error) = entry.error.as_ref().filter(|error| !error.is_empty()) {
            ": " span.error { (format::shorten(error, MAX_ERROR_CHARS)) }
        }
    }
}

fn tone(what: HistoryKind) -> &'static str {
    match what {
        HistoryKind::Died | HistoryKind::ReplayFailed => "critical",
        HistoryKind::Replayed => "info",
        HistoryKind::ReplaySucceeded => "good",
        HistoryKind::ReplayUnknown => "warning",
        HistoryKind::Dismissed | HistoryKind::Gone => "neutral",
    }
}
