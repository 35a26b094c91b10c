//! The table of dead letters, in which an admin can tick rows to replay or dismiss them.

use maud::{Markup, html};

use super::status_badge;
use crate::engine::SourceView;
use crate::letters::LetterView;
use crate::model::Time;
use crate::web::link::Link;
use crate::web::session::Visitor;
use crate::web::{controls, format, submission};

/// How many kept fields a row shows. The dead letter's own page has them all.
const MAX_FIELDS: usize = 4;
/// The most characters of an error or a value in a row. More would only be cut off by the browser.
const MAX_ERROR_CHARS: usize = 200;
const MAX_VALUE_CHARS: usize = 40;

/// The table, inside the form that sends its ticked rows.
pub fn form(letters: &[LetterView], visitor: &Visitor, sources: &[SourceView], now: Time) -> Markup {
    let can_tick = |letter: &LetterView| {
        visitor.is_admin && letter.status.is_open() && controls::allows_replay(sources, &letter.source)
    };
    let has_ticks = letters.iter().any(can_tick);
    html! { form #ticked method="post" action=(Link::to("replay-ticked").back_to(&visitor.here)) {
        (submission::id_field())
        table.letters {
            thead { tr {
                @if has_ticks { th.tick { input #tick-all type="checkbox" aria-label="Tick all on this page"; } }
                th { "Dead letter" } th.number { "Died" }
            } }
            tbody { @for letter in letters { tr data-key=(letter.id) {
                @if has_ticks { td.tick { @if can_tick(letter) {
                    label { input type="checkbox" name="id" value=(letter.id) aria-label={ "Tick " (letter.id) }; }
                } } }
                td { (summary(letter)) }
                td.number { (format::ago(letter.died_at, now)) }
            } } }
        }
        @if has_ticks { div.more.ticked {
            span.wide { "First you get a plan. Nothing moves until someone approves it." }
            button name="action" value="dismiss" { "Dismiss ticked" }
            button.primary name="action" value="replay" { "Replay ticked" }
        } }
    } }
}

fn summary(letter: &LetterView) -> Markup {
    let error = if letter.error.is_empty() { &letter.cause_title } else { &letter.error };
    html! {
        div.line {
            a.name.covers href=(Link::letter(letter.id)) { (super::letter::title(letter)) }
            (status_badge(letter.status))
            small { (letter.queue) " on " (letter.source) }
        }
        span.cut.error { (format::shorten(error, MAX_ERROR_CHARS)) }
        @if !letter.fields.is_empty() { dl.pills { @for (name, value) in letter.fields.iter().take(MAX_FIELDS) {
            div { dt { (name) } dd { (format::shorten(value, MAX_VALUE_CHARS)) } }
        } } }
    }
}
