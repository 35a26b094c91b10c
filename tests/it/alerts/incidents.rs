//! Tests of incidents as people meet them: the page, the API, `dlqd incidents`, and what each team is told.

use serde_json::{Value, json};

use crate::support::{Daemon, Receiver, eventually};

/// A config in which each dead letter of `charge` or `send` raises an alert at once.
const CRITICAL: &str = "[detect.rules.money]\njob_type = ['charge', 'send']\ncritical = true\n";
const OUTAGE: &str = "connect ECONNREFUSED 10.0.0.7:5432";

fn death(queue: &str, job_type: &str, error: &str) -> Value {
    json!({ "type": "dead_letter", "queue": queue, "job_type": job_type, "error": error })
}

/// Waits until the incidents have exactly these statuses, and returns their ids.
async fn wait_for_incidents(daemon: &Daemon, statuses: &[&str]) -> Vec<String> {
    eventually(&format!("incidents that are {statuses:?}"), || async {
        let list = daemon.cli(&["incidents", "--json"]).await.ok().json();
        let incidents = list["incidents"].as_array().unwrap();
        if !incidents.iter().map(|incident| incident["status"].as_str().unwrap()).eq(statuses.iter().copied()) {
            return Err(list.to_string());
        }
        Ok(incidents.iter().map(|incident| incident["id"].as_str().unwrap().to_owned()).collect())
    })
    .await
}

/// Resolves every alert, by turning its rule off. Then it restarts dlqd.
async fn resolve_all(daemon: &mut Daemon, config: &str) {
    daemon.write_config(&config.replace("critical = true", "critical = false"));
    daemon.signal("HUP");
    eventually("every alert to resolve", || async {
        let open = daemon.get("/v1/incidents?open=true").await;
        if open["incidents"] == json!([]) { Ok(()) } else { Err(open.to_string()) }
    })
    .await;
    daemon.wait_for_metric("dlqd_outbox_waiting", &[], 0.0).await;
    daemon.restart().await;
}

#[tokio::test]
async fn an_outage_is_one_incident_whose_page_stays_true() {
    let [everyone, mail_team] = [Receiver::start().await, Receiver::start().await];
    let pagerduty = |name: &str, to: &Receiver, queue: &str| {
        format!("[receivers.{name}]\ntype = 'pagerduty'\nurl = '{}'\nrouting_key = 'k'\nqueue = '{queue}'\n", to.url)
    };
    let config = [CRITICAL, &pagerduty("all", &everyone, "*"), &pagerduty("mail", &mail_team, "mail")].concat();
    let mut daemon = Daemon::start(&[], &config).await;
    daemon.cli(&["deploy", "search", "7.1"]).await.ok();
    // The job type `index` fails too rarely to alert, once of the outage and once of something else.
    let deaths = [
        ("billing", "charge", OUTAGE),
        ("mail", "send", OUTAGE),
        ("search", "index", OUTAGE),
        ("search", "index", "no title"),
    ];
    daemon.push(deaths.map(|(queue, job_type, error)| death(queue, job_type, error))).await;
    let id = wait_for_incidents(&daemon, &["open"]).await.remove(0);

    daemon.cli(&["incidents", "ack", &id]).await.ok();
    daemon.cli(&["incidents", "note", &id, "<b>Failover</b> | ask ann@example.com"]).await.ok();
    assert_eq!(daemon.cli(&["incidents", "note", &id, " "]).await.code, 2);
    assert!(daemon.cli(&["incidents", "show", "absent"]).await.stderr.contains("there is no incident absent"));
    wait_for_incidents(&daemon, &["acknowledged"]).await;
    resolve_all(&mut daemon, &config).await;
    assert!(daemon.cli(&["incidents", "ack", &id]).await.stderr.contains("has already resolved"));

    for receiver in [&everyone, &mail_team] {
        let events: Vec<Value> = receiver.calls().into_iter().map(|call| call.json).collect();
        let actions: Vec<&Value> = events.iter().map(|event| &event["event_action"]).collect();
        assert_eq!(actions, ["trigger", "acknowledge", "resolve"]);
        assert!(events.iter().all(|event| event["dedup_key"] == everyone.calls()[0].json["dedup_key"]));
        assert!(events[2]["payload"]["summary"].as_str().unwrap().contains("3 dead letters remain"), "{}", events[2]);
    }
    assert!(everyone.calls()[0].body.contains("billing") && !mail_team.calls()[0].body.contains("billing"));

    // A later problem in the same job type changes nothing on the first one's page.
    eventually("a spike", || async {
        daemon.push(vec![death("billing", "charge", "TypeError: price is undefined"); 100]).await;
        if daemon.get("/v1/alerts").await["alerts"] == json!([]) { Err("none fires".into()) } else { Ok(()) }
    })
    .await;
    assert_eq!(wait_for_incidents(&daemon, &["open", "resolved"]).await[1], id);
    let page = daemon.text(&format!("/incident?id={id}")).await;
    for part in ["ECONNREFUSED", "3 job types", "None is blamed", "&lt;b&gt;Failover", "3 dead letters remain"] {
        assert!(page.contains(part), "{part}: {page}");
    }
    assert!(!page.contains("TypeError") && !page.contains("no title"), "{page}");
    assert!(daemon.text("/incidents").await.contains(&format!("./incident?id={id}")));

    let markdown = daemon.cli(&["incidents", "show", &id, "--markdown"]).await.ok().stdout;
    for part in
        ["| search | index |", "search 7.1 was deployed", r"\<b\>Failover\</b\> \| ask \<email\>", "Acknowledged."]
    {
        assert!(markdown.contains(part), "{part}: {markdown}");
    }
    assert!(daemon.text(&format!("/incident.md?id={id}")).await.starts_with(&format!("# Incident {id}")));
    assert!(daemon.cli(&["incidents", "show", &id]).await.ok().stdout.contains("The incident resolved."));
    assert_eq!(daemon.cli(&["letters", "--incident", &id, "--csv"]).await.ok().stdout.lines().count(), 1 + 3);
    daemon.assert_nowhere("ann@example.com").await;
}

#[tokio::test]
async fn a_silenced_cause_does_not_hide_another_in_its_job_type() {
    let hook = Receiver::start().await;
    let daemon = Daemon::start(&["--webhook", &hook.url], CRITICAL).await;
    daemon.push([death("billing", "charge", OUTAGE)]).await;
    let first = hook.wait_for("the first cause", |_| true).await.json["data"].clone();
    daemon.cli(&["silence", "add", "--cause", first["cause"].as_str().unwrap()]).await.ok();
    daemon.push([death("billing", "charge", "TypeError: price is undefined")]).await;
    let second = hook.wait_for("the second cause", |call| call.body.contains("TypeError")).await.json["data"].clone();
    assert_ne!(first["incident"], second["incident"]);
    assert_ne!(first["incident_key"], second["incident_key"]);
}
