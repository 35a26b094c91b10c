//! Tests of who may call the API, with and without tokens, and of how much they may send.

use std::net::IpAddr;

use reqwest::Method;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::{Daemon, dlqd, http};

const SCOPES: [&str; 3] = ["read", "producer", "admin"];

fn token(scope: &str) -> String {
    format!("{scope}-0123456789abcdef")
}

/// Every route of the API, with the scopes that its description names.
fn routes() -> Vec<(Method, String, Vec<&'static str>)> {
    let document = serde_json::to_value(::dlqd::testing::openapi()).unwrap();
    let mut routes = vec![(Method::GET, "/v1/openapi.json".into(), vec!["read", "admin"])];
    for (path, operations) in document["paths"].as_object().unwrap() {
        for (method, operation) in operations.as_object().unwrap() {
            // A webhook has a signature in place of a token.
            if operation["security"].is_array() {
                continue;
            }
            let text = format!("{} {}", operation["summary"], operation["description"]);
            let named = text
                .split_once("Scope:")
                .unwrap_or_else(|| panic!("{path} names no scope"))
                .1
                .split('.')
                .next()
                .unwrap();
            let scopes = SCOPES.into_iter().filter(|scope| *scope == "admin" || named.contains(scope)).collect();
            routes.push((
                method.to_uppercase().parse().unwrap(),
                path.replace("{id}", "x").replace("{command}", "pause"),
                scopes,
            ));
        }
    }
    routes
}

async fn status(daemon: &Daemon, method: &Method, path: &str, headers: &[(&str, &str)]) -> u16 {
    let request = http().request(method.clone(), format!("{}{path}", daemon.url));
    headers
        .iter()
        .fold(request, |request, (name, value)| request.header(*name, *value))
        .send()
        .await
        .unwrap()
        .status()
        .as_u16()
}

#[tokio::test]
async fn with_tokens_every_route_takes_just_its_scopes() {
    let config = SCOPES.map(|scope| format!("[http.tokens.{scope}]\ntoken = '{}'\nscope = '{scope}'\n", token(scope)));
    let daemon = Daemon::start(&[], &config.concat()).await;
    for (method, path, allowed) in routes() {
        for headers in [&[][..], &[("authorization", "Bearer wrong")], &[("cookie", "dlqd_session=wrong")]] {
            assert_eq!(status(&daemon, &method, &path, headers).await, 401, "{method} {path}");
        }
        for scope in SCOPES {
            let answer =
                status(&daemon, &method, &path, &[("authorization", &format!("Bearer {}", token(scope)))]).await;
            assert!(
                answer != 401 && answer < 500 && (answer != 403) == allowed.contains(&scope),
                "{method} {path} as {scope}: {answer}"
            );
        }
    }
    for path in ["/healthz", "/readyz", "/metrics"] {
        assert_eq!(status(&daemon, &Method::GET, path, &[]).await, 200);
    }
    assert!(daemon.cli(&["status"]).await.stderr.contains("DLQD_TOKEN"));
    daemon.cli(&["status", "--token", &token("read")]).await.ok();
}

#[tokio::test]
async fn without_tokens_neither_a_proxy_nor_another_site_gets_in() {
    let daemon = Daemon::start(&[], "").await;
    let strangers = [
        ("host", "rebound.example"),
        ("host", "127.0.0.1.example"),
        ("origin", "https://other.example"),
        ("origin", "null"),
        ("sec-fetch-site", "cross-site"),
        ("sec-fetch-site", "same-site"),
        ("x-forwarded-for", "203.0.113.9"),
        ("forwarded", "for=203.0.113.9"),
    ];
    for (method, path, _) in routes() {
        assert_ne!(status(&daemon, &method, &path, &[("origin", &daemon.url)]).await, 403, "{method} {path}");
        for header in strangers {
            assert_eq!(status(&daemon, &method, &path, &[header]).await, 403, "{method} {path} with {header:?}");
        }
    }
    let refusal = http().get(format!("{}/v1/status", daemon.url)).header("via", "proxy").send().await.unwrap();
    assert!(refusal.text().await.unwrap().contains("[http.tokens.NAME]"));
}

#[tokio::test]
async fn without_tokens_a_sidecar_on_another_loopback_address_is_refused() {
    let daemon = Daemon::start(&[], "").await;
    for (own_address, expected) in [([127, 0, 0, 1], 200), ([127, 0, 0, 6], 403)] {
        let client = ::dlqd::testing::client_for(&daemon.url).local_address(IpAddr::from(own_address)).build().unwrap();
        let reply = client.get(format!("{}/v1/status", daemon.url)).send().await.unwrap();
        assert_eq!(reply.status(), expected, "{own_address:?}");
    }
}

#[tokio::test]
async fn oversized_requests_are_refused_before_they_are_read() {
    let daemon = Daemon::start(&[], "").await;
    let cases = [
        ("POST /v1/events HTTP/1.1\r\nhost: localhost\r\ncontent-length: 99999999999\r\n\r\n".to_owned(), "413"),
        ("POST /v1/silences HTTP/1.1\r\nhost: localhost\r\ncontent-length: 70000\r\n\r\n".to_owned(), "413"),
        (format!("GET /healthz HTTP/1.1\r\n{}\r\n", "a: b\r\n".repeat(200)), "431"),
    ];
    for (request, status) in cases {
        let mut stream = TcpStream::connect(&daemon.url["http://".len()..]).await.unwrap();
        stream.write_all(request.as_bytes()).await.unwrap();
        let mut start = [0; 12];
        stream.read_exact(&mut start).await.unwrap();
        assert_eq!(String::from_utf8_lossy(&start), format!("HTTP/1.1 {status}"));
    }
}

#[tokio::test]
async fn a_command_says_when_no_daemon_answers() {
    let output = dlqd(&["status", "--server", &format!("127.0.0.1:{}", crate::support::free_port())]).await;
    assert!(
        output.code == 2 && output.stderr.contains("Is it running?") && output.stderr.lines().count() == 1,
        "{output:?}"
    );
}
