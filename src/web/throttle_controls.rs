//! The page that lists every throttle, and the forms and handlers that set and lift one by hand.
//!
//! `throttles.rs` words each throttle. The checks on a new throttle are those of the API.

use axum::Form;
use axum::response::Redirect;
use maud::{Markup, html};
use serde::Deserialize;

use super::layout::{self, Page};
use super::link::Link;
use super::paging::{PageQuery, Paged};
use super::session::{Admin, Visitor};
use super::submission::FormValues;
use super::{controls, format, health, throttles};
use crate::http::access::View;
use crate::http::throttles::{ClearThrottle, NewThrottle};
use crate::http::{ApiError, QueryParams};
use crate::model::{Span, Time};
use crate::throttle::{Throttle, ThrottleScope};

/// Each choice as it is sent, and as it is shown. The first is the default, as on the command line.
const DURATIONS: [(&str, &str); 5] =
    [("30m", "30 minutes"), ("2h", "2 hours"), ("12h", "12 hours"), ("1d", "1 day"), ("7d", "7 days")];

#[derive(Deserialize)]
pub struct SetThrottleForm {
    /// The share of jobs to let through, in percent.
    percent: String,
    duration: Span,
    #[serde(default)]
    reason: String,
}

#[derive(Deserialize)]
pub struct LiftThrottleForm {
    hold_off: Option<Span>,
    #[serde(default)]
    reason: String,
}

pub async fn page(visitor: Visitor, QueryParams(query): QueryParams<PageQuery>) -> Result<Markup, ApiError> {
    let read = |view: &View<'_>| (view.throttles(), view.ended_throttles(), view.sources(), view.now());
    let (throttles, ended, sources, now) = visitor.caller.read(read).await?;
    let paged = Paged::new(&throttles, query.page);
    let content = html! {
        (layout::list_heading("Throttles", "A throttle tells producers to send only a share of their jobs."))
        div.width.stack {
            (health::unobserved_sources(&sources))
            section #throttles .card {
                @if throttles.is_empty() {
                    (format::empty_state("No throttle is in force", html! {
                        "To set one, open a " a href=(Link::home()) { "queue" } " or a job type, and choose Throttle."
                    }))
                }
                @for throttle in paged.items { (line_with_lift(&visitor, throttle, now)) }
                (paged.links("throttle", &visitor.here))
            }
            (throttles::ended_card(&ended, now))
        }
    };
    Ok(Page::new("Throttles", "throttles").render(&visitor, content))
}

/// The menu that throttles `jobs`.
pub fn set_menu(visitor: &Visitor, jobs: &ThrottleScope) -> Markup {
    let fields = html! {
        p.hint {
            "Slows the producers of "
            @if let Some(job_type) = &jobs.job_type { b { (job_type) } " in " }
            b { (jobs.queue) } ". It has an effect only on producers that ask dlqd for throttles."
        }
        (set_fields(&FormValues::default()))
    };
    controls::menu(visitor, "Throttle", controls::form(&link_about("throttles", jobs).back_to(&visitor.here), fields))
}

pub fn set_fields(values: &FormValues) -> Markup {
    html! {
        label {
            "Percent of jobs to let through"
            input name="percent" value=[values.get("percent")] type="number" min="0" max="100" step="any" required;
        }
        p.hint { "0 pauses the producers. 100 exempts them from automatic throttles." }
        (controls::select("For", "duration", &DURATIONS, values))
        (controls::reason_field(values))
        button.primary { "Set the throttle" }
    }
}

/// One throttle, with the menu that lifts it.
pub fn line_with_lift(visitor: &Visitor, throttle: &Throttle, now: Time) -> Markup {
    let is_exemption = throttle.lease.admit >= 1.0;
    let jobs = throttle.lease.scope();
    let action = link_about("unthrottle", &jobs);
    let fields = html! {
        p.hint {
            "Ends every throttle and exemption of "
            @match &jobs.job_type { Some(job_type) => b { (job_type) }, None => "any job type" }
            " in " b { (jobs.queue) }
            @if let Some(version) = &jobs.version { " at version " code { (version) } }
            "."
        }
        (lift_fields(&FormValues::default()))
    };
    let form = controls::form(&action.clone().back_to(&visitor.here), fields);
    html! { div.with-control data-key=(action) {
        (throttles::line(throttle, now))
        div.actions { (controls::menu(visitor, if is_exemption { "End" } else { "Lift" }, form)) }
    } }
}

pub fn lift_fields(values: &FormValues) -> Markup {
    html! {
        (controls::select("If an automatic throttle is in force, keep it off for", "hold_off", &DURATIONS, values))
        (controls::reason_field(values))
        button.primary { "End it now" }
    }
}

pub async fn set(
    Admin(visitor): Admin,
    QueryParams(jobs): QueryParams<ThrottleScope>,
    Form(form): Form<SetThrottleForm>,
) -> Result<Redirect, ApiError> {
    let admit = match form.percent.trim().parse::<f64>() {
        Ok(percent) if (0.0..=100.0).contains(&percent) => percent / 100.0,
        _ => return Err(ApiError::bad_request("the percent of jobs to let through must be a number from 0 to 100")),
    };
    let ThrottleScope { source, queue, job_type, version } = jobs;
    let SetThrottleForm { duration, reason, .. } = form;
    let throttle = NewThrottle { source: Some(source), queue, job_type, version, admit, duration, reason };
    throttle.set(&visitor.caller).await?;
    Ok(Link::to("throttles").redirect())
}

pub async fn lift(
    Admin(visitor): Admin,
    QueryParams(jobs): QueryParams<ThrottleScope>,
    Form(LiftThrottleForm { hold_off, reason }): Form<LiftThrottleForm>,
) -> Result<Redirect, ApiError> {
    let ThrottleScope { source, queue, job_type, version } = jobs;
    let selection = ClearThrottle { source: Some(source), queue, job_type, version, hold_off, reason };
    selection.clear(&visitor.caller).await?;
    Ok(visitor.here.redirect())
}

/// The link to `page`, with the jobs that a form is about in its query string.
fn link_about(page: &str, jobs: &ThrottleScope) -> Link {
    Link::to(page)
        .with("source", &jobs.source)
        .with("queue", &jobs.queue)
        .with_optional("job_type", jobs.job_type.as_deref())
        .with_optional("version", jobs.version.as_deref())
}
