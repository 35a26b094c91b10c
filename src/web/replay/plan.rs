//! The cards of a replay's page that show what was selected, what the plan holds, and the form that approves it.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use maud::{Markup, html};

use super::{command_link, title, verb};
use crate::replay::{Action, Plan, ReplayConfig, RunView};
use crate::web::letters::selection::{self, CauseTitles};
use crate::web::link::Link;
use crate::web::session::Visitor;
use crate::web::{controls, format, layout, submission};

pub fn contents_card(run: &RunView, plan: &Plan, visitor: &Visitor) -> Markup {
    let content = html! {
        dl.figures {
            (format::figure(&format!("To {}", verb(run).to_lowercase()), format::count(plan.count), "a frozen set"))
            (format::figure("Skipped", format::count(plan.skipped.values().sum()), "match, but are left out"))
            // A plan for single dead letters may not have read the others.
            @if !run.request.selection.picks_rows() { (format::figure("Untouched", format::count(plan.unselected), "do not match")) }
        }
        @if run.queues.len() > 1 && plan.count > 0 {
            (breakdown("From", &run.queues.iter().map(|queue| (queue.place(), queue.count)).collect()))
        }
        (breakdown("Sent to", &plan.targets))
        (breakdown("Job types", &plan.job_types))
        (breakdown("Causes", &plan.causes))
        (breakdown("Skipped", &plan.skipped))
        @if !plan.left_out.is_empty() { div #left-out .breakdown {
            h3 { "Left out" }
            ul { @for left_out in &plan.left_out {
                li { span { b { (left_out.queue) } " on " (left_out.source) ": " (left_out.reason) } }
            } }
        } }
        @if plan.parked > 0 { div.fields.inset {
            p.hint { "Parked dead letters failed in every earlier replay. Include them once their cause is fixed." }
            (controls::button(visitor, "Plan again with the parked ones", Link::to("replays").with("with_parked", &run.id)))
        } }
    };
    layout::card("plan", "Plan", "", content)
}

/// A table of counts, largest first.
pub fn breakdown(title: &str, counts: &BTreeMap<String, u64>) -> Markup {
    let mut rows: Vec<_> = counts.iter().collect();
    rows.sort_by_key(|(_, count)| Reverse(**count));
    html! { @if !rows.is_empty() { div.breakdown {
        h3 { (title) }
        ul { @for (name, count) in rows { li { span { (name) } span.number { (format::count(*count)) } } } }
    } } }
}

pub fn approval_card(run: &RunView, plan: &Plan, config: &ReplayConfig, visitor: &Visitor) -> Markup {
    let is_replay = run.request.action == Action::Replay;
    let label = format!("Approve and {}", title(run).to_lowercase());
    let content = html! { form.fields.inset method="post" action=(command_link(run, "approve").back_to(&visitor.here)) {
        (submission::id_field())
        ul.cautions {
            @for warning in &plan.warnings { li { (warning) } }
            @if plan.inferred { li { "Success cannot be observed here. It is inferred from a message not coming back." } }
        }
        @if !plan.other_consumers.is_empty() { fieldset {
            legend { "These other consumer groups would get the records again" }
            @for group in &plan.other_consumers {
                label { input type="checkbox" name="accept" value=(group) required; span { "Accept for " b { (group) } } }
            }
            p.hint { "To spare them, cancel this plan and make one that sends to another topic." }
        } }
        div.line {
            (controls::for_admin(visitor, &label, html! { button.primary.danger[!is_replay] { (label) } }))
            @if is_replay { span.hint {
                @if run.queues.len() > 1 { "Each queue starts with a sample of up to " (config.sample) "." }
                @else { "A sample of " (config.sample.min(plan.count)) " goes first." }
                " It halts if under "
                (format::percent(config.min_success)) " of a stage succeed."
            } }
        }
    } };
    layout::card("approval", "Before you approve", "", content)
}

pub fn selection_card(run: &RunView, causes: &CauseTitles) -> Markup {
    let request = &run.request;
    let content = html! { dl.terms {
        (selection::terms(&request.selection, causes))
        @if let Some(limit) = request.limit { dt { "At most" } dd { (format::count(limit)) } }
        @if request.include_parked { dt { "Parked" } dd { "included" } }
        @if let Some(target) = &request.target { dt { "Send to" } dd { (target) } }
    } };
    let list = html! { a href=(Link::letters(&request.selection)) { "List them" } };
    layout::card("selection", "Selection", list, content)
}
