//! The `[deploys]` and `[services]` tables: which webhooks announce deploys, and what each deploy can affect.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::model::{Globs, Secret, SigningKey};

/// The fewest characters in a webhook's secret. A shorter one could be guessed.
const SHORTEST_SECRET: usize = 16;

/// The `[deploys]` table.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct DeploysConfig {
    /// The GitHub webhooks that may announce deploys, by any name. With none, POST /v1/deploys/github is refused.
    pub github: BTreeMap<String, GitHubHookConfig>,
    /// The GitLab webhooks that may announce deploys, by any name. With none, POST /v1/deploys/gitlab is refused.
    pub gitlab: BTreeMap<String, GitLabHookConfig>,
    /// The environments whose deployments count. By default, those that are named or marked as production.
    pub environments: Globs,
    /// Ignore the deployments of a repository that belongs to no [services.NAME] table. Otherwise they can affect every queue.
    pub only_listed_services: bool,
}

/// One `[deploys.github.NAME]` table.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct GitHubHookConfig {
    /// The webhook's secret. It needs at least 16 characters.
    pub secret: Secret,
}

/// One `[deploys.gitlab.NAME]` table. It takes one of the two tokens.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct GitLabHookConfig {
    /// The webhook's signing token: whsec_ followed by a key in base64.
    pub signing_token: Option<Secret>,
    /// The webhook's secret token, for a GitLab that has no signing tokens. It needs at least 16 characters.
    pub secret_token: Option<Secret>,
}

/// One `[services.NAME]` table.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ServiceConfig {
    /// The queues that a deploy of this service can affect, unless the deploy names its own.
    pub queues: Globs,
    /// The GitHub or GitLab repository that deploys this service, such as "acme/billing". By default, any that has the service's name.
    #[serde(default)]
    pub repository: Globs,
    /// The environments whose deployments count for this service, in place of deploys.environments.
    #[serde(default)]
    pub environments: Globs,
}

impl DeploysConfig {
    pub(super) fn validate(&self) -> Result<(), String> {
        for (name, hook) in &self.github {
            check_length(&hook.secret).map_err(|problem| format!("deploys.github.{name}.secret {problem}"))?;
        }
        for (name, hook) in &self.gitlab {
            let table = format!("deploys.gitlab.{name}");
            match (&hook.signing_token, &hook.secret_token) {
                (Some(token), None) => {
                    SigningKey::parse(token).ok_or(format!("{table}.signing_token must be whsec_ and then base64"))?;
                }
                (None, Some(token)) => {
                    check_length(token).map_err(|problem| format!("{table}.secret_token {problem}"))?;
                }
                _ => return Err(format!("{table} needs either signing_token or secret_token, and not both")),
            }
        }
        Ok(())
    }
}

fn check_length(secret: &Secret) -> Result<(), String> {
    if secret.expose().chars().count() < SHORTEST_SECRET {
        return Err(format!("must be at least {SHORTEST_SECRET} characters"));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_weak_or_malformed_secret_is_named_but_not_shown() {
        let cases = [
            (json!({"github": {"a": {"secret": "hunter2"}}}), "deploys.github.a.secret must be at least 16"),
            (json!({"gitlab": {"a": {"secret_token": ""}}}), "deploys.gitlab.a.secret_token must be at least 16"),
            (json!({"gitlab": {"a": {"signing_token": "hunter2"}}}), "deploys.gitlab.a.signing_token must be whsec_"),
            (json!({"gitlab": {"a": {}}}), "deploys.gitlab.a needs either"),
        ];
        for (table, expected) in cases {
            let problem = serde_json::from_value::<DeploysConfig>(table).unwrap().validate().unwrap_err();
            assert!(problem.starts_with(expected) && !problem.contains("hunter2"), "{problem}");
        }
    }
}
