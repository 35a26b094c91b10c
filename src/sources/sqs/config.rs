//! The settings of an SQS source, from its URL and from its `sqs` table.

use serde::Deserialize;

use crate::model::{Globs, Span};
use crate::sources::aws::Region;
use crate::sources::{SourceConfig, SourceError, TlsConfig};

/// The shortest `poll`. AWS charges for each call, and its counts do not change faster than this.
const MIN_POLL: Span = Span::from_millis(100);
/// The longest `hold`. After a crash, dead letters stay hidden for that long.
const MAX_HOLD: Span = Span::from_hours(1);

/// The `[sources.NAME.sqs]` table. Each key is also an option of the URL.
#[derive(Clone, Debug, PartialEq, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SqsConfig {
    /// The address of an emulator or of a VPC endpoint, in place of the region's public address.
    pub endpoint: Option<String>,
    /// The address of CloudWatch. If `endpoint` is set and this is not, dlqd asks `endpoint`.
    pub cloudwatch_endpoint: Option<String>,
    /// The profile in AWS's config files from which to take the credentials.
    pub profile: Option<String>,
    /// The profile for replays, so that the one for watching needs no permission to receive.
    pub replay_profile: Option<String>,
    /// Look only at the queues whose names start with this.
    pub prefix: Option<String>,
    /// More dead letter queues, which have no usual name and to which no redrive policy points.
    pub queues: Globs,
    /// How often to read the depth of each dead letter queue. New queues are found after 30 polls.
    pub poll: Span,
    /// How long SQS's approximate counts may lag. A replay must also stay away for this long to count as a success.
    pub settle: Span,
    /// How long a message that dlqd has received stays hidden if dlqd dies. A deep queue gets more time.
    pub hold: Span,
}

impl Default for SqsConfig {
    fn default() -> Self {
        Self {
            endpoint: None,
            cloudwatch_endpoint: None,
            profile: None,
            replay_profile: None,
            prefix: None,
            queues: Globs::default(),
            poll: Span::from_secs(10),
            settle: Span::from_mins(1),
            hold: Span::from_mins(1),
        }
    }
}

/// The checked settings of a source.
pub struct SqsSettings {
    /// The source's config, with the URL's options moved into its `sqs` table.
    pub source: SourceConfig,
    pub region: Region,
}

impl SqsSettings {
    pub fn new(source: &SourceConfig) -> Result<Self, SourceError> {
        let wrong = |problem: &str| SourceError::Config(problem.into());
        let endpoint = source.endpoint()?;
        let region = match &endpoint.hosts[..] {
            [(host, None)] if endpoint.path.is_empty() => Region::parse(host),
            _ => None,
        };
        let region = region.ok_or_else(|| {
            wrong("an SQS URL names only a region, as in sqs://eu-west-1: for an emulator, add ?endpoint=http://HOST:PORT")
        })?;
        if endpoint.tls != TlsConfig::default() {
            return Err(wrong("SQS uses the system's certificates: to trust others, set SSL_CERT_FILE"));
        }
        let mut source = source.clone();
        for (key, value) in endpoint.options() {
            source.sqs.set_option(key, value)?;
        }
        source.sqs.check().map_err(SourceError::Config)?;
        Ok(Self { source, region })
    }

    pub fn sqs_address(&self) -> String {
        self.source.sqs.endpoint.clone().unwrap_or_else(|| self.region.address_of("sqs"))
    }

    /// With an emulator this is the emulator too, so that nothing is sent to AWS.
    pub fn cloudwatch_address(&self) -> String {
        let config = &self.source.sqs;
        let configured = config.cloudwatch_endpoint.as_ref().or(config.endpoint.as_ref());
        configured.cloned().unwrap_or_else(|| self.region.address_of("monitoring"))
    }
}

impl SqsConfig {
    fn set_option(&mut self, key: &str, value: &str) -> Result<(), SourceError> {
        let span = || value.parse().map_err(|error| SourceError::Config(format!("the URL option {key}: {error}")));
        let text = Some(value.to_owned());
        match key {
            "endpoint" => self.endpoint = text,
            "cloudwatch_endpoint" => self.cloudwatch_endpoint = text,
            "profile" => self.profile = text,
            "replay_profile" => self.replay_profile = text,
            "prefix" => self.prefix = text,
            "queues" => self.queues = Globs::new(value.split(',')),
            "poll" => self.poll = span()?,
            "settle" => self.settle = span()?,
            "hold" => self.hold = span()?,
            _ => {
                return Err(SourceError::Config(format!(
                    "unknown URL option {key}: use endpoint, cloudwatch_endpoint, profile, replay_profile, prefix, \
                     queues, poll, settle, hold or replay"
                )));
            }
        }
        Ok(())
    }

    fn check(&self) -> Result<(), String> {
        for (key, address) in [("endpoint", &self.endpoint), ("cloudwatch_endpoint", &self.cloudwatch_endpoint)] {
            if address.as_deref().is_some_and(|address| !is_plain_http(address)) {
                return Err(format!("{key} must start with http:// or https://, and have no user, password or query"));
            }
        }
        if self.poll < MIN_POLL {
            return Err(format!("poll must be at least {MIN_POLL}"));
        }
        if !(Span::from_secs(1)..=MAX_HOLD).contains(&self.hold) {
            return Err(format!("hold must be from 1s to {MAX_HOLD}"));
        }
        Ok(())
    }
}

/// Whether the address is one that dlqd can call, and can show in an error without giving away a secret.
fn is_plain_http(address: &str) -> bool {
    url::Url::parse(address).is_ok_and(|url| {
        matches!(url.scheme(), "http" | "https") && !url.authority().contains('@') && url.query().is_none()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(url: &str) -> Result<SqsSettings, String> {
        SqsSettings::new(&SourceConfig::from_url(url)).map_err(|error| error.to_string())
    }

    #[test]
    fn with_an_emulator_no_address_is_at_aws() {
        let emulated = settings("sqs://eu-west-1?endpoint=http://127.0.0.1:9324").unwrap();
        assert_eq!([emulated.sqs_address(), emulated.cloudwatch_address()], ["http://127.0.0.1:9324"; 2]);
        let real = settings("sqs://eu-west-1").unwrap();
        assert_eq!(real.cloudwatch_address(), "https://monitoring.eu-west-1.amazonaws.com/");
    }

    #[test]
    fn a_mistake_is_named_without_a_secret() {
        for (url, named) in [
            ("sqs://localhost:9324", "?endpoint="),
            ("sqs://sqs.eu-west-1.amazonaws.com/123456789012/orders", "only a region"),
            ("sqs://eu-west-1?endpoint=localhost:9324", "http://"),
            ("sqs://eu-west-1?endpoint=http://me:hunter2@host", "no user"),
            ("sqs://eu-west-1?secret=hunter2", "unknown URL option secret"),
            ("sqs://eu-west-1?poll=0s", "at least"),
            ("sqs://eu-west-1?hold=13h", "hold must be"),
        ] {
            let error = settings(url).err().unwrap();
            assert!(error.contains(named) && !error.contains("hunter2"), "{error}");
        }
    }
}
