//! Tests of grants that are limited to some queues, and of the audit trail. This file has their fixture.

mod routes;
mod sharing;

use reqwest::Method;
use serde_json::{Value, json};

use crate::bullmq::{NodeApp, Redis};
use crate::support::{Daemon, eventually, http};

/// Each token's name, scope and limit.
const GRANTS: [(&str, &str, &str); 8] = [
    ("root", "admin", ""),
    ("reader", "read", ""),
    ("producer", "producer", ""),
    ("billing", "admin", "queue = 'billing*'"),
    ("billing-reader", "read", "queue = 'billing*'"),
    ("billing-producer", "producer", "queue = 'billing*'"),
    ("payroll", "admin", "queue = 'payroll*'"),
    ("payroll-source", "admin", "source = 'payroll-redis'"),
];
const OUTAGE: &str = "connect ECONNREFUSED 10.0.0.5:5432";

/// Two teams, whose queues are on one Redis. Each has an incident of its own, and they share a database's outage.
/// Every name and text of a team holds the name of that team. Payroll also has a second Redis to itself.
struct Company {
    daemon: Daemon,
    brokers: [(NodeApp, Redis); 2],
}

struct Reply {
    status: u16,
    body: String,
}

impl Reply {
    #[track_caller]
    fn json(&self) -> Value {
        assert!(self.status < 300, "{}: {}", self.status, self.body);
        serde_json::from_str(&self.body).unwrap_or_default()
    }
}

fn token(name: &str) -> String {
    format!("{name}-0123456789abcdef")
}

impl Company {
    async fn start() -> Self {
        let brokers =
            [Redis::start().await, Redis::start().await].map(|redis| (NodeApp::start("bullmq5", &redis), redis));
        let [(shared_app, shared), (own_app, own)] = &brokers;
        let prepare = |name| format!("await queue('{name}').add('first', {{}}); work('{name}');");
        shared_app.run(&(prepare("billing") + &prepare("payroll"))).await;
        own_app.run(&prepare("payroll-archive")).await;

        let mut config =
            "[detect.rules.all]\nqueue = '*'\ncritical = true\n[queues.'payroll*']\nowner = 'payroll-team'\n"
                .to_owned();
        for (name, redis) in [("main", shared), ("payroll-redis", own)] {
            let settings = "keep = { order = 'key' }\nshow_payloads = true\nreplay.allow = true\nbullmq.envelope.payload_complete = true";
            config += &format!("[sources.{name}]\nurl = {:?}\n{settings}\n", redis.url());
        }
        for (name, scope, limit) in GRANTS {
            config += &format!("[http.tokens.{name}]\ntoken = '{}'\nscope = '{scope}'\n{limit}\n", token(name));
        }
        let company = Self { daemon: Daemon::start(&[], &config).await, brokers };
        company.wait_for("/v1/status", |status| status["queues"].as_array().unwrap().len() == 3).await;

        let deploy = json!({"type": "deploy", "service": "platform", "version": "1", "queues": ["billing", "payroll"]});
        company.post("root", "/v1/events", deploy).await.json();
        for team in ["billing", "payroll"] {
            let job = |name: &str, error: &str| json!({"name": format!("{team}-{name}"), "data": {"key": format!("{team}-order"), "error": error}});
            let jobs = json!([
                job("charge", &format!("the {team}-price is missing")),
                job("save", OUTAGE),
                job("save", OUTAGE)
            ]);
            company.brokers[0].0.run(&format!("await queue('{team}').addBulk({jobs})")).await;
        }
        company.wait_for("/v1/letters", |page| page["total"] == 6).await;
        company.wait_for("/v1/alerts", |firing| firing["alerts"].as_array().unwrap().len() == 4).await;
        company
    }

    /// Sends a request, and follows a redirect as a browser does.
    async fn send(&self, caller: Option<&str>, method: &Method, path: &str, body: &str) -> Reply {
        let mut request = http().request(method.clone(), format!("{}{path}", self.daemon.url)).body(body.to_owned());
        if let Some(name) = caller {
            request = request.bearer_auth(token(name));
        }
        let reply = request.header("content-type", "application/x-www-form-urlencoded").send().await.unwrap();
        if let Some(location) = reply.headers().get("location") {
            return Box::pin(self.send(caller, &Method::GET, &location.to_str().unwrap()[1..], "")).await;
        }
        Reply { status: reply.status().as_u16(), body: reply.text().await.unwrap() }
    }

    async fn get(&self, caller: &str, path: &str) -> Value {
        self.send(Some(caller), &Method::GET, path, "").await.json()
    }

    async fn post(&self, caller: &str, path: &str, body: Value) -> Reply {
        self.send(Some(caller), &Method::POST, path, &body.to_string()).await
    }

    /// Waits until what the admin of all queues reads at `path` passes `is_ready`.
    async fn wait_for(&self, path: &str, is_ready: impl Fn(&Value) -> bool) -> Value {
        eventually(path, || async {
            let answer = self.get("root", path).await;
            if is_ready(&answer) { Ok(answer) } else { Err(answer.to_string()) }
        })
        .await
    }

    /// A field of the firing alert on a job type, such as its cause or its incident.
    async fn of_alert(&self, job_type: &str, field: &str) -> String {
        let firing = self.get("root", "/v1/alerts").await;
        let alert = firing["alerts"].as_array().unwrap().iter().find(|alert| alert["job_type"] == job_type).unwrap();
        alert[field].as_str().unwrap().into()
    }

    /// Asks for a plan, and returns it once it is made.
    async fn plan(&self, caller: &str, request: Value) -> Value {
        let run = self.post(caller, "/v1/replays", request).await.json();
        self.wait_for(&format!("/v1/replays/{}", run["id"].as_str().unwrap()), |run| run["state"] == "planned").await
    }
}
