//! Signs people in with an OpenID Connect provider, by the authorization code flow with PKCE.
//!
//! The provider is asked for its addresses and keys at each sign-in. So its keys can rotate at any time, and nothing
//! but signing in depends on its being up.

use std::collections::BTreeMap;
use std::error::Error;

use axum::http::StatusCode;
use futures_util::future::BoxFuture;
use openidconnect::core::{
    CoreAuthenticationFlow, CoreClient, CoreClientAuthMethod, CoreGenderClaim, CoreJweContentEncryptionAlgorithm,
    CoreJwsSigningAlgorithm,
};
use openidconnect::{
    AccessToken, AdditionalClaims, AsyncHttpClient, AuthType, AuthorizationCode, ClientId, ClientSecret, CsrfToken,
    EndpointMaybeSet, EndpointNotSet, EndpointSet, HttpRequest, HttpResponse, IdToken, IssuerUrl, LogoutRequest, Nonce,
    OAuth2TokenResponse, PkceCodeChallenge, PkceCodeVerifier, ProviderMetadataWithLogout, RedirectUrl, Scope,
    SubjectIdentifier, TokenResponse, UserInfoClaims,
};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use url::Url;

use crate::config::OidcConfig;
use crate::http::ApiError;
use crate::model::{clip, printable};
use crate::net;

const MAX_NAME_BYTES: usize = 200;

type DiscoveredClient =
    CoreClient<EndpointSet, EndpointNotSet, EndpointNotSet, EndpointNotSet, EndpointMaybeSet, EndpointMaybeSet>;
type IdTokenWithGroups =
    IdToken<OtherClaims, CoreGenderClaim, CoreJweContentEncryptionAlgorithm, CoreJwsSigningAlgorithm>;

/// Someone who has signed in with the provider.
pub struct Person {
    /// Their email address, or else their user name, or else the provider's id for them.
    pub name: String,
    pub groups: Vec<String>,
}

/// The secrets of a sign-in that has begun. The browser keeps them in a cookie, which ties the sign-in to it.
#[derive(Serialize, Deserialize)]
pub struct PendingSignIn {
    pub state: String,
    nonce: Nonce,
    verifier: PkceCodeVerifier,
}

/// A provider that has just told its addresses and keys.
pub struct Provider<'a> {
    config: &'a OidcConfig,
    http: ProviderConnection,
    client: DiscoveredClient,
    /// The page on which people sign out of the provider itself, if it has one.
    pub sign_out_url: Option<Url>,
}

/// The claims that the standard does not define. The groups are among them.
#[derive(Debug, Serialize, Deserialize)]
struct OtherClaims {
    #[serde(flatten)]
    claims: BTreeMap<String, Value>,
}

impl AdditionalClaims for OtherClaims {}

impl<'a> Provider<'a> {
    /// Asks the provider for its addresses and keys. It will send browsers back to `callback_url`.
    pub async fn discover(config: &'a OidcConfig, callback_url: String) -> Result<Self, ApiError> {
        let http = ProviderConnection(config.client().map_err(ApiError::internal)?);
        let issuer = IssuerUrl::new(config.issuer.clone()).map_err(ApiError::internal)?;
        let metadata = ProviderMetadataWithLogout::discover_async(issuer, &http).await;
        let metadata = metadata.map_err(|error| provider_failed("dlqd cannot use the identity provider", &error))?;

        let client_id = ClientId::new(config.client_id.clone());
        let sign_out_url = metadata.additional_metadata().end_session_endpoint.clone();
        let sign_out_url =
            sign_out_url.map(|url| LogoutRequest::from(url).set_client_id(client_id.clone()).http_get_url());
        let methods = metadata.token_endpoint_auth_methods_supported();
        let takes_basic_auth = methods.is_none_or(|methods| methods.contains(&CoreClientAuthMethod::ClientSecretBasic));
        let secret = config.client_secret.as_ref().map(|secret| ClientSecret::new(secret.expose().into()));
        let client = CoreClient::from_provider_metadata(metadata, client_id, secret)
            .set_auth_type(if takes_basic_auth { AuthType::BasicAuth } else { AuthType::RequestBody })
            .set_redirect_uri(RedirectUrl::new(callback_url).map_err(ApiError::internal)?);
        Ok(Self { config, http, client, sign_out_url })
    }

    /// Begins a sign-in, and returns the provider's page to send the browser to.
    pub fn begin(&self) -> (Url, PendingSignIn) {
        let (challenge, verifier) = PkceCodeChallenge::new_random_sha256();
        let scopes = self.config.scopes.iter().filter(|scope| *scope != "openid");
        let (url, state, nonce) = self
            .client
            .authorize_url(CoreAuthenticationFlow::AuthorizationCode, CsrfToken::new_random, Nonce::new_random)
            .add_scopes(scopes.cloned().map(Scope::new))
            .set_pkce_challenge(challenge)
            .url();
        (url, PendingSignIn { state: state.into_secret(), nonce, verifier })
    }

    /// Trades the code that the browser brought back for an ID token, and checks that token.
    pub async fn finish(&self, code: String, pending: PendingSignIn) -> Result<Person, ApiError> {
        let not_confirmed =
            |error: &dyn Error| provider_failed("the identity provider did not confirm the sign-in", error);
        let invalid = |error: &dyn Error| {
            ApiError::forbidden(format!("the provider's ID token is not valid: {}", with_causes(error)))
        };
        let request = self.client.exchange_code(AuthorizationCode::new(code)).map_err(|error| not_confirmed(&error))?;
        let tokens = request.set_pkce_verifier(pending.verifier).request_async(&self.http).await;
        let tokens = tokens.map_err(|error| not_confirmed(&error))?;
        let id_token = tokens.id_token().ok_or_else(|| ApiError::forbidden("the provider sent no ID token"))?;
        let id_token: IdTokenWithGroups = id_token.to_string().parse().map_err(|error| invalid(&error))?;

        // Some providers name further audiences, such as the project that the client belongs to.
        let verifier = self.client.id_token_verifier().set_other_audience_verifier_fn(|_| true);
        let claims = id_token.claims(&verifier, &pending.nonce).map_err(|error| invalid(&error))?;
        if claims.authorized_party().is_some_and(|party| party != self.client.client_id()) {
            return Err(ApiError::forbidden("the provider's ID token is not valid: it was issued to another client"));
        }
        let email = claims.email().filter(|_| claims.email_verified() != Some(false));
        let mut name = email.map(|it| it.to_string()).or_else(|| claims.preferred_username().map(|it| it.to_string()));
        let mut groups = claims.additional_claims().groups(&self.config.groups_claim);
        if (name.is_none() || groups.is_none())
            && let Some(info) = self.user_info(tokens.access_token(), claims.subject(), groups.is_none()).await?
        {
            let email = info.email().filter(|_| info.email_verified() != Some(false));
            name = name.or(email.map(|it| it.to_string())).or(info.preferred_username().map(|it| it.to_string()));
            groups = groups.or_else(|| info.additional_claims().groups(&self.config.groups_claim));
        }
        let name = name.unwrap_or_else(|| claims.subject().to_string());
        Ok(Person { name: printable(clip(&name, MAX_NAME_BYTES)).into(), groups: groups.unwrap_or_default() })
    }

    /// Asks for the claims that some providers leave out of the ID token. A failure is an error only if `is_needed`.
    async fn user_info(
        &self,
        token: &AccessToken,
        subject: &SubjectIdentifier,
        is_needed: bool,
    ) -> Result<Option<UserInfoClaims<OtherClaims, CoreGenderClaim>>, ApiError> {
        let Ok(request) = self.client.user_info(token.clone(), Some(subject.clone())) else { return Ok(None) };
        match request.request_async(&self.http).await {
            Ok(info) => Ok(Some(info)),
            Err(error) if is_needed => Err(provider_failed("the identity provider did not tell your groups", &error)),
            Err(_) => Ok(None),
        }
    }
}

impl OtherClaims {
    /// The names in a claim. A claim whose own name has dots, as Auth0's do, goes before a path into an object.
    fn groups(&self, claim: &str) -> Option<Vec<String>> {
        let nested = || {
            let (first, rest) = claim.split_once('.')?;
            rest.split('.').try_fold(self.claims.get(first)?, |value, key| value.get(key))
        };
        match self.claims.get(claim).or_else(nested)? {
            Value::String(only) => Some(vec![only.clone()]),
            Value::Array(names) => Some(names.iter().filter_map(Value::as_str).map(Into::into).collect()),
            Value::Object(by_name) => Some(by_name.keys().cloned().collect()),
            _ => None,
        }
    }
}

/// Lets the OpenID Connect library send its requests with dlqd's own HTTP client.
struct ProviderConnection(reqwest::Client);

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct ProviderUnreachable(String);

impl<'c> AsyncHttpClient<'c> for ProviderConnection {
    type Error = ProviderUnreachable;
    type Future = BoxFuture<'c, Result<HttpResponse, ProviderUnreachable>>;

    fn call(&'c self, request: HttpRequest) -> Self::Future {
        let send = async move {
            let reply = self.0.execute(request.try_into()?).await?;
            let status = reply.status();
            let headers = reply.headers().clone();
            let mut response = HttpResponse::new(reply.bytes().await?.into());
            *response.status_mut() = status;
            *response.headers_mut() = headers;
            Ok(response)
        };
        Box::pin(async move { send.await.map_err(|error| ProviderUnreachable(net::describe(error))) })
    }
}

fn provider_failed(what: &str, error: &dyn Error) -> ApiError {
    ApiError::new(StatusCode::BAD_GATEWAY, format!("{what}: {}", with_causes(error)))
}

fn with_causes(error: &dyn Error) -> String {
    let chain = std::iter::successors(Some(error), |&error| error.source());
    chain.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn groups_are_read_in_the_shapes_that_providers_use() {
        let claims: OtherClaims = serde_json::from_value(serde_json::json!({
            "groups": ["a", "b"],
            "role": "c",
            "realm_access": { "roles": ["d"] },
            "https://example.com/groups": ["e"],
            "project:roles": { "f": { "1": "org" } },
        }))
        .unwrap();
        let cases: [(&str, &[&str]); 5] = [
            ("groups", &["a", "b"]),
            ("role", &["c"]),
            ("realm_access.roles", &["d"]),
            ("https://example.com/groups", &["e"]),
            ("project:roles", &["f"]),
        ];
        for (claim, expected) in cases {
            assert_eq!(claims.groups(claim).unwrap(), expected, "{claim}");
        }
        assert_eq!(claims.groups("realm_access.absent"), None);
    }
}
