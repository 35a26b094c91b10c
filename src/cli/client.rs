//! Calls a running daemon.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::{anyhow, bail};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::{Method, RequestBuilder, Response};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::http::access::USER_HEADER;
use crate::net;

const SILENCE_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct DaemonClient {
    /// The daemon's address
    #[arg(long, global = true, env = "DLQD_SERVER", default_value = "http://127.0.0.1:7857", value_name = "URL")]
    server: String,
    /// The token, if the daemon has any
    #[arg(long, global = true, env = "DLQD_TOKEN", hide_env_values = true)]
    token: Option<String>,
    #[arg(skip)]
    client: std::sync::OnceLock<reqwest::Client>,
}

impl DaemonClient {
    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> anyhow::Result<T> {
        self.json(self.request(Method::GET, path)?).await
    }

    pub async fn post<T: DeserializeOwned>(&self, path: &str, body: &impl Serialize) -> anyhow::Result<T> {
        self.json(self.request(Method::POST, path)?.json(body)).await
    }

    pub async fn copy_to_stdout(&self, path: &str) -> anyhow::Result<()> {
        let mut reply = self.send(self.request(Method::GET, path)?).await?;
        while let Some(chunk) = reply.chunk().await.map_err(|error| self.unreachable(error))? {
            io::stdout().write_all(&chunk)?;
        }
        Ok(())
    }

    pub fn request(&self, method: Method, path: &str) -> anyhow::Result<RequestBuilder> {
        let scheme = if self.server.contains("://") { "" } else { "http://" };
        let url = format!("{scheme}{}{path}", self.server.trim_end_matches('/'));
        let client = match self.client.get() {
            Some(client) => client,
            None => {
                let client = net::client_for(&url).read_timeout(SILENCE_TIMEOUT).build()?;
                self.client.get_or_init(|| client)
            }
        };
        let mut request = client.request(method, url);
        if let Some(token) = &self.token {
            request = request.bearer_auth(token);
        }
        if let Ok(user) = std::env::var("DLQD_USER").or_else(|_| std::env::var("USER")) {
            request = request.header(USER_HEADER, segment(&user));
        }
        Ok(request)
    }

    pub async fn json<T: DeserializeOwned>(&self, request: RequestBuilder) -> anyhow::Result<T> {
        let bytes = self.send(request).await?.bytes().await.map_err(|error| self.unreachable(error))?;
        serde_json::from_slice(&bytes)
            .map_err(|error| anyhow!("the answer is not what this version of dlqd expects: {error}"))
    }

    /// Any status but success becomes an error with the daemon's own words.
    pub async fn send(&self, request: RequestBuilder) -> anyhow::Result<Response> {
        let reply = request.send().await.map_err(|error| self.unreachable(error))?;
        let status = reply.status();
        if status.is_success() {
            return Ok(reply);
        }
        let body: Value = reply.json().await.unwrap_or_default();
        match body["error"].as_str().or(body["errors"][0]["error"].as_str()) {
            Some(message) => bail!("{message}"),
            None => bail!("the server answered {status}"),
        }
    }

    fn unreachable(&self, error: reqwest::Error) -> anyhow::Error {
        let address = self.server.rsplit('@').next().unwrap_or_default();
        anyhow!(
            "cannot reach dlqd at {address}: {}. Is it running? --server gives another address",
            net::describe(error)
        )
    }
}

/// Makes a user's text one step of a path.
pub fn segment(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}
