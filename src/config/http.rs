//! The `[http]` table: where dlqd listens, and who may use it.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};

use schemars::JsonSchema;
use serde::Deserialize;

use crate::model::Secret;

/// The fewest characters in a token. A shorter one could be guessed.
const SHORTEST_TOKEN: usize = 16;

/// The `[http]` table.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct HttpConfig {
    /// The address and port to serve on.
    pub listen: SocketAddr,
    /// The address at which people reach the page, for links in alerts. It may have a path.
    pub public_url: Option<String>,
    /// The tokens, by name. With no token, dlqd serves only direct requests from its own machine.
    /// With any token, every request needs one, except for the health checks and /metrics.
    pub tokens: BTreeMap<String, Token>,
}

/// One `[http.tokens.NAME]` table. The name is recorded with each action that is taken with the token.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Token {
    /// The secret itself. It needs at least 16 characters.
    pub token: Secret,
    pub scope: Scope,
}

/// What a token allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Scope {
    /// See everything, change nothing.
    Read,
    /// Read throttles and push events.
    Producer,
    /// Everything.
    Admin,
}

impl Default for HttpConfig {
    fn default() -> Self {
        Self { listen: (Ipv4Addr::LOCALHOST, 7857).into(), public_url: None, tokens: BTreeMap::new() }
    }
}

impl HttpConfig {
    /// The address that links to the page start with. It has no slash at the end.
    pub fn base_url(&self) -> String {
        match &self.public_url {
            Some(url) => url.trim_end_matches('/').to_owned(),
            None if self.listen.ip().is_unspecified() => format!("http://localhost:{}", self.listen.port()),
            None => format!("http://{}", self.listen),
        }
    }

    pub(super) fn validate(&self) -> Result<(), String> {
        if let Some(url) = &self.public_url
            && !url::Url::parse(url).is_ok_and(|url| matches!(url.scheme(), "http" | "https"))
        {
            return Err("http.public_url is not an http:// or https:// URL".into());
        }
        let is_valid = |token: &str| token.len() >= SHORTEST_TOKEN && token.bytes().all(|byte| byte.is_ascii_graphic());
        match self.tokens.iter().find(|(_, token)| !is_valid(token.token.expose())) {
            Some((name, _)) => Err(format!(
                "http.tokens.{name}.token must be at least {SHORTEST_TOKEN} ASCII characters, with no space"
            )),
            None => Ok(()),
        }
    }
}
