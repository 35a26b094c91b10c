//! The HTTP client with which commands call a running daemon, and its options `--server` and `--token`.

use std::io::{self, Write};
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{anyhow, bail};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::{Client, Method, RequestBuilder, Response};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::http::access::USER_HEADER;
use crate::net;

/// How long the daemon may send nothing before a command gives up. A long export may take longer in all.
const READ_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct DaemonClient {
    /// The address of the running daemon
    #[arg(long, global = true, env = "DLQD_SERVER", default_value = "http://127.0.0.1:7857", value_name = "URL")]
    server: String,
    /// One of the daemon's tokens. It is needed only if the daemon's config has tokens
    #[arg(long, global = true, env = "DLQD_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// Built at first use.
    #[arg(skip)]
    http: OnceLock<Client>,
}

impl DaemonClient {
    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> anyhow::Result<T> {
        self.json(self.request(Method::GET, path)?).await
    }

    pub async fn post<T: DeserializeOwned>(&self, path: &str, body: &impl Serialize) -> anyhow::Result<T> {
        self.json(self.request(Method::POST, path)?.json(body)).await
    }

    /// Prints the answer to a GET as it arrives, so that its size does not matter.
    pub async fn copy_to_stdout(&self, path: &str) -> anyhow::Result<()> {
        let mut reply = self.send(self.request(Method::GET, path)?).await?;
        while let Some(chunk) = reply.chunk().await.map_err(|error| self.connection_error(error))? {
            io::stdout().write_all(&chunk)?;
        }
        Ok(())
    }

    /// Starts a request that carries the token and the user's name. Finish it with `json` or `send`.
    pub fn request(&self, method: Method, path: &str) -> anyhow::Result<RequestBuilder> {
        let scheme = if self.server.contains("://") { "" } else { "http://" };
        let url = format!("{scheme}{}{path}", self.server.trim_end_matches('/'));
        let mut request = self.http_client(&url)?.request(method, url);
        if let Some(token) = &self.token {
            request = request.bearer_auth(token);
        }
        if let Ok(user) = std::env::var("DLQD_USER").or_else(|_| std::env::var("USER")) {
            request = request.header(USER_HEADER, segment(&user));
        }
        Ok(request)
    }

    /// Sends a request, and parses the answer.
    pub async fn json<T: DeserializeOwned>(&self, request: RequestBuilder) -> anyhow::Result<T> {
        let bytes = self.send(request).await?.bytes().await.map_err(|error| self.connection_error(error))?;
        serde_json::from_slice(&bytes)
            .map_err(|error| anyhow!("the answer is not what this version of dlqd expects: {error}"))
    }

    /// Sends a request. Any status but success becomes an error with the daemon's message.
    pub async fn send(&self, request: RequestBuilder) -> anyhow::Result<Response> {
        let reply = request.send().await.map_err(|error| self.connection_error(error))?;
        let status = reply.status();
        if status.is_success() {
            return Ok(reply);
        }
        let body: Value = reply.json().await.unwrap_or_default();
        // A refused push has a list of errors, one for each line.
        match body["error"].as_str().or(body["errors"][0]["error"].as_str()) {
            Some(message) => bail!("{message}"),
            None => bail!("the server answered {status}"),
        }
    }

    fn http_client(&self, url: &str) -> anyhow::Result<&Client> {
        if let Some(client) = self.http.get() {
            return Ok(client);
        }
        let client = net::client_for(url).read_timeout(READ_TIMEOUT).build()?;
        Ok(self.http.get_or_init(|| client))
    }

    fn connection_error(&self, error: reqwest::Error) -> anyhow::Error {
        // What stands before an `@` may be a password.
        let address = self.server.rsplit('@').next().unwrap_or_default();
        let reason = net::describe(error);
        anyhow!("cannot reach dlqd at {address}: {reason}. Is it running? Use --server to give another address")
    }
}

/// Escapes a user's text, so that it can be one segment of a path, or one value in a query or a header.
pub fn segment(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}
