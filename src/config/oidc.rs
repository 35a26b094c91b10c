//! The `[http.oidc]` table: the identity provider with which people sign in, and what its groups may do.

use std::path::PathBuf;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use super::http::{Grant, Scope};
use crate::model::{Globs, Secret, Span};
use crate::net;

/// The longest sign-in. Someone who is removed from a group keeps its grants until their sign-in ends.
const LONGEST_SESSION: Span = Span::from_days(30);
/// How long one call to the provider may take. A person waits for it.
const PROVIDER_TIMEOUT: Duration = Duration::from_secs(10);

/// The `[http.oidc]` table.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct OidcConfig {
    /// The provider's issuer URL, exactly as the provider spells it.
    pub issuer: String,
    pub client_id: String,
    /// Leave it out for a public client.
    pub client_secret: Option<Secret>,
    /// The scopes to ask for, besides "openid". Add "groups" if your provider sends groups only on request.
    #[serde(default = "default_scopes")]
    pub scopes: Vec<String>,
    /// The claim that lists a person's groups. Dots lead into an object, as in "realm_access.roles".
    #[serde(default = "default_groups_claim")]
    pub groups_claim: String,
    /// How long a sign-in lasts, up to 30d. A change to a person's groups takes effect at their next sign-in.
    #[serde(default = "default_session_length")]
    pub session_length: Span,
    /// A PEM file with the certificate of a private authority that signed the provider's certificate.
    pub ca: Option<PathBuf>,
    /// What each group may do. A person has the grants of all their groups.
    pub grants: Vec<GroupGrant>,
}

/// One `[[http.oidc.grants]]` table.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct GroupGrant {
    /// The group, exactly as the provider names it.
    pub group: String,
    pub scope: Scope,
    /// Limits the grant to these queues.
    pub queue: Option<Globs>,
    /// Limits the grant to these sources.
    pub source: Option<Globs>,
}

fn default_scopes() -> Vec<String> {
    vec!["email".into(), "profile".into()]
}

fn default_groups_claim() -> String {
    "groups".into()
}

/// One turn on call.
fn default_session_length() -> Span {
    Span::from_hours(12)
}

impl GroupGrant {
    pub fn grant(&self) -> Grant<'_> {
        Grant { scope: self.scope, queue: self.queue.as_ref(), source: self.source.as_ref() }
    }
}

impl OidcConfig {
    /// The grants of someone who is in these groups.
    pub fn grants_of<'a>(&'a self, groups: &[String]) -> impl Iterator<Item = Grant<'a>> {
        self.grants.iter().filter(|grant| groups.contains(&grant.group)).map(GroupGrant::grant)
    }

    /// The client for calls to the provider.
    pub fn client(&self) -> anyhow::Result<reqwest::Client> {
        let builder = net::client_for(&self.issuer).timeout(PROVIDER_TIMEOUT);
        Ok(net::trusting(builder, self.ca.as_deref())?.build()?)
    }

    /// The error starts with the name of the key that is wrong.
    pub(super) fn validate(&self) -> Result<(), String> {
        let is_safe = |url: url::Url| {
            url.scheme() == "https" || (url.scheme() == "http" && url.host_str().is_some_and(net::is_loopback))
        };
        if !url::Url::parse(&self.issuer).is_ok_and(is_safe) {
            return Err("issuer must be an https:// URL, unless the provider is on this machine".into());
        }
        if self.session_length == Span::ZERO || self.session_length > LONGEST_SESSION {
            return Err("session_length must be more than 0s, and at most 30d".into());
        }
        if self.grants.is_empty() {
            return Err("grants is empty, so nobody could sign in".into());
        }
        for grant in &self.grants {
            if grant.scope == Scope::Producer {
                return Err(format!("grants: the group {:?} needs the scope read or admin", grant.group));
            }
            grant
                .grant()
                .validate()
                .map_err(|problem| format!("grants: for the group {:?}, {problem}", grant.group))?;
        }
        self.client().map(drop).map_err(|error| format!("ca: {error:#}"))
    }
}
