//! The buttons and forms with which an admin changes things, and the forms for silences and replays.
//!
//! The names of a form's queue and job type travel in the query string of its address, not in hidden fields,
//! because a browser alters some characters in a field, such as line breaks.

use maud::{Markup, html};

use super::link::{Link, Subject};
use super::session::Visitor;
use super::submission::{self, FormValues};
use crate::engine::SourceView;
use crate::letters::{LetterView, Selection};
use crate::model::{Name, PUSH};

/// Each choice as it is sent, and as it is shown. The first is the default.
const SILENCE_DURATIONS: [(&str, &str); 5] =
    [("1h", "1 hour"), ("4h", "4 hours"), ("12h", "12 hours"), ("1d", "1 day"), ("7d", "7 days")];

/// A dead letter queue, named with its source.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct QueueAddress {
    pub source: Name,
    pub queue: Name,
}

impl QueueAddress {
    pub fn of_letter(letter: &LetterView) -> Self {
        Self { source: letter.source.clone(), queue: letter.queue.clone() }
    }
}

/// Shows `control` to an admin. Someone who may only read gets a link to sign in again in its place.
pub fn for_admin(visitor: &Visitor, label: &str, control: Markup) -> Markup {
    if visitor.is_admin {
        return control;
    }
    let sign_in = Link::to("sign-in").back_to(&visitor.here);
    html! { a.button.locked href=(sign_in) title="You can only read here. Sign in as an admin to change it." { (label) } }
}

/// A form that takes effect once, even if it is sent twice.
pub fn form(action: &Link, fields: Markup) -> Markup {
    html! { form.fields method="post" action=(action) { (submission::id_field()) (fields) } }
}

/// A form that is a single button.
pub fn button(visitor: &Visitor, label: &str, action: Link) -> Markup {
    let form = html! { form data-key=(label) method="post" action=(action.back_to(&visitor.here)) {
        (submission::id_field())
        button { (label) }
    } };
    for_admin(visitor, label, form)
}

/// A button that opens a small panel, which usually holds a form.
pub fn menu(visitor: &Visitor, label: &str, panel: Markup) -> Markup {
    for_admin(visitor, label, html! { details.menu data-key=(label) { summary.button { (label) } (panel) } })
}

/// A list to choose one of `choices` from. Each choice is the value that is sent, and the text that is shown.
pub fn select(label: &str, name: &str, choices: &[(&str, &str)], values: &FormValues) -> Markup {
    html! { label { (label) select name=(name) { @for (value, text) in choices {
        option value=(value) selected[values.get(name) == Some(value)] { (text) }
    } } } }
}

pub fn reason_field(values: &FormValues) -> Markup {
    html! { label {
        "Reason"
        input name="reason" value=[values.get("reason")] maxlength="300" placeholder="Optional" autocomplete="off";
    } }
}

/// The menu that silences `subject`.
pub fn silence(visitor: &Visitor, label: &str, subject: &Subject) -> Markup {
    let action = subject.link("silences").back_to(&visitor.here);
    let silenced = if subject.cause.is_some() {
        "alerts that name this cause"
    } else if subject.job_type.is_some() {
        "this job type"
    } else {
        "this queue"
    };
    let fields = html! {
        p.hint { "Nothing is sent for " (silenced) ". Alerts still show here, and they still throttle producers." }
        (silence_fields(&FormValues::default()))
    };
    menu(visitor, label, form(&action, fields))
}

pub fn silence_fields(values: &FormValues) -> Markup {
    html! {
        (select("For", "duration", &SILENCE_DURATIONS, values))
        (reason_field(values))
        button.primary { "Add the silence" }
    }
}

/// The menu that plans a replay of `subject`, which occurs in `queues`. One plan covers them all.
pub fn replay(visitor: &Visitor, subject: &Subject, queues: &[QueueAddress], sources: &[SourceView]) -> Markup {
    replay_selection(visitor, &subject.selection(), queues, sources)
}

/// The menu that plans a replay of a masked selection, or says why none of its `queues` can be replayed.
pub fn replay_selection(
    visitor: &Visitor,
    selection: &Selection,
    queues: &[QueueAddress],
    sources: &[SourceView],
) -> Markup {
    let replayable = queues.iter().filter(|address| allows_replay(sources, &address.source)).count();
    if replayable == 0 {
        return menu(visitor, "Replay", why_no_replay(queues));
    }
    let fields = html! {
        p.hint { "First you get a plan. Nothing moves until someone approves it." }
        (replay_fields(&FormValues::default()))
        button.primary { "Make a plan" }
        @if replayable < queues.len() { p.hint { "dlqd is not allowed or not able to replay some of the queues." } }
    };
    menu(visitor, "Replay", form(&Link::to("replays").with_selection(selection).back_to(&visitor.here), fields))
}

pub fn allows_replay(sources: &[SourceView], name: &Name) -> bool {
    sources.iter().any(|source| source.name == *name && source.allows_replay)
}

/// The fields of the replay form, without its buttons.
pub fn replay_fields(values: &FormValues) -> Markup {
    let is_dismissal = values.get("action") == Some("dismiss");
    let was_sent = values.get("action").is_some();
    let text_field = |label: &str, name: &str, example: &str| {
        html! { label { (label) input name=(name) value=[values.get(name)] placeholder=(example) autocomplete="off"; } }
    };
    html! {
        div.choices role="radiogroup" aria-label="What to do" {
            label { input type="radio" name="action" value="replay" checked[!is_dismissal]; "Replay in stages" }
            label { input type="radio" name="action" value="dismiss" checked[is_dismissal]; "Dismiss for good" }
        }
        details.narrowing open[was_sent] { summary { "Narrow it down" } div.pairs {
            (text_field("Newer than", "newer_than", "2h"))
            (text_field("Older than", "older_than", "15m"))
            label { "At most" input name="limit" value=[values.get("limit")] type="number" min="1" placeholder="All"; }
            (text_field("Send to", "target", "Their origin"))
        } }
    }
}

fn why_no_replay(queues: &[QueueAddress]) -> Markup {
    html! { div.fields { p { @match queues.iter().find(|address| address.source != PUSH) {
        Some(address) => {
            "Replay is off for the source " b { (address.source) } ". Add " code { "?replay=on" }
            " to its URL, or set " code { "replay.allow" } " in its config."
        }
        None => "These dead letters were pushed to dlqd, so it cannot reach their queue.",
    } } } }
}
