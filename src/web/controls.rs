//! The buttons and forms that change things.
//!
//! What a form is about travels in its action's query string, because a browser alters some characters in a field.

use maud::{Markup, html};

use super::link::{Link, Subject};
use super::session::Visitor;
use crate::engine::SourceView;
use crate::model::{Name, PUSH, Rule};

const DURATIONS: [(&str, &str); 5] =
    [("1h", "1 hour"), ("4h", "4 hours"), ("12h", "12 hours"), ("1d", "1 day"), ("7d", "7 days")];
const MAX_PLACES: usize = 5;

/// Someone who may only read gets a link to sign in again in place of the control.
pub fn for_admin(visitor: &Visitor, label: &str, control: Markup) -> Markup {
    let sign_in = Link::to("sign-in").back_to(&visitor.here);
    html! { @if visitor.is_admin() { (control) } @else {
        a.button.locked href=(sign_in) title="Your token can only read. Sign in with an admin token." { (label) }
    } }
}

pub fn button(visitor: &Visitor, label: &str, action: Link) -> Markup {
    let form =
        html! { form data-key=(label) method="post" action=(action.back_to(&visitor.here)) { button { (label) } } };
    for_admin(visitor, label, form)
}

pub fn silence(visitor: &Visitor, label: &str, subject: &Subject, rule: Option<Rule>) -> Markup {
    let action = subject.link("silences").maybe("rule", rule.map(Rule::as_str)).back_to(&visitor.here);
    let form = html! { form.fields method="post" action=(action) {
        p.hint {
            "Nothing is sent for "
            @match (rule, &subject.cause, &subject.job_type) {
                (Some(_), ..) => "this alert",
                (_, Some(_), _) => "alerts that name this cause",
                (_, _, Some(_)) => "this job type",
                _ => "this queue",
            }
            ". Alerts still show here, and still throttle."
        }
        label { "For" select name="duration" { @for (value, name) in DURATIONS { option value=(value) { (name) } } } }
        label { "Reason" input name="reason" maxlength="500" placeholder="Optional" autocomplete="off"; }
        button.primary { "Add the silence" }
    } };
    menu(visitor, label, form)
}

/// `places` are the sources and queues that it could be planned on.
pub fn replay(visitor: &Visitor, subject: &Subject, places: &[(Name, Name)], sources: &[SourceView]) -> Markup {
    let source = |name: &Name| sources.iter().find(|source| source.name == *name);
    let open: Vec<_> = places.iter().filter(|(name, _)| source(name).is_some_and(|it| it.allows_replay)).collect();
    let action = |(source, queue): &(Name, Name)| {
        let place = Subject { source: Some(source.clone()), queue: Some(queue.clone()), ..subject.clone() };
        place.link("replays").back_to(&visitor.here)
    };
    let content = match (open.first(), places.iter().find(|(source, _)| *source != PUSH)) {
        (Some(first), _) => html! { form.fields method="post" action=(action(first)) {
            p.hint { "First you get a plan. Nothing moves until someone approves it." }
            div.choices role="radiogroup" aria-label="What to do" {
                label { input type="radio" name="action" value="replay" checked; "Replay in stages" }
                label { input type="radio" name="action" value="dismiss"; "Dismiss for good" }
            }
            details.narrowing { summary { "Narrow it down" } div.pairs {
                label { "Newer than" input name="newer_than" placeholder="2h" autocomplete="off"; }
                label { "Older than" input name="older_than" placeholder="15m" autocomplete="off"; }
                label { "At most" input name="limit" type="number" min="1" placeholder="All"; }
                label { "Send to" input name="target" placeholder="Their origin" autocomplete="off"; }
            } }
            @for place in open.iter().take(MAX_PLACES) {
                button.primary data-key=(action(place)) formaction=(action(place)) {
                    "Make a plan" @if places.len() > 1 { " for " (place.1) " on " (place.0) }
                }
            }
        } },
        (None, Some((source, _))) => html! { div.fields { p {
            "Replay is off for the source " b { (source) } ". Add " code { "?replay=on" } " to its URL, or set "
            code { "replay.allow" } " in its config."
        } } },
        (None, None) => {
            html! { div.fields { p { "These dead letters were pushed to dlqd, so it cannot reach their queue." } } }
        }
    };
    menu(visitor, "Replay", content)
}

fn menu(visitor: &Visitor, label: &str, content: Markup) -> Markup {
    for_admin(visitor, label, html! { details.menu data-key=(label) { summary.button { (label) } (content) } })
}
