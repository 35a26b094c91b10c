//! Decides which services a deployment on GitHub or GitLab belongs to, and whether it counts.

use serde_json::{Value, json};

use super::HookError;
use crate::config::{Config, ServiceConfig};
use crate::intake::MAX_URL_BYTES;
use crate::model::{Globs, Time};

/// A deployment whose rollout has begun. It is not masked yet, so never store or log it.
pub struct Rollout {
    /// A text that is the same in every call about this deployment, and in no other.
    pub key: String,
    /// The repository's whole path, such as `acme/billing`.
    pub repository: String,
    pub environment: String,
    /// Whether GitHub or GitLab says that the environment is production.
    pub is_marked_production: bool,
    pub commit: String,
    pub began_at: Time,
    /// The pages about the deployment, best first.
    pub links: Vec<String>,
}

impl Rollout {
    /// One event for each service that this deploys, in the format of `POST /v1/events`.
    pub fn deploy_events(&self, config: &Config) -> Result<Vec<Value>, HookError> {
        // A link that an event may not have is left out, because the deploy matters more than its link.
        let is_usable = |link: &&String| {
            link.len() <= MAX_URL_BYTES && (link.starts_with("https://") || link.starts_with("http://"))
        };
        let url = self.links.iter().find(is_usable);
        let event = |service| json!({ "type": "deploy", "service": service, "version": self.commit, "at": self.began_at, "url": url });
        Ok(self.deployed_services(config)?.into_iter().map(event).collect())
    }

    fn deployed_services<'a>(&'a self, config: &'a Config) -> Result<Vec<&'a str>, HookError> {
        let mut services = self.services_of_repository(config)?;
        services.retain(|name| {
            let own_environments = config.services.get(*name).map(|service| &service.environments);
            match own_environments {
                Some(environments) if !environments.is_empty() => matches_in_any_case(environments, &self.environment),
                _ => self.is_in_watched_environment(config),
            }
        });
        if services.is_empty() {
            return Err(HookError::Ignored(format!(
                "the environment {:?} does not count for {}: if it should, add it to `environments` in the config",
                self.environment, self.repository
            )));
        }
        Ok(services)
    }

    /// The services that name the repository. If none does, the service is named after the repository.
    fn services_of_repository<'a>(&'a self, config: &'a Config) -> Result<Vec<&'a str>, HookError> {
        let names_it = |service: &ServiceConfig| matches_in_any_case(&service.repository, &self.repository);
        let named: Vec<&str> =
            config.services.iter().filter(|(_, service)| names_it(service)).map(|(name, _)| name.as_str()).collect();
        if !named.is_empty() {
            return Ok(named);
        }
        let repository = &self.repository;
        let short_name = repository.rsplit('/').next().unwrap_or(repository);
        match config.services.iter().find(|(name, _)| name.eq_ignore_ascii_case(short_name)) {
            Some((name, service)) if service.repository.is_empty() => Ok(vec![name.as_str()]),
            Some((name, _)) => Err(HookError::Ignored(format!("services.{name}.repository is not {repository}"))),
            None if config.deploys.only_listed_services => {
                Err(HookError::Ignored(format!("no [services.NAME] table has the repository {repository}")))
            }
            None => Ok(vec![short_name]),
        }
    }

    fn is_in_watched_environment(&self, config: &Config) -> bool {
        let environments = &config.deploys.environments;
        if !environments.is_empty() {
            return matches_in_any_case(environments, &self.environment);
        }
        let first_word = self.environment.split(|c: char| !c.is_alphabetic()).next().unwrap_or_default();
        self.is_marked_production || matches!(first_word.to_lowercase().as_str(), "production" | "prod")
    }
}

/// Case is ignored, because tools differ in how they write a name: `Production` and `production` are both common.
fn matches_in_any_case(patterns: &Globs, name: &str) -> bool {
    patterns.map_text(str::to_lowercase).matches(&name.to_lowercase())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rollout(repository: &str, environment: &str) -> Rollout {
        Rollout {
            key: "1".into(),
            repository: repository.into(),
            environment: environment.into(),
            is_marked_production: false,
            commit: "4f2a91c".into(),
            began_at: Time::EPOCH,
            links: Vec::new(),
        }
    }

    /// The services that are deployed, separated by spaces. It is empty if the rollout is ignored.
    fn services(rollout: &Rollout, config: &Value) -> String {
        let config: Config = serde_json::from_value(config.clone()).unwrap();
        rollout.deployed_services(&config).unwrap_or_default().join(" ")
    }

    #[test]
    fn only_production_counts_by_default() {
        for environment in ["production", "Production", "prod", "prod-eu", "production/us", "prod2"] {
            assert_eq!(services(&rollout("acme/shop", environment), &json!({})), "shop", "{environment}");
        }
        for environment in ["staging", "pre-production", "product-demo", "review/prod", "github-pages", ""] {
            assert_eq!(services(&rollout("acme/shop", environment), &json!({})), "", "{environment}");
        }
    }

    #[test]
    fn listed_environments_replace_the_default() {
        let marked = Rollout { is_marked_production: true, ..rollout("acme/shop", "live") };
        assert_eq!(services(&marked, &json!({})), "shop");
        let staging_only = json!({"deploys": {"environments": "staging*"}});
        assert_eq!(services(&marked, &staging_only), "");
        assert_eq!(services(&rollout("acme/shop", "Staging-2"), &staging_only), "shop");
    }

    #[test]
    fn a_repository_maps_to_its_services() {
        let mut config = json!({"services": {
            "mail": {"queues": "mail"},
            "billing": {"queues": "billing", "repository": "acme/mono"},
            "orders": {"queues": "orders", "repository": "acme/mono", "environments": ["production", "orders-live"]},
        }});
        let cases = [
            ("acme/team/Mail", "production", "mail"),
            ("Acme/Mono", "production", "billing orders"),
            ("acme/mono", "orders-live", "orders"),
            ("other/billing", "production", ""),
            ("acme/site", "production", "site"),
        ];
        for (repository, environment, expected) in cases {
            assert_eq!(services(&rollout(repository, environment), &config), expected, "{repository} {environment}");
        }
        config["deploys"] = json!({"only_listed_services": true});
        assert_eq!(services(&rollout("acme/site", "production"), &config), "");
        assert_eq!(services(&rollout("acme/mail", "production"), &config), "mail");
    }

    #[test]
    fn a_link_that_is_not_usable_gives_way_to_the_next() {
        let links = ["", "ftp://logs.example.com", "https://ci.example.com/7"].map(String::from).to_vec();
        let events = Rollout { links, ..rollout("acme/shop", "prod") }.deploy_events(&Config::default()).unwrap();
        assert_eq!(events[0]["url"], "https://ci.example.com/7");
    }
}
