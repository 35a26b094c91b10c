//! Tries every route with no grant, with each scope, and with another team's grant.
//!
//! The routes are taken from the daemon's own router. So the test fails until a new route has a line in `ROUTES`.

use std::collections::BTreeSet;

use regex::Regex;
use reqwest::Method;
use serde_json::{Value, json};

use super::{Company, Reply};
use crate::support::http;

/// Who may use a route.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Needs {
    Nothing,
    /// A signature of its own. The tests of the webhooks cover that, and no token may take its place.
    Signature,
    Read,
    ReadAll,
    Producer,
    ReadOrProducer,
    Admin,
    AdminOfAll,
}
use Needs::*;

/// Each route with what it needs, and a query string or a body for a request about one team.
/// The words in capitals stand for that team's things. If the path has an id, it is given in place of the query.
const ROUTES: &[(&str, Needs, &str, &str)] = &[
    ("GET /healthz", Nothing, "", ""),
    ("GET /readyz", Nothing, "", ""),
    ("GET /style.css", Nothing, "", ""),
    ("GET /live.js", Nothing, "", ""),
    ("GET /icon.svg", Nothing, "", ""),
    ("GET /sign-in", Nothing, "", ""),
    ("POST /sign-in", Nothing, "", "token=wrong"),
    ("POST /sign-out", Nothing, "", ""),
    ("GET /oidc-start", Nothing, "", ""),
    ("GET /oidc-callback", Nothing, "state=x&code=y", ""),
    ("POST /v1/deploys/github", Signature, "", "{}"),
    ("POST /v1/deploys/gitlab", Signature, "", "{}"),
    ("GET /metrics", ReadAll, "", ""),
    ("GET /v1/openapi.json", Read, "", ""),
    ("GET /v1/status", Read, "", ""),
    ("GET /v1/status", Read, "owner=TEAM-team", ""),
    ("GET /v1/causes", Read, "", ""),
    ("GET /v1/causes", Read, "queue=TEAM", ""),
    ("GET /v1/causes/{id}", Read, "CAUSE", ""),
    ("GET /v1/causes/{id}", Read, "SHARED_CAUSE", ""),
    ("GET /v1/inflow", Read, "", ""),
    ("GET /v1/inflow", Read, "queue=TEAM", ""),
    ("GET /v1/alerts", Read, "", ""),
    ("GET /v1/alerts/history", Read, "", ""),
    ("GET /v1/deploys", Read, "", ""),
    ("GET /v1/export", Read, "", ""),
    ("GET /v1/digest", Read, "", ""),
    ("GET /v1/audit-trail", Read, "", ""),
    ("GET /v1/audit-trail", Read, "subject=REPLAY", ""),
    ("GET /v1/letters", Read, "", ""),
    ("GET /v1/letters", Read, "format=csv", ""),
    ("GET /v1/letters", Read, "id=LETTER", ""),
    ("GET /v1/letters", Read, "incident=SHARED_INCIDENT", ""),
    ("POST /v1/letters", Read, "", "search=missing"),
    ("GET /v1/letters/breakdown", Read, "", ""),
    ("POST /v1/letters/breakdown", Read, "", "cause=SHARED_CAUSE&by=order&format=csv"),
    ("GET /v1/letters/{id}", Read, "LETTER", ""),
    ("GET /v1/incidents", Read, "", ""),
    ("GET /v1/incidents/{id}", Read, "INCIDENT", ""),
    ("GET /v1/incidents/{id}", Read, "SHARED_INCIDENT", ""),
    ("GET /v1/incidents/{id}/markdown", Read, "INCIDENT", ""),
    ("GET /v1/incidents/{id}/markdown", Read, "SHARED_INCIDENT", ""),
    ("GET /v1/silences", Read, "", ""),
    ("GET /v1/replays", Read, "", ""),
    ("GET /v1/replays/{id}", Read, "REPLAY", ""),
    ("GET /v1/throttles", ReadOrProducer, "", ""),
    ("GET /v1/throttles/all", Read, "", ""),
    ("GET /v1/throttles/history", Read, "", ""),
    ("GET /", Read, "", ""),
    ("GET /", Read, "source=main", ""),
    ("GET /incidents", Read, "", ""),
    ("GET /incident", Read, "id=INCIDENT", ""),
    ("GET /incident", Read, "id=SHARED_INCIDENT", ""),
    ("GET /incident.md", Read, "id=SHARED_INCIDENT", ""),
    ("GET /alerts", Read, "", ""),
    ("GET /queue", Read, "queue=TEAM", ""),
    ("GET /queue", Read, "source=main&queue=TEAM", ""),
    ("GET /causes", Read, "", ""),
    ("GET /cause", Read, "id=CAUSE", ""),
    ("GET /cause", Read, "id=SHARED_CAUSE", ""),
    ("GET /letters", Read, "", ""),
    ("GET /letters", Read, "cause=CAUSE", ""),
    ("POST /search", Read, "", "search=LETTER"),
    ("GET /letter", Read, "id=LETTER", ""),
    ("GET /throttles", Read, "", ""),
    ("GET /replays", Read, "", ""),
    ("GET /replay", Read, "id=REPLAY", ""),
    ("GET /silences", Read, "", ""),
    ("GET /audit-trail", Read, "", ""),
    ("POST /v1/events", Producer, "", r#"{"type":"dead_letter","queue":"TEAM.pushed","error":"late"}"#),
    ("POST /v1/events", Producer, "", r#"{"type":"deploy","service":"api","version":"3","queues":["TEAM"]}"#),
    ("POST /v1/events", Producer, "", r#"{"type":"throughput","queue":"TEAM.pushed","count":1}"#),
    ("POST /v1/events", Producer, "", r#"{"type":"replay","queue":"TEAM.pushed","outcome":"failed"}"#),
    (
        "POST /v1/throttles/report",
        Producer,
        "",
        r#"{"producer":"p","throttles":[{"source":"main","queue":"TEAM","refused":9}]}"#,
    ),
    ("POST /v1/digest", AdminOfAll, "", ""),
    ("POST /v1/letters/{id}/payload", Admin, "LETTER", ""),
    ("POST /payload", Admin, "id=LETTER", ""),
    ("POST /v1/causes/{id}/resolve", Admin, "CAUSE", ""),
    ("POST /resolve", Admin, "id=CAUSE", ""),
    ("POST /v1/incidents/{id}/acknowledge", Admin, "INCIDENT", ""),
    ("POST /acknowledge", Admin, "id=INCIDENT", ""),
    ("POST /v1/incidents/{id}/notes", Admin, "INCIDENT", r#"{"text":"a note"}"#),
    ("POST /note", Admin, "id=INCIDENT", "text=a+note"),
    ("POST /v1/silences", Admin, "", r#"{"queue":"TEAM","duration":"1h"}"#),
    ("POST /silences", Admin, "source=main&queue=TEAM", "duration=1h"),
    ("DELETE /v1/silences/{id}", Admin, "SILENCE", ""),
    ("POST /unsilence", Admin, "id=SILENCE", ""),
    ("POST /v1/throttles/clear", Admin, "", r#"{"queue":"TEAM"}"#),
    ("POST /v1/throttles", Admin, "", r#"{"source":"main","queue":"TEAM","admit":0,"duration":"1h"}"#),
    ("POST /unthrottle", Admin, "source=main&queue=TEAM", ""),
    ("POST /throttles", Admin, "source=main&queue=TEAM", "percent=5&duration=1h"),
    ("POST /v1/replays", Admin, "", r#"{"queue":"TEAM"}"#),
    ("POST /v1/replays", Admin, "", r#"{"queue":"billing","target":"TEAM"}"#),
    ("POST /v1/replays", Admin, "", r#"{"incident":"INCIDENT","action":"dismiss"}"#),
    ("POST /replays", Admin, "cause=CAUSE", ""),
    ("POST /replays", Admin, "with_parked=REPLAY", ""),
    ("POST /replay-ticked", Admin, "", "id=LETTER"),
    ("POST /v1/replays/{id}/{command}", Admin, "REPLAY", ""),
    ("POST /replay", Admin, "id=OTHER_REPLAY&command=cancel", ""),
];

/// The things of one team, each with the word that stands for it.
type Things = Vec<(&'static str, String)>;

struct Request {
    method: Method,
    path: String,
    body: String,
    needs: Needs,
}

impl Request {
    async fn send(&self, company: &Company, caller: Option<&str>) -> Reply {
        company.send(caller, &self.method, &self.path, &self.body).await
    }

    fn describe(&self, caller: &str, reply: &Reply) -> String {
        format!("{} {} {} as {caller}: {} {}", self.method, self.path, self.body, reply.status, reply.body)
    }
}

fn requests(things: &Things) -> Vec<Request> {
    let fill = |text: &str| things.iter().fold(text.to_owned(), |text, (word, thing)| text.replace(word, thing));
    let request = |&(route, needs, query, body): &(&str, Needs, &str, &str)| {
        let (method, path) = route.split_once(' ').unwrap();
        let path = if path.contains("{id}") {
            path.replace("{id}", query).replace("{command}", "cancel")
        } else {
            format!("{path}?{query}")
        };
        Request { method: method.parse().unwrap(), path: fill(&path), body: fill(body), needs }
    };
    ROUTES.iter().map(request).collect()
}

/// Lets a team do one of everything, so that every list has something of theirs.
async fn work_as(company: &Company, team: &str) -> Things {
    let post = async |path: &str, body: Value| company.post(team, path, body).await.json();
    let text_of = |value: &Value| value.as_str().unwrap().to_owned();
    let reason = format!("{team}-reason");
    let shared_cause = company.of_alert("billing-save", "cause").await;
    let shared_incident = company.of_alert("billing-save", "incident").await;
    let letter = text_of(&company.get(team, "/v1/letters?search=missing").await["letters"][0]["id"]);

    post("/v1/events", json!({"type": "deploy", "service": format!("{team}-api"), "version": "2", "queues": [team]}))
        .await;
    post("/v1/throttles", json!({"queue": team, "admit": 0.5, "duration": "1h", "reason": reason})).await;
    post(&format!("/v1/incidents/{shared_incident}/notes"), json!({"text": reason})).await;
    post(&format!("/v1/letters/{letter}/payload"), json!({})).await;
    post("/v1/silences", json!({"cause": shared_cause, "duration": "1h", "reason": reason})).await;
    let silence = json!({"queue": team, "duration": "1h", "reason": reason});
    let ended = text_of(&post("/v1/silences", silence.clone()).await["id"]);
    company.send(Some(team), &Method::DELETE, &format!("/v1/silences/{ended}"), "").await.json();
    vec![
        ("SHARED_CAUSE", shared_cause),
        ("SHARED_INCIDENT", shared_incident),
        ("CAUSE", company.of_alert(&format!("{team}-charge"), "cause").await),
        ("INCIDENT", company.of_alert(&format!("{team}-charge"), "incident").await),
        ("LETTER", letter),
        ("SILENCE", text_of(&post("/v1/silences", silence).await["id"])),
        ("OTHER_REPLAY", text_of(&company.plan(team, json!({"queue": "*"})).await["id"])),
        ("REPLAY", text_of(&company.plan(team, json!({"queue": team})).await["id"])),
        ("TEAM", team.into()),
    ]
}

/// Everything that a request can change, as the admin of all queues sees it.
async fn state_of(company: &Company) -> Value {
    let throttles = company.get("root", "/v1/throttles/all").await["throttles"].take();
    let of_throttle = |it: &Value| json!([it["queue"], it["admit"], it["effect"]["held"]]);
    json!([
        throttles.as_array().unwrap().iter().map(of_throttle).collect::<Vec<_>>(),
        company.get("root", "/v1/audit-trail").await,
        company.get("root", "/v1/silences").await,
        company.get("root", "/v1/replays").await,
        company.get("root", "/v1/deploys").await,
        company.get("root", "/v1/status").await["queues"].as_array().unwrap().len(),
    ])
}

/// The method and path of every route that the daemon serves.
async fn served_routes(company: &Company) -> BTreeSet<String> {
    let mut routes = BTreeSet::new();
    // A router tells its paths only in its debug output. The answer to an unused method then tells their methods.
    for found in Regex::new(r#"RouteId\(\d+\): "(/[^"]*)""#).unwrap().captures_iter(&dlqd::testing::describe_routes()) {
        let path = &found[1];
        let reply = http().request(Method::TRACE, format!("{}{path}", company.daemon.url)).send().await.unwrap();
        let Some(allowed) = reply.headers().get("allow") else {
            assert!(path.contains("fallback"), "{path} takes any method");
            continue;
        };
        let methods = allowed.to_str().unwrap().split(',').filter(|method| *method != "HEAD");
        routes.extend(methods.map(|method| format!("{method} {path}")));
    }
    routes
}

#[tokio::test]
#[ignore = "needs Redis"]
async fn every_route_is_tried_with_no_grant_each_scope_and_another_teams_grant() {
    let company = Company::start().await;
    let listed: BTreeSet<String> = ROUTES.iter().map(|(route, ..)| route.to_string()).collect();
    let served = served_routes(&company).await;
    assert_eq!(served.symmetric_difference(&listed).collect::<Vec<_>>(), [""; 0], "ROUTES must list every route");

    let own = requests(&work_as(&company, "billing").await);
    let foreign = requests(&work_as(&company, "payroll").await);
    company.plan("root", json!({"queue": "*"})).await;
    company.post("root", "/v1/silences", json!({"queue": ["billing", "payroll"], "duration": "1h"})).await.json();
    let before = state_of(&company).await;

    let callers: [(&str, &[Needs]); 6] = [
        ("billing-reader", &[Read, ReadOrProducer]),
        ("billing-producer", &[Producer, ReadOrProducer]),
        ("billing", &[Read, Producer, ReadOrProducer, Admin]),
        ("reader", &[Read, ReadAll, ReadOrProducer]),
        ("producer", &[Producer, ReadOrProducer]),
        ("root", &[Read, ReadAll, Producer, ReadOrProducer, Admin, AdminOfAll]),
    ];
    for request in own.iter().filter(|request| request.needs != Nothing) {
        let unauthorized = if request.needs == Signature { 403 } else { 401 };
        for caller in [None, Some("unknown")] {
            let reply = request.send(&company, caller).await;
            assert_eq!(reply.status, unauthorized, "{}", request.describe("nobody", &reply));
        }
        for (caller, _) in callers.iter().filter(|(_, allowed)| !allowed.contains(&request.needs)) {
            let reply = request.send(&company, Some(caller)).await;
            assert_eq!(reply.status, 403, "{}", request.describe(caller, &reply));
        }
    }

    // An answer may repeat the queue's name if the request gave it. Every other name has a hyphen after the team.
    for request in &foreign {
        let is_named = format!("{}{}", request.path, request.body).contains("payroll");
        let has_secret = |reply: &Reply| reply.body.contains(if is_named { "payroll-" } else { "payroll" });
        for caller in [None, Some("billing"), Some("billing-reader"), Some("billing-producer")] {
            let reply = request.send(&company, caller).await;
            assert!(
                reply.status < 500 && !has_secret(&reply),
                "{}",
                request.describe(caller.unwrap_or("nobody"), &reply)
            );
        }
        if matches!(request.needs, Read | ReadAll | ReadOrProducer) {
            let reply = request.send(&company, Some("reader")).await;
            let holds_no_data = request.path.starts_with("/v1/openapi.json");
            assert!(
                has_secret(&reply) || holds_no_data,
                "this shows nothing to hide: {}",
                request.describe("reader", &reply)
            );
        }
    }
    assert_eq!(state_of(&company).await, before);

    for request in own.iter().filter(|request| !matches!(request.needs, Nothing | Signature)) {
        // The first caller who may make a change succeeds. The later ones may find it made already.
        let allowed = callers.iter().filter(|(_, allowed)| allowed.contains(&request.needs));
        for (turn, (caller, _)) in allowed.enumerate() {
            let reply = request.send(&company, Some(caller)).await;
            let may_fail = request.needs == AdminOfAll || (turn > 0 && request.needs == Admin);
            let is_served = reply.status < 300 || (may_fail && [400, 404, 409].contains(&reply.status));
            assert!(is_served, "{}", request.describe(caller, &reply));
        }
    }
}
