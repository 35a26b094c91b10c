//! Real Spring Kafka, Connect and Streams applications on the shared broker.

use serde::Deserialize;
use serde_json::json;
use tempfile::TempDir;
use tokio::sync::OnceCell;

use super::broker::{Broker, java};
use super::records::TestRecord;
use crate::support::{Process, eventually, free_port, http};

struct Apps {
    url: String,
    _process: Process,
    _folder: TempDir,
}

/// What the handler of a topic has done so far.
#[derive(Deserialize)]
pub struct Work {
    pub succeeded: Vec<String>,
    pub failures: usize,
}

/// Gives a command to `tests/fixtures/kafka/Apps.java`. Its first argument is a topic.
pub async fn app(words: &[&str]) -> Work {
    static APPS: OnceCell<Apps> = OnceCell::const_new();
    let apps = APPS.get_or_init(start).await;
    let reply = http().get(format!("{}/{}", apps.url, words.join("/"))).send().await.unwrap();
    assert!(reply.status().is_success(), "{words:?}: {:?}", reply.text().await);
    reply.json().await.unwrap()
}

async fn start() -> Apps {
    let broker = Broker::shared().await;
    let port = free_port();
    let folder = TempDir::new().unwrap();
    let args = ["Apps".into(), broker.address.clone(), port.to_string(), folder.path().display().to_string()];
    let process = java(&folder, &args);
    let url = format!("http://127.0.0.1:{port}");
    let client = http();
    eventually("the Java applications", || async {
        client.get(format!("{url}/report/none")).send().await.map_err(|error| error.to_string())
    })
    .await;
    Apps { url, _process: process, _folder: folder }
}

/// A job that throws `error` until its handler is fixed.
pub fn job(key: &str, error: Option<&str>) -> TestRecord {
    TestRecord::of(json!({ "key": key, "error": error }).to_string()).keyed(key)
}
