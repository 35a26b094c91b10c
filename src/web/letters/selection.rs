//! Reads a selection of dead letters from a page's address, and says in words what it selects.

use std::collections::BTreeMap;

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use maud::{Markup, html};
use url::form_urlencoded;

use crate::http::ApiError;
use crate::http::access::Caller;
use crate::letters::Selection;
use crate::model::{CauseId, Time};
use crate::web::format;
use crate::web::link::Link;

/// How many ids or values of one filter are named. A selection of ticked rows can have many.
const MAX_NAMED: usize = 10;

/// The titles of the causes that dlqd knows, by id.
pub type CauseTitles = BTreeMap<CauseId, String>;

/// The selection in the query string. It is not masked yet. Other parameters are ignored.
pub struct SelectionParams(pub Selection);

/// One filter of a selection.
struct SelectionTerm {
    /// The parameter that holds it in an address.
    parameter: &'static str,
    label: &'static str,
    value: Markup,
}

impl<S: Sync> FromRequestParts<S> for SelectionParams {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ApiError> {
        let mut selection = Selection::default();
        for (name, value) in form_urlencoded::parse(parts.uri.query().unwrap_or_default().as_bytes()) {
            selection.set(&name, &value, Time::now()).map_err(ApiError::bad_request)?;
        }
        Ok(Self(selection))
    }
}

pub async fn cause_titles(caller: &Caller, selection: &Selection) -> Result<CauseTitles, ApiError> {
    let ids = selection.causes.clone();
    caller.read(move |view| view.cause_titles(&ids)).await
}

/// The filters as a list of terms.
pub fn terms(selection: &Selection, causes: &CauseTitles) -> Markup {
    html! { @for term in terms_of(selection, causes) { dt { (term.label) } dd { (term.value) } } }
}

/// The filters in a line, each with a link that takes it away. The status is left out, since the list shows that.
pub fn chips(selection: &Selection, causes: &CauseTitles) -> Markup {
    let here = Link::letters(selection);
    html! { dl.pills.chips { @for term in terms_of(selection, causes).iter().filter(|term| term.parameter != "status") {
        div data-key=(term.parameter) {
            dt { (term.label) }
            dd { (term.value) }
            dd { a href=(here.set(term.parameter, None)) aria-label={ "Remove the filter " (term.label) } { "×" } }
        }
    } } }
}

fn terms_of(selection: &Selection, causes: &CauseTitles) -> Vec<SelectionTerm> {
    let Selection { source, queue, job_type, nature, incident, ids, fields, status, since, until, search, .. } =
        selection;
    let text = |text: &str| html! { bdi { (text) } };
    let cause = |id: &CauseId| format::cause_link(id, causes.get(id).map(String::as_str));
    let id = |id: &String| match id.parse() {
        Ok(row) => html! { a href=(Link::letter(row)) { (id) } },
        Err(_) => text(id),
    };
    let incident_link = |id: &String| html! { a href=(Link::to("incident").with("id", id)) { (id) } };
    let terms: [(_, _, Vec<Markup>); 12] = [
        ("search", "Search", search.iter().map(|search| text(search)).collect()),
        ("source", "Source", source.iter().map(|source| text(source)).collect()),
        ("queue", "Queue", queue.patterns().map(|pattern| text(&pattern)).collect()),
        ("job_type", "Job type", job_type.patterns().map(|pattern| text(&pattern)).collect()),
        ("cause", "Cause", selection.causes.iter().map(cause).collect()),
        ("nature", "Nature", nature.iter().map(|nature| text(nature.as_str())).collect()),
        ("incident", "Incident", incident.iter().map(incident_link).collect()),
        ("id", "Id", ids.iter().map(id).collect()),
        ("where", "Where", fields.iter().map(|it| text(&format!("{} = {}", it.field, it.value))).collect()),
        ("status", "Status", status.iter().map(|status| text(status.as_str())).collect()),
        ("since", "Died after", since.iter().copied().map(format::date_time).collect()),
        ("until", "Died before", until.iter().copied().map(format::date_time).collect()),
    ];
    let given = terms.into_iter().filter(|(_, _, values)| !values.is_empty());
    given.map(|(parameter, label, values)| SelectionTerm { parameter, label, value: joined(&values) }).collect()
}

fn joined(values: &[Markup]) -> Markup {
    html! {
        @for (index, value) in values.iter().take(MAX_NAMED).enumerate() { @if index > 0 { ", " } (value) }
        @if values.len() > MAX_NAMED { " and " (values.len() - MAX_NAMED) " more" }
    }
}
