//! Tests of the page's forms, sent over plain HTTP as a browser without JavaScript sends them.

use futures_util::future::join_all;
use serde_json::{Value, json};

use super::{ALL_CRITICAL, between, busiest_cause, death, post_form, wait_for_alerts};
use crate::support::{Daemon, eventually, free_port};

/// A form as it was found on a page.
struct PageForm {
    /// The path and query that it is sent to.
    action: String,
    submission_id: String,
}

impl PageForm {
    /// Every form on a page that changes something. It fails if one has no submission id.
    fn all_in(page: &str) -> Vec<Self> {
        let parse = |rest: &str| {
            let form = rest.split_once("</form>").unwrap().0;
            let action = between(form, "action=\".", "\"").replace("&amp;", "&");
            Self { action, submission_id: between(form, "name=\"submission\" value=\"", "\"").into() }
        };
        page.split("method=\"post\"")
            .skip(1)
            .filter(|rest| !rest.starts_with(" action=\"./search\""))
            .map(parse)
            .collect()
    }

    /// Waits until the page at `path` has a form whose action contains `wanted`.
    async fn find(daemon: &Daemon, path: &str, wanted: &str) -> Self {
        eventually(wanted, || async {
            let page = daemon.text(path).await;
            Self::all_in(&page).into_iter().find(|form| form.action.contains(wanted)).ok_or(page)
        })
        .await
    }

    async fn send(&self, daemon: &Daemon, values: &str) -> reqwest::Response {
        post_form(daemon, &self.action, &format!("submission={}&{values}", self.submission_id)).send().await.unwrap()
    }

    /// Sends the form, which must succeed, and returns where it leads.
    async fn submit(&self, daemon: &Daemon, values: &str) -> String {
        let reply = self.send(daemon, values).await;
        assert_eq!(reply.status(), 303, "{}", reply.text().await.unwrap());
        reply.headers()["location"].to_str().unwrap().into()
    }
}

/// The list that the API gives at `/v1/NAME`.
async fn listed(daemon: &Daemon, name: &str) -> Vec<Value> {
    daemon.get(&format!("/v1/{name}")).await[name].as_array().unwrap().clone()
}

#[tokio::test]
async fn a_form_that_is_sent_many_times_takes_effect_once() {
    let daemon = Daemon::start(&[], "").await;
    daemon.push([death("billing")]).await;
    let form = PageForm::find(&daemon, "/queue?queue=billing", "/silences").await;
    let at_once = join_all((0..8).map(|_| form.submit(&daemon, "duration=1h"))).await;
    assert_eq!(at_once, ["./silences"; 8]);
    assert_eq!(form.submit(&daemon, "duration=1h").await, "./silences");
    assert_eq!(listed(&daemon, "silences").await.len(), 1);

    // Other values, or the same values on a page that was loaded again, are meant as another silence.
    form.submit(&daemon, "duration=4h").await;
    PageForm::find(&daemon, "/queue?queue=billing", "/silences").await.submit(&daemon, "duration=1h").await;
    assert_eq!(listed(&daemon, "silences").await.len(), 3);
}

#[tokio::test]
async fn every_form_on_every_page_has_a_submission_id() {
    let daemon = Daemon::start(&[], ALL_CRITICAL).await;
    daemon.push([death("billing")]).await;
    PageForm::find(&daemon, "/alerts", "rule=critical").await.submit(&daemon, "duration=1h").await;
    daemon.cli(&["throttle", "set", "billing", "--admit", "0.5"]).await.ok();
    let cause_page = format!("/cause?id={}", busiest_cause(&daemon).await);
    for path in ["/", "/alerts", "/queue?queue=billing", &cause_page, "/throttles", "/silences"] {
        assert!(!PageForm::all_in(&daemon.text(path).await).is_empty(), "{path}");
    }
}

#[tokio::test]
async fn a_refused_form_comes_back_with_what_was_typed() {
    let daemon = Daemon::start(&[], "").await;
    daemon.push([death("billing")]).await;
    let typed = "action=dismiss&newer_than=2&older_than=15m&limit=7&target=%22retry%22";
    let page = post_form(&daemon, "/replays?queue=billing", typed).send().await.unwrap().text().await.unwrap();
    for kept in
        ["value=\"dismiss\" checked", "value=\"2\"", "value=\"15m\"", "value=\"7\"", "value=\"&quot;retry&quot;\""]
    {
        assert!(page.contains(kept), "{kept}: {page}");
    }

    let form = PageForm::find(&daemon, "/queue?queue=billing", "/throttles").await;
    let page = form.send(&daemon, "percent=250&duration=2h&reason=database+is+slow").await.text().await.unwrap();
    assert!(page.contains("value=\"database is slow\"") && page.contains("value=\"2h\" selected"), "{page}");
    PageForm::all_in(&page)[0].submit(&daemon, "percent=25&duration=2h").await;
    assert_eq!(listed(&daemon, "throttles").await[0]["queue"], "billing");
}

#[tokio::test]
async fn a_throttle_is_set_and_lifted_on_the_page() {
    let daemon = Daemon::start(&[], "").await;
    daemon.push([json!({"type": "dead_letter", "queue": "billing", "job_type": "sync*", "error": "no"})]).await;
    let set = PageForm::find(&daemon, "/queue?queue=billing&job_type=sync*", "/throttles").await;
    assert_eq!(set.submit(&daemon, "percent=12.5&duration=30m&reason=slow").await, "./throttles");
    let lease = &listed(&daemon, "throttles").await[0];
    assert_eq!([&lease["job_type"], &lease["admit"]], [&json!("sync*"), &json!(0.125)]);

    let lift = PageForm::find(&daemon, "/throttles", "/unthrottle").await;
    for _ in 0..2 {
        assert_eq!(lift.submit(&daemon, "hold_off=30m").await, "./throttles");
    }
    assert!(listed(&daemon, "throttles").await.is_empty());
}

#[tokio::test]
async fn a_source_that_is_down_is_silenced_from_the_overview() {
    let config = format!("sources.main.url = 'redis://127.0.0.1:{}'\ndetect.source_grace = '1s'\n", free_port());
    let daemon = Daemon::start(&[], &config).await;
    PageForm::find(&daemon, "/", "rule=source_down").await.submit(&daemon, "duration=1h").await;
    let alert = &listed(&daemon, "alerts").await[0];
    assert_eq!([&alert["rule"], &alert["silenced"]], [&json!("source_down"), &json!(true)]);
}

#[tokio::test]
async fn a_name_with_a_wildcard_silences_only_itself() {
    let daemon = Daemon::start(&[], ALL_CRITICAL).await;
    let names = ["sync*", "sync?", "syncs"];
    let event = |queue, job_type| json!({"type": "dead_letter", "queue": queue, "job_type": job_type, "error": "no"});
    daemon.push(names.map(|name| event(name, "charge")).into_iter().chain(names.map(|name| event("jobs", name)))).await;
    for page in ["/queue?queue=sync*", "/queue?queue=jobs&job_type=sync%3F"] {
        PageForm::find(&daemon, page, "/silences").await.submit(&daemon, "duration=1h").await;
    }
    for alert in wait_for_alerts(&daemon, 6).await {
        assert_eq!(alert["silenced"], alert["queue"] == "sync*" || alert["job_type"] == "sync?", "{alert}");
    }
}
