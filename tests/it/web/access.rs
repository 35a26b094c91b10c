//! Tests of who may see the pages and send the forms, and of signing in and out.

use reqwest::{RequestBuilder, Response};
use serde_json::Value;

use super::{ADMIN, PRODUCER, READ, client, death, post_form, tokens};
use crate::support::Daemon;

/// Every page and every form, each with the status that an admin gets. `CAUSE` stands for the id of a real cause.
const PAGES: [(&str, u16); 12] = [
    ("/", 200),
    ("/incidents", 200),
    ("/incident?id=absent", 404),
    ("/incident.md?id=absent", 404),
    ("/alerts", 200),
    ("/throttles", 200),
    ("/queue?source=push&queue=billing", 200),
    ("/causes", 200),
    ("/cause?id=CAUSE", 200),
    ("/replays", 200),
    ("/replay?id=absent", 404),
    ("/silences", 200),
];
const FORMS: [(&str, u16); 9] = [
    ("/throttles?source=push&queue=billing", 303),
    ("/unthrottle?source=push&queue=billing", 303),
    ("/resolve?id=CAUSE", 303),
    ("/silences?queue=billing", 303),
    ("/acknowledge?id=absent", 404),
    ("/note?id=absent", 404),
    ("/unsilence?id=absent", 303),
    ("/replays?source=push&queue=billing", 400),
    ("/replay?id=absent&command=approve", 404),
];

/// A daemon that has one dead letter.
struct TestSite {
    daemon: Daemon,
    cause: String,
}

/// A request to a route that not everyone may use.
struct GuardedRoute {
    path: &'static str,
    request: RequestBuilder,
    is_form: bool,
    /// The status for someone who is allowed.
    status: u16,
}

impl TestSite {
    async fn start(config: &str) -> Self {
        let mut site = Self { daemon: Daemon::start(&[], config).await, cause: String::new() };
        let push = client().post(format!("{}/v1/events", site.daemon.url)).body(death("billing").to_string());
        assert_eq!(send(push.bearer_auth(ADMIN)).await.status(), 200);
        site.cause = site.api("/v1/causes").await["causes"][0]["cause"].as_str().unwrap().into();
        site
    }

    async fn api(&self, path: &str) -> Value {
        send(self.get(path).bearer_auth(ADMIN)).await.json().await.unwrap()
    }

    fn get(&self, path: &str) -> RequestBuilder {
        client().get(self.daemon.url.clone() + &path.replace("CAUSE", &self.cause))
    }

    fn post(&self, path: &str, form: &str) -> RequestBuilder {
        post_form(&self.daemon, &path.replace("CAUSE", &self.cause), form)
    }

    fn routes(&self) -> Vec<GuardedRoute> {
        let page = |(path, status)| GuardedRoute { path, request: self.get(path), is_form: false, status };
        let values = "duration=1h&percent=50&text=note";
        let form = |(path, status)| GuardedRoute { path, request: self.post(path, values), is_form: true, status };
        PAGES.map(page).into_iter().chain(FORMS.map(form)).collect()
    }

    async fn sign_in(&self, token: &str) -> Response {
        send(self.post("/sign-in?back=.%2Fcauses", &format!("token={token}"))).await
    }

    /// Signs in, and returns the cookie as a browser would send it back.
    async fn session_cookie(&self, token: &str) -> String {
        header(&self.sign_in(token).await, "set-cookie").split(';').next().unwrap().into()
    }

    async fn overview_status(&self, cookie: &str) -> u16 {
        send(self.get("/").header("cookie", cookie)).await.status().as_u16()
    }

    async fn assert_unchanged(&self) {
        assert_eq!(self.api("/v1/silences").await["silences"], serde_json::json!([]));
        assert_eq!(self.api("/v1/throttles/all").await["throttles"], serde_json::json!([]));
        assert_eq!(self.api("/v1/causes").await["causes"][0]["resolved_at"], Value::Null);
    }
}

async fn send(request: RequestBuilder) -> Response {
    request.send().await.unwrap()
}

fn header<'a>(reply: &'a Response, name: &str) -> &'a str {
    reply.headers().get(name).map_or("", |value| value.to_str().unwrap())
}

/// Asserts that the answer is a page that has the security policy, contains `help`, and shows no data.
async fn assert_refused(request: RequestBuilder, status: u16, help: &str, path: &str) {
    let reply = send(request).await;
    assert_eq!(reply.status(), status, "{path}");
    assert!(header(&reply, "content-security-policy").starts_with("default-src 'none'"), "{path}");
    let page = reply.text().await.unwrap();
    assert!(page.starts_with("<!DOCTYPE html>") && page.contains(help), "{path}: {page}");
    assert!(!page.contains("name=\"submission\""), "{path}: a refused caller must get no filled-in form");
    assert!(!page.contains("price is undefined") && !page.contains("charge"), "{path}: {page}");
}

#[tokio::test]
async fn every_route_refuses_no_token_a_wrong_token_and_the_wrong_scope() {
    let site = TestSite::start(&tokens()).await;
    let read_cookie = site.session_cookie(READ).await;
    let admin_cookie = site.session_cookie(ADMIN).await;
    let (cookie_name, _) = read_cookie.split_once('=').unwrap();
    let callers = [
        ("accept", "text/html".into(), 401),
        ("authorization", "Bearer a-token-that-is-wrong".into(), 401),
        ("cookie", format!("{cookie_name}=a-secret-that-is-wrong"), 401),
        ("cookie", format!("{cookie_name}={ADMIN}"), 401),
        ("authorization", format!("Bearer {PRODUCER}"), 403),
    ];
    for (name, value, status) in callers {
        for GuardedRoute { path, request, .. } in site.routes() {
            assert_refused(request.header(name, &value), status, "Sign in", path).await;
        }
    }
    for GuardedRoute { path, request, is_form, status } in site.routes() {
        let request = request.header("cookie", &read_cookie);
        if is_form {
            assert_refused(request, 403, "can only read", path).await;
        } else {
            assert_eq!(send(request).await.status(), status, "{path}");
        }
    }
    site.assert_unchanged().await;
    for GuardedRoute { path, request, status, .. } in site.routes() {
        assert_eq!(send(request.header("cookie", &admin_cookie)).await.status(), status, "{path}");
    }
    assert_eq!(site.api("/v1/silences").await["silences"][0]["by"], "token admin");
    assert!(site.api("/v1/causes").await["causes"][0]["resolved_at"].is_string());
}

#[tokio::test]
async fn with_no_token_configured_others_are_told_how_to_open_it() {
    let site = TestSite::start("").await;
    for (name, value) in [("x-forwarded-for", "192.0.2.1"), ("host", "dlqd.example.com")] {
        for GuardedRoute { path, request, .. } in site.routes() {
            assert_refused(request.header(name, value), 403, "[http.tokens.oncall]", path).await;
        }
    }
    site.assert_unchanged().await;
    for GuardedRoute { path, request, status, .. } in site.routes() {
        assert_eq!(send(request).await.status(), status, "{path}");
    }
    assert_eq!(header(&send(site.get("/sign-in")).await, "location"), "./");
}

#[tokio::test]
async fn another_sites_page_can_link_here_but_send_no_form() {
    let site = TestSite::start(&tokens()).await;
    for (name, value) in [("sec-fetch-site", "cross-site"), ("origin", "https://other.example.com")] {
        for path in FORMS.map(|(path, _)| path).into_iter().chain(["/sign-in", "/sign-out"]) {
            let request = site.post(path, &format!("duration=1h&token={ADMIN}")).bearer_auth(ADMIN);
            assert_refused(request.header(name, value), 403, "another site", path).await;
        }
    }
    site.assert_unchanged().await;
    let link = site.get("/").header("sec-fetch-site", "cross-site").header("sec-fetch-dest", "document");
    assert_eq!(send(link.bearer_auth(READ)).await.status(), 200);
}

#[tokio::test]
async fn signing_in_sets_a_guarded_cookie_and_returns_only_to_our_pages() {
    let site = TestSite::start(&tokens()).await;
    for (token, status) in [("wrong", 401), ("", 401), (PRODUCER, 403)] {
        let reply = site.sign_in(token).await;
        assert_eq!((reply.status().as_u16(), header(&reply, "set-cookie")), (status, ""));
    }
    let reply = site.sign_in(READ).await;
    let cookie = header(&reply, "set-cookie");
    assert_eq!(header(&reply, "location"), "./causes");
    assert!(cookie.ends_with("; HttpOnly; SameSite=Lax") && !cookie.contains(READ), "{cookie}");
    let away = send(site.post("/sign-in?back=https://other.example.com/", &format!("token={READ}"))).await;
    assert_eq!(header(&away, "location"), "./");
    let (cookie_name, _) = cookie.split_once('=').unwrap();
    let signed_out = send(site.post("/sign-out", "")).await;
    assert!(header(&signed_out, "set-cookie").starts_with(&format!("{cookie_name}=; Max-Age=0;")));
    for path in ["/sign-in", "/style.css", "/live.js", "/icon.svg"] {
        assert_eq!(send(site.get(path)).await.status(), 200, "{path}");
    }

    let secure = TestSite::start(&format!("[http]\npublic_url = \"https://ops.example.com/dlqd\"\n{}", tokens())).await;
    assert!(header(&secure.sign_in(ADMIN).await, "set-cookie").ends_with("; Secure"));
}

#[tokio::test]
async fn a_session_outlasts_a_restart_and_ends_for_good_at_sign_out() {
    let mut site = TestSite::start(&tokens()).await;
    let leaving = site.session_cookie(ADMIN).await;
    let staying = site.session_cookie(ADMIN).await;
    send(site.post("/sign-out", "").header("cookie", &leaving)).await;
    assert_eq!([site.overview_status(&leaving).await, site.overview_status(&staying).await], [401, 200]);
    site.daemon.restart().await;
    assert_eq!([site.overview_status(&leaving).await, site.overview_status(&staying).await], [401, 200]);
}

#[tokio::test]
async fn a_session_follows_its_token_through_changes_of_the_config() {
    let mut site = TestSite::start(&tokens()).await;
    let admin = site.session_cookie(ADMIN).await;
    let reader = site.session_cookie(READ).await;
    let changed = tokens().replace(ADMIN, "another-token-for-the-page");
    site.daemon.write_config(&changed.replace("scope = \"read\"", "scope = \"producer\""));
    site.daemon.restart().await;
    assert_eq!([site.overview_status(&admin).await, site.overview_status(&reader).await], [401, 403]);
}

#[tokio::test]
async fn two_daemons_on_one_host_keep_their_cookies_apart() {
    let first = TestSite::start(&tokens()).await;
    let second = TestSite::start(&tokens()).await;
    let first_cookie = first.session_cookie(READ).await;
    let second_cookie = second.session_cookie(READ).await;
    assert_ne!(first_cookie.split('=').next(), second_cookie.split('=').next());
    assert_eq!(second.overview_status(&first_cookie).await, 401);
    let both = format!("{first_cookie}; {second_cookie}");
    assert_eq!([first.overview_status(&both).await, second.overview_status(&both).await], [200, 200]);
}
