//! The Grafana dashboards are well formed, and their queries return data from a real Prometheus.

use std::fs;
use std::process::Command;

use dlqd::testing::{Span, Time};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::servers::{Prometheus, free_address};
use super::{Demo, captures, files, read, rules, succeed};
use crate::support::{BINARY, Daemon, eventually, tool};

fn dashboards() -> Vec<Value> {
    files("dashboards", "json").iter().map(|file| serde_json::from_slice(&fs::read(file).unwrap()).unwrap()).collect()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

/// A panel's or an annotation's query.
struct Query {
    place: String,
    expression: String,
    instant: bool,
    /// The labels that its legend or text shows.
    labels: Vec<String>,
}

fn queries(dashboard: &Value) -> Vec<Query> {
    let query = |title: &Value, target: &Value| Query {
        place: format!("{}, {}", text(&dashboard["title"]), text(title)),
        expression: text(&target["expr"]).into(),
        instant: target["instant"] == true,
        labels: captures(r"\{\{(\w+)\}\}", &target.to_string()),
    };
    (items(&dashboard["panels"]).flat_map(|panel| items(&panel["targets"]).map(|it| query(&panel["title"], it))))
        .chain(items(&dashboard["annotations"]["list"]).map(|it| query(&it["name"], it)))
        .collect()
}

/// Fills in the variables as Grafana does. A variable that is matched with `=~` is set to All.
fn fill(expression: &str, source: &str, queue: &str, rate_interval: Span) -> String {
    let seconds = |span: Span| format!("{}s", span.millis() / 1000);
    let millis = |time: Time| (time - Time::EPOCH).millis().to_string();
    let range = Span::from_hours(1);
    let values = [
        (r#"=~"$source""#, r#"=~".*""#.into()),
        (r#"=~"$queue""#, r#"=~".*""#.into()),
        (r#"=~"$job_type""#, r#"=~".*""#.into()),
        ("$source", source.into()),
        ("$queue", queue.into()),
        ("$__rate_interval_ms", rate_interval.millis().to_string()),
        ("$__rate_interval", seconds(rate_interval)),
        ("$__range", seconds(range)),
        ("${__from}", millis(Time::now() - range)),
        ("${__to}", millis(Time::now())),
    ];
    values.iter().fold(expression.into(), |filled: String, (name, value)| filled.replace(name, value))
}

/// What a variable offers, once the source and queue before it are chosen.
async fn choices(prometheus: &Prometheus, dashboard: &Value, name: &str, chosen: [&str; 2]) -> Vec<String> {
    let variable = items(&dashboard["templating"]["list"]).find(|variable| variable["name"] == name).unwrap();
    let series = &captures(&format!(r"^label_values\((.+), {name}\)$"), text(&variable["query"]))[0];
    let series = fill(series, chosen[0], chosen[1], Span::ZERO);
    eventually(&format!("values of ${name}"), || async {
        let values = prometheus.api(&format!("label/{name}/values"), &[("match[]", &series)]).await;
        let values: Vec<String> = items(&values).map(|value| text(value).into()).collect();
        if values.is_empty() { Err(series.clone()) } else { Ok(values) }
    })
    .await
}

#[test]
#[ignore = "needs TypeScript and Grafana's foundation SDK"]
fn their_shape_is_grafanas() {
    let folder = TempDir::new().unwrap();
    std::os::unix::fs::symlink(tool("monitoring/node_modules"), folder.path().join("node_modules")).unwrap();
    let compiler = |dashboards: &str| {
        let shape = read("tests/fixtures/monitoring/shape.ts");
        fs::write(folder.path().join("check.ts"), format!("{shape}export const all: Dashboard[] = {dashboards};"))
            .unwrap();
        let mut command = Command::new(tool("monitoring/node_modules/.bin/tsc"));
        command.args(["--noEmit", "--strict", "--skipLibCheck", "--module", "nodenext", "check.ts"]);
        command.current_dir(&folder);
        command
    };
    let json = serde_json::to_string_pretty(&dashboards()).unwrap();
    succeed(&mut compiler(&json));
    let misspelt = compiler(&json.replacen("fillOpacity", "fillOpasity", 1)).output().unwrap();
    assert!(String::from_utf8_lossy(&misspelt.stdout).contains("fillOpasity"), "{misspelt:?}");
}

#[test]
fn panels_neither_overlap_nor_leave_holes_and_use_the_chosen_data_source() {
    for dashboard in dashboards() {
        let mut heights = [0; 24];
        for panel in items(&dashboard["panels"]) {
            let [x, y, w, h] = ["x", "y", "w", "h"].map(|key| panel["gridPos"][key].as_u64().unwrap() as usize);
            assert!(heights[x..x + w].iter().all(|height| *height == y), "{}", panel["title"]);
            heights[x..x + w].fill(y + h);
            assert!(panel["type"] == "row" || panel["datasource"]["uid"] == "${datasource}", "{}", panel["title"]);
        }
        assert_eq!(heights, [heights[0]; 24]);
    }
}

#[tokio::test]
#[ignore = "needs Prometheus"]
async fn every_query_and_recording_rule_has_data_from_the_demo() {
    // Prometheus comes first, so that it sees the whole incident.
    let address = free_address();
    let prometheus = Prometheus::start(&[&address]).await;
    let _demo = Demo::of(BINARY.as_ref(), &address).await;
    for dashboard in dashboards() {
        let source = &choices(&prometheus, &dashboard, "source", ["", ""]).await[0];
        let queues = choices(&prometheus, &dashboard, "queue", [source, ""]).await;
        choices(&prometheus, &dashboard, "job_type", [source, &queues[0]]).await;
        for query in queries(&dashboard) {
            let shows = |(labels, value): &(String, f64)| {
                value.is_finite() && query.labels.iter().all(|label| labels.contains(&format!("\"{label}\":")))
            };
            eventually(&query.place, || async {
                for queue in &queues {
                    let filled = fill(&query.expression, source, queue, Span::from_secs(10));
                    let samples =
                        if query.instant { prometheus.now(&filled).await } else { prometheus.history(&filled).await };
                    if samples.iter().any(shows) {
                        return Ok(());
                    }
                }
                Err(format!("no queue has data for\n{}", query.expression))
            })
            .await;
        }
    }

    // These need a blind spell, the cap on labels, or a quarter of an hour. rules/tests has them.
    let idle = [":interrupted5m", ":unfolded5m", ":usual5m"];
    for name in rules::recorded_names().iter().filter(|name| !idle.iter().any(|end| name.ends_with(end))) {
        prometheus.wait_for(&format!("group({name})"), 1.0).await;
    }
    let groups = prometheus.api("rules", &[]).await;
    for rule in items(&groups["groups"]).flat_map(|group| items(&group["rules"])) {
        assert_ne!(rule["health"], "err", "{rule}");
    }
}

#[tokio::test]
#[ignore = "needs Prometheus"]
async fn a_pair_shows_what_one_daemon_shows_from_the_first_dead_letter() {
    let config = "detect.rules.all = { critical = true, off = ['spike', 'regression'] }";
    let pair = [Daemon::start(&[], config).await, Daemon::start(&[], config).await];
    let addresses = pair.each_ref().map(|daemon| daemon.url.trim_start_matches("http://"));
    let prometheus = Prometheus::start(&addresses).await;
    prometheus.wait_for("count(dlqd_build_info)", 2.0).await;

    let at = Time::now();
    let began = Time::now() - Span::from_secs(20);
    let death = |id| {
        json!({"type": "dead_letter", "queue": "mail", "job_type": "send", "id": id, "error": "no template",
               "at": at, "first_failed_at": began, "enqueued_at": began})
    };
    let replay = |id, outcome| json!({"type": "replay", "queue": "mail", "id": id, "outcome": outcome});
    for daemon in &pair {
        daemon
            .push(["a", "b", "c", "d"].map(death).into_iter().chain([replay("a", "succeeded"), replay("b", "failed")]))
            .await;
    }
    prometheus.wait_for("sum(dlqd_alerts_firing)", 2.0).await;
    prometheus.wait_for("count(rate(dlqd_missed_events_total[1h]))", 2.0).await;
    prometheus.wait_for(r#"job_type:dlqd_dead_letters:increase5m{job_type="send"}"#, 4.0).await;
    prometheus.wait_for(r#"count(ALERTS{alertname="DlqFirstDeadLetter", alertstate="firing"})"#, 1.0).await;

    let mut figures = Vec::new();
    for query in dashboards().iter().flat_map(queries).filter(|query| query.expression.contains("$source")) {
        let of_both = fill(&query.expression, "push", "mail", Span::from_mins(10));
        let of_one = of_both.replace("{source=", &format!(r#"{{instance="{}", source="#, addresses[0]));
        let samples = prometheus.now(&of_both).await;
        assert_eq!(samples, prometheus.now(&of_one).await, "{}", query.place);
        figures.extend(samples.into_iter().map(|(_, value)| (query.place.clone(), value)));
    }
    let expected = [
        ("fleet, Alerts firing", 1.0),
        ("fleet, Dead letters", 4.0),
        ("fleet, Inflow by queue", 0.4),
        ("fleet, Top causes", 4.0),
        ("one queue, Inflow by cause", 0.4),
        ("one queue, Repeat causes", 0.75),
        ("one queue, Replay success", 0.5),
        ("one queue, Time to DLQ", 22.5),
    ];
    for (panel, value) in expected {
        assert!(figures.contains(&(format!("Dead letters: {panel}"), value)), "{panel}: {figures:?}");
    }
}
