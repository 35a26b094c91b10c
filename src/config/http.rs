//! The `[http]` table: where dlqd listens, and who may use it.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};

use schemars::JsonSchema;
use serde::Deserialize;

use super::oidc::{GroupGrant, OidcConfig};
use crate::model::{Globs, QueuePattern, QueuePatterns, Secret};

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
    /// The tokens, by name. With no token and no `oidc`, dlqd serves only direct requests from its own machine.
    /// Otherwise every request needs a token or a sign-in, except for the health checks and /metrics.
    pub tokens: BTreeMap<String, Token>,
    /// Lets people sign in with an OpenID Connect provider. It needs `public_url`.
    pub oidc: Option<OidcConfig>,
    /// Whether /metrics needs a token that may read all queues. By default it does if any grant is limited to some
    /// queues or sources, because the metrics name them all.
    pub protect_metrics: Option<bool>,
}

/// One `[http.tokens.NAME]` table. The name is recorded with each action that is taken with the token.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Token {
    /// The secret itself. It needs at least 16 characters.
    pub token: Secret,
    pub scope: Scope,
    /// Limits the token to these queues.
    pub queue: Option<Globs>,
    /// Limits the token to these sources.
    pub source: Option<Globs>,
}

/// What a token or a group may do, and where.
#[derive(Clone, Copy)]
pub struct Grant<'a> {
    pub scope: Scope,
    pub queue: Option<&'a Globs>,
    pub source: Option<&'a Globs>,
}

/// What a grant allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Scope {
    /// See, but change nothing.
    Read,
    /// Read throttles and push events.
    Producer,
    /// Everything.
    Admin,
}

impl Default for HttpConfig {
    fn default() -> Self {
        let listen = (Ipv4Addr::LOCALHOST, 7857).into();
        Self { listen, public_url: None, tokens: BTreeMap::new(), oidc: None, protect_metrics: None }
    }
}

impl Token {
    pub fn grant(&self) -> Grant<'_> {
        Grant { scope: self.scope, queue: self.queue.as_ref(), source: self.source.as_ref() }
    }
}

impl Grant<'_> {
    pub fn queues(self) -> QueuePattern {
        QueuePattern {
            source: self.source.cloned().unwrap_or_default(),
            queue: self.queue.cloned().unwrap_or_default(),
        }
    }

    /// Refuses an empty list. A template that found no queue writes one, and it must not come to mean every queue.
    pub(super) fn validate(self) -> Result<(), String> {
        for (key, patterns) in [("queue", self.queue), ("source", self.source)] {
            if patterns.is_some_and(Globs::is_empty) {
                return Err(format!("{key} is an empty list: give a pattern, or leave it out to mean all"));
            }
        }
        Ok(())
    }
}

impl HttpConfig {
    /// Whether callers must prove who they are. If not, only the daemon's own machine is served.
    pub fn needs_credentials(&self) -> bool {
        !self.tokens.is_empty() || self.oidc.is_some()
    }

    pub fn protects_metrics(&self) -> bool {
        let of_groups = self.oidc.iter().flat_map(|oidc| &oidc.grants).map(GroupGrant::grant);
        let mut grants = self.tokens.values().map(Token::grant).chain(of_groups);
        self.protect_metrics.unwrap_or_else(|| grants.any(|grant| !QueuePatterns::from(grant.queues()).is_all()))
    }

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
        for (name, token) in &self.tokens {
            let text = token.token.expose();
            if text.len() < SHORTEST_TOKEN || !text.bytes().all(|byte| byte.is_ascii_graphic()) {
                return Err(format!(
                    "http.tokens.{name}.token must be at least {SHORTEST_TOKEN} ASCII characters, with no space"
                ));
            }
            token.grant().validate().map_err(|problem| format!("http.tokens.{name}.{problem}"))?;
        }
        let Some(oidc) = &self.oidc else { return Ok(()) };
        if self.public_url.is_none() {
            return Err("http.oidc needs http.public_url, to which the provider sends people back".into());
        }
        oidc.validate().map_err(|problem| format!("http.oidc.{problem}"))
    }
}
