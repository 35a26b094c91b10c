//! Finds AWS credentials and signs requests with them. SQS, CloudWatch and Amazon MSK all use this one signer.

use std::time::Duration;

use axum::body::Bytes;
use reqsign::aws::{
    Credential, DefaultCredentialProvider, PayloadChecksumMode, PayloadHash, RequestSigner, StaticCredentialProvider,
};
use reqsign::time::Timestamp;
use reqsign::{Context, HttpSend, ProvideCredential, RustCryptoProvider, SignRequest, Signer};
use tokio::time::timeout;

use super::{Endpoint, SourceError};
use crate::model::Time;
use crate::net;

/// How long the search for credentials may take. It may try several services in turn, or run the user's program.
const CREDENTIALS_TIMEOUT: Duration = Duration::from_secs(30);
/// How long one of those services may take. Outside EC2, a call to the instance metadata service often hangs.
const SERVICE_TIMEOUT: Duration = Duration::from_secs(10);

/// The name of an AWS region, such as `eu-west-1`.
#[derive(Clone, Debug, PartialEq)]
pub struct Region(String);

/// Signs requests for one region. It keeps its credentials, and renews them shortly before they expire.
pub struct AwsSigner {
    region: Region,
    context: Context,
    /// Only its cache of credentials is used, because one cache serves several services.
    credentials: Signer<Credential>,
}

/// A URL that carries its own signature.
pub struct PresignedUrl {
    pub url: String,
    pub expires_at: Time,
}

impl Region {
    /// Returns `None` if the text does not have the form of a region. New regions need no change here.
    pub fn parse(text: &str) -> Option<Self> {
        let (words, number) = text.rsplit_once('-')?;
        let is_word = |word: &str| !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_lowercase());
        let is_region = words.contains('-') && words.split('-').all(is_word) && number.parse::<u8>().is_ok();
        is_region.then(|| Self(text.to_owned()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The public address of a service in this region.
    pub fn address_of(&self, service: &str) -> String {
        let domain = match self.0.split('-').next() {
            Some("cn") => "amazonaws.com.cn",
            Some("eusc") => "amazonaws.eu",
            _ => "amazonaws.com",
        };
        format!("https://{service}.{}.{domain}/", self.0)
    }
}

impl AwsSigner {
    /// Uses the endpoint's user and password as an access key. Without them it searches where AWS's own tools do.
    /// A `profile` takes the place of the keys in the environment and of `AWS_PROFILE`.
    pub fn new(region: &Region, endpoint: &Endpoint, profile: Option<&str>) -> Result<Self, SourceError> {
        match (&endpoint.username, &endpoint.password) {
            (Some(key_id), Some(secret)) => Ok(Self::with_key(region, key_id, secret.expose(), None)),
            (None, None) => {
                let mut chain = DefaultCredentialProvider::builder();
                if let Some(profile) = profile {
                    // The machine's own role must not stand in for a profile that is missing or broken.
                    chain = chain.with_profile(profile).no_env().no_ecs().no_imds();
                }
                Ok(Self::with_provider(region, system_context()?, chain.build()))
            }
            _ => {
                let problem = "an AWS access key needs both its id as the user and its secret as the password";
                Err(SourceError::Config(problem.into()))
            }
        }
    }

    /// A signer that uses this key, and looks for no other.
    pub fn with_key(region: &Region, key_id: &str, secret: &str, session_token: Option<&str>) -> Self {
        let mut key = StaticCredentialProvider::new(key_id, secret);
        if let Some(token) = session_token {
            key = key.with_session_token(token);
        }
        Self::with_provider(region, Context::new().with_crypto(RustCryptoProvider::new()), key)
    }

    fn with_provider(
        region: &Region,
        context: Context,
        provider: impl ProvideCredential<Credential = Credential>,
    ) -> Self {
        let credentials = Signer::new(context.clone(), provider, RequestSigner::new("", region.as_str()));
        Self { region: region.clone(), context, credentials }
    }

    /// Adds the headers that sign a request with this body.
    pub async fn sign(
        &self,
        service: &str,
        request: &mut http::request::Parts,
        body: &[u8],
    ) -> Result<(), SourceError> {
        let credential = self.credential().await?;
        self.sign_at(Time::now(), service, &credential, request, body, None).await
    }

    /// Signs a GET of `url` in its query, as of `now`. It is valid for `lifetime`, or until the credentials expire.
    pub async fn presign(
        &self,
        service: &str,
        url: &str,
        lifetime: Duration,
        now: Time,
    ) -> Result<PresignedUrl, SourceError> {
        let credential = self.credential().await?;
        let (mut request, ()) = http::Request::get(url).body(()).map_err(cannot_sign)?.into_parts();
        self.sign_at(now, service, &credential, &mut request, b"", Some(lifetime)).await?;
        let credential_end = credential.expires_in.map_or(Time::MAX, |end| Time::from_millis(end.as_second() * 1000));
        Ok(PresignedUrl { url: request.uri.to_string(), expires_at: credential_end.min(now + lifetime.into()) })
    }

    /// Signs in the query if there is a `lifetime`, and else in the headers.
    async fn sign_at(
        &self,
        now: Time,
        service: &str,
        credential: &Credential,
        request: &mut http::request::Parts,
        body: &[u8],
        lifetime: Option<Duration>,
    ) -> Result<(), SourceError> {
        // Without the hash, reqsign leaves the body unsigned, which only S3 accepts.
        let hash = self.context.crypto_provider().and_then(|crypto| reqsign::hash::hex_sha256(crypto, body));
        request.extensions.insert(hash.and_then(PayloadHash::new).map_err(cannot_sign)?);
        let signer = RequestSigner::new(service, self.region.as_str())
            .with_payload_checksum_mode(PayloadChecksumMode::NoHeader)
            .with_time(Timestamp::from_millisecond(now.millis()).map_err(cannot_sign)?);
        signer.sign_request(&self.context, request, Some(credential), lifetime).await.map_err(cannot_sign)
    }

    async fn credential(&self) -> Result<Credential, SourceError> {
        let reason = match timeout(CREDENTIALS_TIMEOUT, self.credentials.credential_for(None)).await {
            Ok(Ok(credential)) => return Ok(credential),
            Ok(Err(error)) => error.to_string(),
            Err(_) => "the search took too long".into(),
        };
        Err(SourceError::Denied(format!(
            "found no AWS credentials ({reason}): set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, \
             choose a profile, or give dlqd an IAM role"
        )))
    }
}

fn cannot_sign(error: impl std::fmt::Display) -> SourceError {
    SourceError::Config(format!("cannot sign a request to AWS: {error}"))
}

/// Gives the search for credentials the environment, the files, and dlqd's HTTP client.
fn system_context() -> Result<Context, SourceError> {
    // reqsign builds an HTTPS client of its own, and panics where that fails.
    net::client_for("https://amazonaws.com").build().map_err(|error| {
        SourceError::Config(format!("cannot load the system's certificates: {}", net::describe(error)))
    })?;
    Ok(reqsign::default_context().with_http_send(CredentialServices))
}

/// Calls the services that hand out credentials, with a timeout and without following redirects.
#[derive(Debug)]
struct CredentialServices;

impl HttpSend for CredentialServices {
    async fn http_send(&self, request: http::Request<Bytes>) -> reqsign::Result<http::Response<Bytes>> {
        let failed = |error| reqsign::Error::unexpected(net::describe(error));
        let client = net::client_for(&request.uri().to_string()).timeout(SERVICE_TIMEOUT).build().map_err(failed)?;
        let reply = client.execute(request.try_into().map_err(failed)?).await.map_err(failed)?;
        let mut response = http::Response::new(Bytes::new());
        *response.status_mut() = reply.status();
        *response.headers_mut() = reply.headers().clone();
        *response.body_mut() = reply.bytes().await.map_err(failed)?;
        Ok(response)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_region_gives_the_address_in_its_partition() {
        let address = |region| Region::parse(region).map(|region| region.address_of("sqs"));
        assert_eq!(address("us-gov-west-1").unwrap(), "https://sqs.us-gov-west-1.amazonaws.com/");
        assert_eq!(address("cn-north-1").unwrap(), "https://sqs.cn-north-1.amazonaws.com.cn/");
        for other in ["localhost", "sqs.us-east-1.amazonaws.com", "example.com/a-b-1", "us-east", "queue-1"] {
            assert_eq!(address(other), None, "{other}");
        }
    }
}
