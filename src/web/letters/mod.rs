//! The list of single dead letters, and the search box that leads to it.
//!
//! The list's address holds a masked selection. The search box is sent as a form and masked here, so what a person
//! types reaches no address, and no log of a proxy.

pub mod affected;
pub mod letter;
pub mod payload;
pub mod selection;
mod table;

use axum::Form;
use axum::response::{IntoResponse, Redirect, Response};
use maud::{Markup, html};
use serde::Deserialize;

use self::selection::SelectionParams;
use super::controls::{self, QueueAddress};
use super::layout::{self, Page};
use super::link::Link;
use super::session::Visitor;
use super::{format, health};
use crate::engine::SourceView;
use crate::http::{ApiError, QueryParams};
use crate::letters::{LetterId, LetterPage, LetterStatus, Selection};

/// More rows save clicks, but the browser fetches all of them again at each update.
const ROWS_PER_PAGE: usize = 50;

#[derive(Deserialize)]
pub struct LettersPageQuery {
    /// Shows the rows that are older than this one.
    before: Option<LetterId>,
}

#[derive(Deserialize)]
pub struct SearchForm {
    search: String,
}

/// The search box of the top bar.
pub fn search_box() -> Markup {
    html! { form.search role="search" method="post" action=(Link::to("search")) {
        input #search type="search" name="search" placeholder="Find a dead letter" aria-label="Find a dead letter"
            title="An id, a kept value, or words of an error" autocomplete="off";
    } }
}

/// Goes to the dead letter that a search finds, or to the list if it finds none or several.
pub async fn search(visitor: Visitor, Form(form): Form<SearchForm>) -> Result<Redirect, ApiError> {
    let text = form.search.trim();
    if text.is_empty() {
        return Ok(Link::to("letters").redirect());
    }
    let typed = Selection { search: Some(text.into()), ..Selection::default() };
    let selection = visitor.caller.masked(&typed).await?;
    let found = visitor.caller.letters(&selection, None, 2).await?;
    Ok(match &found.letters[..] {
        [only] => Link::letter(only.id).redirect(),
        _ => Link::letters(&selection).redirect(),
    })
}

pub async fn page(
    visitor: Visitor,
    SelectionParams(asked): SelectionParams,
    QueryParams(query): QueryParams<LettersPageQuery>,
) -> Result<Response, ApiError> {
    let selection = visitor.caller.masked(&asked).await?;
    if selection != asked {
        // The address holds personal data, which every link and every update of the page would repeat.
        return Ok(Link::letters(&selection).redirect().into_response());
    }
    let list = visitor.caller.letters(&selection, query.before, ROWS_PER_PAGE).await?;
    let (sources, now) = visitor.caller.read(|view| (view.sources(), view.now())).await?;
    let causes = selection::cause_titles(&visitor.caller, &selection).await?;
    let is_narrowed = Selection { status: Vec::new(), ..selection.clone() } != Selection::default();
    // One dead letter shows all its values in its own row.
    let has_several = list.letters.len() > 1 || query.before.is_some();
    let affected =
        if is_narrowed && has_several { Some(affected::load(&visitor.caller, &selection).await?) } else { None };

    let about = html! { @if is_narrowed {
        (selection::chips(&selection, &causes))
    } @else {
        "Each death of a job or message, newest first. Search by an id, a kept value, or words of an error."
    } };
    let actions = html! { @if !list.letters.is_empty() {
        (download_links(&selection))
        (replay_menu(&visitor, &selection, &list, &sources))
    } };
    let rows = html! {
        @if list.letters.is_empty() { (nothing_found(&selection)) } @else { (table::form(&list.letters, &visitor, &sources, now)) }
        (page_links(&list, query.before.is_some(), &visitor.here))
    };
    let title = list.total.map_or("Dead letters".into(), |total| format::counted(total, "dead letter"));
    let list_card = layout::card("letters", &title, status_links(&selection), rows);
    let content = html! {
        (layout::heading(html! {}, "Dead letters", about, actions))
        div.width.stack {
            (health::unobserved_sources(&sources))
            @match &affected {
                Some(affected) => div.columns { (list_card) aside.stack { (affected.fields_card()) } },
                None => (list_card),
            }
        }
    };
    Ok(Page::new("Dead letters", "letters").render(&visitor, content).into_response())
}

/// The status as a coloured label.
fn status_badge(status: LetterStatus) -> Markup {
    let (tone, meaning) = match status {
        LetterStatus::Dead => ("critical", "It is in the dead letter queue"),
        LetterStatus::Replayed => ("info", "It was sent to be run again"),
        LetterStatus::Dismissed => ("neutral", "dlqd took it out of the queue without running it"),
        LetterStatus::Gone => ("neutral", "It left the queue in some other way"),
        LetterStatus::Unknown => ("warning", "dlqd cannot tell whether it is still in the queue"),
    };
    html! { span class={ "badge " (tone) } title=(meaning) { (status.as_str()) } }
}

/// The links to the same list as a CSV file, and in the API.
fn download_links(selection: &Selection) -> Markup {
    html! {
        a.button href=(Link::letters_csv(selection)) { "Download CSV" }
        a.button href=(Link::to("v1/letters").with_selection(selection)) title="The same list in the API" { "JSON" }
    }
}

/// The menu that plans a replay of the whole selection. There is none if the list shows nothing to replay.
fn replay_menu(visitor: &Visitor, selection: &Selection, list: &LetterPage, sources: &[SourceView]) -> Markup {
    let has_open = list.next.is_some() || list.letters.iter().any(|letter| letter.status.is_open());
    let queues: Vec<_> = list.letters.iter().map(QueueAddress::of_letter).collect();
    html! { @if has_open && selection.check_plannable().is_ok() { (controls::replay_selection(visitor, selection, &queues, sources)) } }
}

/// The links that narrow the list to one status.
fn status_links(selection: &Selection) -> Markup {
    let link = |label: &str, status: Vec<LetterStatus>| {
        let is_current = status == selection.status;
        let address = Link::letters(&Selection { status, ..selection.clone() });
        html! { a.sentence href=(address) aria-current=[is_current.then_some("true")] { (label) } }
    };
    html! { nav.segments aria-label="Status" {
        (link("all", Vec::new()))
        @for status in LetterStatus::ALL { (link(status.as_str(), vec![status])) }
    } }
}

fn page_links(list: &LetterPage, is_later_page: bool, here: &Link) -> Markup {
    html! { @if is_later_page || list.next.is_some() { nav.more aria-label="Pages" {
        span {}
        @if is_later_page { a.button data-key="newest" href=(here.set("before", None)) { "Newest" } }
        @if let Some(next) = list.next {
            a.button data-key="older" href=(here.set("before", Some(&next.to_string()))) { "Older" }
        }
    } } }
}

fn nothing_found(selection: &Selection) -> Markup {
    if *selection == Selection::default() {
        return format::empty_state("No dead letters yet", "Each dead letter gets a row here when dlqd sees it.");
    }
    format::empty_state(
        "No dead letter matches",
        html! {
            @if selection.search.is_some() {
                "A search finds a whole id, a whole kept value, or whole words of an error. A value in the payload \
                 can be found only if the source's " code { "keep" } " setting names its field. "
            }
            "Rows that are older than the ledger's retention are not listed."
        },
    )
}
