//! Tests of what two teams share: a cause, an incident, a broker and the audit trail.

use reqwest::Method;
use serde_json::{Value, json};

use super::{Company, token};
use crate::support::Daemon;

fn column(list: &Value, field: &str) -> Vec<String> {
    list.as_array().unwrap().iter().map(|item| item[field].as_str().unwrap().to_owned()).collect()
}

#[tokio::test]
#[ignore = "needs Redis"]
async fn a_team_counts_and_changes_only_its_part_of_what_is_shared() {
    let company = Company::start().await;
    let cause = company.of_alert("billing-save", "cause").await;
    let incident = company.of_alert("billing-save", "incident").await;
    assert_eq!(company.of_alert("payroll-save", "incident").await, incident);
    for (caller, deaths) in [("root", 4), ("billing", 2)] {
        let detail = company.get(caller, &format!("/v1/causes/{cause}")).await;
        assert_eq!([&detail["dead_letters"], &detail["still_dead"]], [deaths; 2], "{caller}");
        let report = company.get(caller, &format!("/v1/incidents/{incident}")).await;
        assert_eq!(
            [&report["impact"]["statuses"]["dead"], &report["impact"]["affected"]["total"]],
            [deaths; 2],
            "{caller}"
        );
        assert_eq!(report["alert_count"], deaths / 2, "{caller}");
        assert_eq!(company.get(caller, "/v1/letters").await["total"], deaths / 2 * 3, "{caller}");
        assert_eq!(company.get(caller, "/v1/status").await["totals"]["last_hour"], deaths / 2 * 3, "{caller}");
        assert_eq!(company.plan(caller, json!({"incident": incident})).await["plan"]["count"], deaths, "{caller}");
    }
    let on_own_source = company.get("payroll-source", "/v1/status").await;
    assert_eq!(column(&on_own_source["queues"], "queue"), ["payroll-archive"]);
    assert_eq!(column(&on_own_source["sources"], "name"), ["payroll-redis"]);
    let of_owner = company.get("root", "/v1/status?owner=payroll-team&source=main").await;
    assert_eq!([column(&of_owner["queues"], "queue"), column(&of_owner["alerts"], "queue")].concat(), ["payroll"; 3]);

    let wide =
        company.post("root", "/v1/silences", json!({"source": "*", "rule": "depth", "duration": "1h"})).await.json();
    let end_wide = format!("/v1/silences/{}", wide["id"].as_str().unwrap());
    assert_eq!(company.send(Some("billing"), &Method::DELETE, &end_wide, "").await.status, 403);
    for path in [format!("/v1/causes/{cause}/resolve"), format!("/v1/incidents/{incident}/acknowledge")] {
        assert_eq!(company.post("billing", &path, json!({})).await.status, 403, "{path}");
    }
    let too_wide = [
        json!({"source": "*"}),
        json!({"source": "main"}),
        json!({"queue": "*"}),
        json!({"queue": "b*"}),
        json!({"queue": ["billing", "payroll"]}),
        json!({"job_type": "*"}),
        json!({"rule": "source_down", "source": "main", "cause": "none"}),
    ];
    for mut silence in too_wide {
        silence["duration"] = "1h".into();
        assert_eq!(company.post("billing", "/v1/silences", silence.clone()).await.status, 403, "{silence}");
    }
    let throttle = |queue| json!({"source": "payroll-redis", "queue": queue, "admit": 0, "duration": "1h"});
    assert_eq!(company.post("payroll-source", "/v1/throttles", throttle("billing")).await.status, 403);
    company.post("payroll-source", "/v1/throttles", throttle("payroll-archive")).await.json();
    let of_both =
        json!({"job_type": ["billing-refund", "billing-charge", "payroll-charge"], "rule": "depth", "duration": "1h"});
    company.post("root", "/v1/silences", of_both).await.json();
    let silences = company.get("billing", "/v1/silences").await.to_string();
    assert!(silences.contains("billing-charge") && !silences.contains("payroll"), "{silences}");
    let deploy_to_all = json!({"type": "deploy", "service": "api", "version": "9"});
    assert_eq!(company.post("billing", "/v1/events", deploy_to_all).await.status, 400);

    company.post("billing", "/v1/silences", json!({"incident": incident, "duration": "1h"})).await.json();
    let mut firing = company.get("root", "/v1/alerts").await["alerts"].take();
    firing.as_array_mut().unwrap().retain(|alert| alert["silenced"] == true);
    assert_eq!(column(&firing, "job_type"), ["billing-save"]);
}

#[tokio::test]
#[ignore = "needs Redis"]
async fn a_teams_plans_and_acknowledgements_leave_another_teams_alone() {
    let company = Company::start().await;
    let of_payroll = company.plan("payroll", json!({"queue": "payroll"})).await;
    for _ in 0..21 {
        company.plan("billing", json!({"queue": "billing"})).await;
    }
    let states = async |team| column(&company.get(team, "/v1/replays").await["replays"], "state");
    assert_eq!(states("billing").await.iter().filter(|state| *state == "cancelled").count(), 1);
    assert_eq!(states("payroll").await, [of_payroll["state"].as_str().unwrap()]);

    let fail = async |team: &str, alerts: usize| {
        let job = json!({"error": "connect ECONNREFUSED 10.0.0.9:6379"});
        company.brokers[0].0.run(&format!("await queue('{team}').add('{team}-cache', {job})")).await;
        company.wait_for("/v1/alerts", |firing| firing["alerts"].as_array().unwrap().len() == alerts).await;
    };
    fail("billing", 5).await;
    let incident = format!("/v1/incidents/{}", company.of_alert("billing-cache", "incident").await);
    let acknowledged = company.post("billing", &format!("{incident}/acknowledge"), json!({})).await.json();
    assert_eq!(acknowledged["status"], "acknowledged");
    fail("payroll", 6).await;
    assert_eq!(company.get("payroll", &incident).await["status"], "open");
}

#[tokio::test]
#[ignore = "needs Redis"]
async fn a_team_cannot_replay_from_its_dead_letter_queue_into_another_teams_queue() {
    let company = Company::start().await;
    let envelope =
        json!({"originalQueue": "payroll", "name": "pay", "data": {"key": "7"}, "failedReason": "no account"});
    company.brokers[0].0.run(&format!("await queue('billing-dlq').add('pay', {envelope})")).await;
    company.wait_for("/v1/status", |status| status["queues"].as_array().unwrap().len() == 4).await;
    let run = company.plan("billing", json!({"queue": "billing-dlq"})).await;
    assert_eq!(run["plan"]["targets"], json!({"payroll": 1}));
    let approve = format!("/v1/replays/{}/approve", run["id"].as_str().unwrap());
    let refusal = company.post("billing", &approve, json!({})).await;
    assert!(refusal.status == 403 && refusal.body.contains("not your queue"), "{}", refusal.body);

    company.post("root", "/v1/throttles", json!({"queue": "payroll", "admit": 0.5, "duration": "1h"})).await.json();
    let throttles = company.get("billing", "/v1/throttles").await.to_string();
    assert!(!throttles.contains("payroll"), "{throttles}");
}

#[tokio::test]
#[ignore = "needs Redis"]
async fn a_team_is_told_when_its_broker_is_down() {
    let mut company = Company::start().await;
    company.brokers[0].1.kill();
    company.wait_for("/v1/status", |status| status["sources"][0]["sight"] == "down").await;
    let status = company.get("billing", "/v1/status").await;
    assert_eq!(column(&status["sources"], "sight"), ["down"]);
    assert_eq!([&status["totals"]["depth"], &status["totals"]["last_hour_complete"]], [&Value::Null, &json!(false)]);
}

#[tokio::test]
#[ignore = "needs Redis"]
async fn the_audit_trail_says_who_did_what_and_outlasts_a_crash() {
    let mut company = Company::start().await;
    let letter = company.get("billing", "/v1/letters").await["letters"][0]["id"].as_str().unwrap().to_owned();
    let cause = company.of_alert("billing-charge", "cause").await;
    let on_command_line =
        async |args: &[&str]| company.daemon.cli(&[args, &["--token", &token("billing")]].concat()).await.ok();
    company.post("billing", &format!("/v1/letters/{letter}/payload"), json!({})).await.json();
    company.post("billing", &format!("/v1/causes/{cause}/resolve"), json!({})).await.json();
    company.post("payroll", "/v1/silences", json!({"queue": "payroll", "duration": "2h"})).await.json();
    company.post("billing", "/v1/throttles", json!({"queue": "billing", "admit": 0.25, "duration": "1h"})).await.json();
    on_command_line(&["throttle", "clear", "billing"]).await;
    for (action, command) in [("replay", "cancel"), ("dismiss", "approve")] {
        let run = company.plan("billing", json!({"queue": "billing", "action": action})).await;
        company.post("root", &format!("/v1/replays/{}/{command}", run["id"].as_str().unwrap()), json!({})).await.json();
    }
    company.daemon.restart().await;

    let trail = company.get("root", "/v1/audit-trail").await["entries"].take();
    let actions =
        ["dismiss", "dismiss", "replay", "replay", "throttle", "throttle", "silence", "resolve", "view_payload"];
    assert_eq!(column(&trail, "action"), actions);
    assert_eq!(column(&trail, "by")[..2], ["token root", "token billing"]);
    let texts = column(&trail, "text");
    assert!(
        texts[0].starts_with("Approved the dismissal") && texts[0].ends_with("of 3 dead letters from billing on main.")
    );
    assert_eq!(
        texts[5..7],
        ["Throttled every job type in billing on main to 25% for 1h.", "Silenced queue payroll for 2h."]
    );
    assert_eq!(company.get("billing-reader", "/v1/audit-trail").await["entries"].as_array().unwrap().len(), 8);
    assert_eq!(
        column(&company.get("root", "/v1/audit-trail?by=ROOT&action=replay").await["entries"], "text"),
        texts[2..3]
    );

    let mut paged = Vec::new();
    let mut until = String::new();
    loop {
        let page = company.get("root", &format!("/v1/audit-trail?limit=2{until}")).await;
        paged.extend(column(&page["entries"], "text"));
        let Some(next) = page["next"].as_str() else { break };
        until = format!("&until={next}");
    }
    assert_eq!(paged, texts);
}

#[tokio::test]
async fn the_metrics_need_a_token_on_request_and_when_a_grant_is_limited() {
    let grant = format!("[http.tokens.team]\ntoken = '{}'\nscope = 'read'\n", token("team"));
    let cases = [
        ("", "", 200),
        ("protect_metrics = true", "", 401),
        ("", "queue = 'a'", 401),
        ("protect_metrics = false", "queue = 'a'", 200),
    ];
    for (setting, limit, status) in cases {
        let daemon = Daemon::start(&[], &format!("[http]\n{setting}\n{grant}{limit}")).await;
        let reply = crate::support::http().get(format!("{}/metrics", daemon.url)).send().await.unwrap();
        assert_eq!(reply.status(), status, "{setting} {limit}");
    }
}
