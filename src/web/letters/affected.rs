//! The card "Who was affected": how many of some dead letters are still dead, and which kept values they have.
//!
//! Any page can show it for any selection: call `load`, and then `card`.

use maud::{Markup, html};

use crate::http::ApiError;
use crate::http::access::Caller;
use crate::letters::{Breakdown, BreakdownRequest, FieldBreakdown, FieldValue, LetterStatus, PayloadFields, Selection};
use crate::web::link::Link;
use crate::web::{chart, format, layout};

/// How many values of each field are listed. The CSV file has them all.
const TOP_VALUES: usize = 5;
/// How many of the newest dead letters are counted. More would be exact for a larger outage, but an open page counts
/// them again at each update.
const MAX_COUNTED: u64 = 100_000;

/// What the dead letters of a selection have in their kept fields.
pub struct Affected {
    pub selection: Selection,
    pub breakdown: Breakdown,
}

/// Counts the dead letters of a masked selection.
pub async fn load(caller: &Caller, selection: &Selection) -> Result<Affected, ApiError> {
    let request = BreakdownRequest { fields: Vec::new(), top: TOP_VALUES, max_letters: MAX_COUNTED };
    Ok(Affected { breakdown: caller.breakdown(selection, request).await?, selection: selection.clone() })
}

impl Affected {
    /// The whole card, with the links to the list and to its CSV file.
    pub fn card(&self) -> Markup {
        let links = html! { @if self.breakdown.total > 0 { div.line {
            a.button href=(Link::letters(&self.selection)) { "List them" }
            a.button href=(Link::letters_csv(&self.selection)) { "Download CSV" }
        } } };
        layout::card("affected", "Who was affected", links, self.content())
    }

    /// The card without its links, for the list itself.
    pub fn fields_card(&self) -> Markup {
        layout::card("affected", "Who was affected", "", self.content())
    }

    fn content(&self) -> Markup {
        let Breakdown { total, complete, fields, payload_fields, .. } = &self.breakdown;
        if *total == 0 {
            let help =
                "A dead letter is listed if dlqd could read it, and until the ledger's retention deletes its row.";
            return format::empty_state("No dead letter to list", help);
        }
        let hints: Vec<_> = fields.iter().filter_map(|field| field.hint.as_ref()).collect();
        html! {
            div.inset.affected {
                p { @if !complete { "Of the newest " } b { (format::counted(*total, "dead letter")) }
                    @if let Some(since) = self.selection.since { " since " (format::date_time(since)) }
                    ": " (self.statuses()) "." }
                @for hint in hints { p.banner.info { bdi { (hint) } } }
            }
            @if !fields.is_empty() { div.field-values { @for field in fields { (self.field_values(field)) } } }
            @for names in payload_fields { (keep_hint(names)) }
            @if fields.is_empty() && payload_fields.is_empty() { p.more { span {
                "These have no kept fields. To see the orders or customers of later dead letters, name their fields in \
                 the source's " code { "keep" } " setting, or send " code { "keep" } " with each pushed event."
            } } }
        }
    }

    /// How many have each status, as in "40 still dead, 25 replayed".
    fn statuses(&self) -> Markup {
        let counts = self.breakdown.statuses;
        let parts = [
            (LetterStatus::Dead, counts.dead, "still dead"),
            (LetterStatus::Replayed, counts.replayed, "replayed"),
            (LetterStatus::Dismissed, counts.dismissed, "dismissed"),
            (LetterStatus::Gone, counts.gone, "gone"),
            (LetterStatus::Unknown, counts.unknown, "with an unknown status"),
        ];
        html! { @for (index, (status, count, words)) in parts.into_iter().filter(|(_, count, _)| *count > 0).enumerate() {
            @if index > 0 { ", " }
            a href=(Link::letters(&Selection { status: vec![status], ..self.selection.clone() })) {
                (format::count(count)) " " (words)
            }
        } }
    }

    fn field_values(&self, field: &FieldBreakdown) -> Markup {
        let Breakdown { total, complete, .. } = self.breakdown;
        let unlisted = field.distinct - field.top.len() as u64;
        let is_exact = complete && field.distinct_complete;
        html! { section data-key=(field.field) {
            h3 { bdi { (field.field) } " " small {
                @if !is_exact { "at least " } (format::counted(field.distinct, "value"))
                @if field.missing > 0 { " · missing in " (format::count(field.missing)) }
            } }
            ul { @for value in &field.top { li data-key=(value.value) {
                a.cut href=(self.link_to_value(&field.field, &value.value)) title=(value.value) { (value.value) }
                (chart::meter(&[(chart::colour(0).as_str(), value.count)], total))
                span.number { (format::count(value.count)) }
            } } }
            @if unlisted > 0 { small { "and " (format::count(unlisted)) " more" } }
        } }
    }

    /// The list of those among the selected dead letters that have this value.
    fn link_to_value(&self, field: &str, value: &str) -> Link {
        let mut selection = self.selection.clone();
        selection.fields.retain(|other| other.field != field);
        selection.fields.push(FieldValue { field: field.into(), value: value.into() });
        Link::letters(&selection)
    }
}

/// Names the fields that a source's payloads have, and the line of config that keeps one.
fn keep_hint(fields: &PayloadFields) -> Markup {
    html! { div.inset.keep-hint data-key=(fields.source) {
        p { "dlqd stores nothing of a payload until you name a field. The payloads on " b { (fields.source) } " have these:" }
        p.line { @for name in &fields.names { code.tag { (name) } } }
        p { "To keep one for the dead letters that come next, add this line to the source in the config:" }
        pre { (fields.config_line) }
    } }
}
