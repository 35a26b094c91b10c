//! Signs in to Kafka with a token (SASL OAUTHBEARER). The token comes from an OIDC issuer, or is signed for Amazon MSK.
//!
//! librdkafka can call an issuer only when it is built with curl, so dlqd gets the tokens itself.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use rdkafka::ClientContext;
use rdkafka::client::Client;
use serde_json::Value;
use tokio::runtime;
use url::form_urlencoded;

use super::config::KafkaConfig;
use super::native;
use crate::model::{Secret, Span, Time, clip, printable};
use crate::net;
use crate::sources::aws::{AwsSigner, Region};
use crate::sources::{Endpoint, SourceError};

/// How long the issuer may take. The client reads no record meanwhile.
const ISSUER_TIMEOUT: Duration = Duration::from_secs(10);
/// The lifetime of a token whose issuer states none. A longer one could outlast the real one.
const ASSUMED_LIFETIME: Span = Span::from_mins(1);
/// The lifetime of a token for MSK. It is what AWS's own signers use.
const MSK_LIFETIME: Duration = Duration::from_mins(15);
/// The pause after a failed renewal. The old token still works meanwhile.
const RETRY_PAUSE: Span = Span::from_secs(5);
/// The longest error code of an issuer that is shown.
const MAX_CODE_BYTES: usize = 60;

/// Where the tokens of one user come from.
pub struct TokenSource {
    issuer: TokenIssuer,
    /// The client's id and secret, or an AWS access key.
    endpoint: Endpoint,
    extensions: BTreeMap<String, String>,
    /// librdkafka's clients run on threads of their own, but a token is fetched on this runtime.
    runtime: runtime::Handle,
}

enum TokenIssuer {
    Oidc { url: String, scope: Option<String>, audience: Option<String> },
    Msk { region: Region, profile: Option<String> },
}

struct BearerToken {
    text: Secret,
    expires_at: Time,
}

/// Keeps one librdkafka client supplied with a valid token. It does nothing for a client that needs none.
pub struct TokenRenewal {
    source: Option<Arc<TokenSource>>,
    due_at: Cell<Time>,
}

impl TokenSource {
    /// Returns `None` if the config does not sign in with a token. The config must have passed `check`.
    pub fn new(config: &KafkaConfig, endpoint: &Endpoint) -> Option<Self> {
        let issuer = match &config.token_url {
            Some(url) => {
                TokenIssuer::Oidc { url: url.clone(), scope: config.scope.clone(), audience: config.audience.clone() }
            }
            None => TokenIssuer::Msk {
                region: Region::parse(config.aws_region.as_ref()?)?,
                profile: config.aws_profile.clone(),
            },
        };
        let extensions = config.extensions.clone();
        Some(Self { issuer, endpoint: endpoint.clone(), extensions, runtime: runtime::Handle::current() })
    }

    async fn fetch(&self) -> Result<BearerToken, SourceError> {
        match &self.issuer {
            TokenIssuer::Oidc { url, scope, audience } => {
                let mut form = vec![("grant_type", "client_credentials")];
                form.extend(scope.as_deref().map(|scope| ("scope", scope)));
                form.extend(audience.as_deref().map(|audience| ("audience", audience)));
                ask_issuer(url, &form, &self.endpoint).await
            }
            TokenIssuer::Msk { region, profile } => {
                let signer = AwsSigner::new(region, &self.endpoint, profile.as_deref())?;
                msk_token(&signer, region, Time::now()).await
            }
        }
    }
}

/// Checks that the settings for signing in fit together.
pub fn check(config: &KafkaConfig, endpoint: &Endpoint) -> Result<(), &'static str> {
    let is_oidc = config.token_url.is_some();
    let is_msk = config.aws_region.is_some();
    let is_http = |url: &String| url::Url::parse(url).is_ok_and(|url| matches!(url.scheme(), "http" | "https"));
    let mechanism = ["sasl.mechanism", "sasl.mechanisms"].iter().find_map(|key| config.properties.get(*key));
    if is_oidc && is_msk {
        Err("set token_url or aws_region, and not both")
    } else if !is_oidc && (config.scope.is_some() || config.audience.is_some() || !config.extensions.is_empty()) {
        Err("scope, audience and extensions need token_url")
    } else if !is_msk && config.aws_profile.is_some() {
        Err("aws_profile needs aws_region")
    } else if !config.token_url.iter().all(is_http) {
        Err("token_url must start with https:// or http://")
    } else if is_oidc && (endpoint.username.is_none() || endpoint.password.is_none()) {
        Err("token_url needs the client's id as the user, and its secret as the password")
    } else if config.aws_region.as_ref().is_some_and(|region| Region::parse(region).is_none()) {
        Err("aws_region must be a region, such as eu-west-1")
    } else if is_msk && endpoint.scheme != "kafkas" {
        Err("MSK's IAM needs TLS: use kafkas://")
    } else if (is_oidc || is_msk) && mechanism.is_some_and(|name| !name.expose().eq_ignore_ascii_case("OAUTHBEARER")) {
        Err("with token_url or aws_region, the mechanism is OAUTHBEARER: remove sasl.mechanism")
    } else {
        Ok(())
    }
}

/// Gets a token by OAuth's client credentials grant.
async fn ask_issuer(url: &str, form: &[(&str, &str)], client: &Endpoint) -> Result<BearerToken, SourceError> {
    let unavailable = |reason: String| SourceError::Unavailable(format!("cannot get a token from token_url: {reason}"));
    let failed = |error| unavailable(net::describe(error));
    // OAuth wants the id and the secret encoded as in a form, before they go into the header.
    let encode = |text: &str| form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>();
    let id = encode(client.username.as_deref().unwrap_or_default());
    let secret = client.password.as_ref().map(|secret| encode(secret.expose()));
    let body = form_urlencoded::Serializer::new(String::new()).extend_pairs(form).finish();
    let http = net::client_for(url).timeout(ISSUER_TIMEOUT).build().map_err(failed)?;
    let request = http.post(url).basic_auth(id, secret).header("content-type", "application/x-www-form-urlencoded");

    let asked_at = Time::now();
    let reply = request.body(body).send().await.map_err(failed)?;
    let status = reply.status();
    let answer: Value = reply.json().await.unwrap_or_default();
    if matches!(status.as_u16(), 400 | 401 | 403) {
        // The description is left out, because some issuers quote the request in it.
        let code = printable(clip(answer["error"].as_str().unwrap_or(status.as_str()), MAX_CODE_BYTES));
        return Err(SourceError::Denied(format!("the issuer at token_url refused the client: {code}")));
    }
    let Some(text) = answer["access_token"].as_str() else {
        return Err(unavailable(format!("its answer ({status}) has no access_token")));
    };
    // Some issuers write the number as a text.
    let seconds = answer["expires_in"].to_string().trim_matches('"').parse::<u32>();
    let lifetime = seconds.map_or(ASSUMED_LIFETIME, |seconds| Span::from_secs(seconds.into()));
    Ok(BearerToken { text: text.into(), expires_at: asked_at + lifetime })
}

/// A token for MSK is a signed URL, in Base64. Only the broker reads it, and dlqd sends nothing to that URL.
async fn msk_token(signer: &AwsSigner, region: &Region, now: Time) -> Result<BearerToken, SourceError> {
    let url = format!("https://kafka.{}.amazonaws.com/?Action=kafka-cluster%3AConnect", region.as_str());
    let signed = signer.presign("kafka-cluster", &url, MSK_LIFETIME, now).await?;
    let text = URL_SAFE_NO_PAD.encode(format!("{}&User-Agent=dlqd%2F{}", signed.url, env!("CARGO_PKG_VERSION")));
    Ok(BearerToken { text: text.as_str().into(), expires_at: signed.expires_at })
}

impl TokenRenewal {
    /// Gives a new client its first token. It blocks, and fails with the reason why there is none.
    pub fn start(source: Option<Arc<TokenSource>>, client: &Client<impl ClientContext>) -> Result<Self, SourceError> {
        let renewal = Self { source, due_at: Cell::new(Time::MAX) };
        renewal.renew(client)?;
        Ok(renewal)
    }

    /// Call it whenever the client is polled. It blocks while it gets a token.
    pub fn renew_if_due(&self, client: &Client<impl ClientContext>) {
        if self.source.is_some()
            && Time::now() >= self.due_at.get()
            && let Err(error) = self.renew(client)
        {
            tracing::warn!("cannot renew the token for Kafka, and will keep trying: {error}");
            self.due_at.set(Time::now() + RETRY_PAUSE);
        }
    }

    fn renew(&self, client: &Client<impl ClientContext>) -> Result<(), SourceError> {
        let Some(source) = &self.source else { return Ok(()) };
        let token = source.runtime.block_on(source.fetch())?;
        // librdkafka's own message could quote the token.
        if !native::set_token(client, token.text.expose(), token.expires_at, &source.extensions) {
            let problem = "the Kafka client refused the token: it has expired, or it or an extension is malformed";
            return Err(SourceError::Config(problem.into()));
        }
        // Renewing halfway leaves time for an issuer that is down, and for a client that is seldom polled.
        let now = Time::now();
        self.due_at.set(now + Span::from_millis((token.expires_at - now).millis() / 2));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The URL in a token, with its parameters in order. Each signer names itself, and that is not signed.
    fn signed_parts(token: &str) -> (String, BTreeMap<String, String>) {
        let url = url::Url::parse(str::from_utf8(&URL_SAFE_NO_PAD.decode(token).unwrap()).unwrap()).unwrap();
        let mut parameters: BTreeMap<_, _> = url.query_pairs().into_owned().collect();
        assert!(parameters.remove("User-Agent").is_some());
        (url[..url::Position::AfterPath].to_owned(), parameters)
    }

    #[tokio::test]
    async fn the_token_for_msk_is_the_one_that_awss_own_signer_makes() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/kafka/msk_tokens.json");
        let cases: Vec<BTreeMap<String, String>> = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
        assert!(!cases.is_empty());
        for case in cases {
            let region = Region::parse(&case["region"]).unwrap();
            let session_token = case.get("session_token").map(String::as_str);
            let signer = AwsSigner::with_key(&region, &case["key_id"], &case["secret"], session_token);
            let now = case["signed_at"].parse().unwrap();
            let token = msk_token(&signer, &region, now).await.unwrap();
            assert_eq!(signed_parts(token.text.expose()), signed_parts(&case["token"]));
            assert_eq!(token.expires_at, now + Span::from_mins(15));
        }
    }
}
