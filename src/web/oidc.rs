//! The two steps of signing in with the identity provider: leaving for it, and coming back.

use axum::extract::State;
use axum::http::header::SET_COOKIE;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{AppendHeaders, IntoResponse, Redirect, Response};
use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::{Deserialize, Serialize};
use tracing::{info, warn};

use super::link::Link;
use super::session::{self, Guest};
use crate::config::{HttpConfig, OidcConfig};
use crate::http::access::{Credential, PendingSignIn, Person, Provider, cookie};
use crate::http::{ApiError, App, QueryParams};
use crate::model::{Span, clip};

/// How long someone may take at the provider. A longer time leaves more unused cookies in a browser.
const SIGN_IN_WINDOW: Span = Span::from_mins(15);
/// A longer address to return to would not fit in a cookie.
const MAX_BACK_BYTES: usize = 2000;
/// How many of a person's groups a refusal lists.
const MAX_GROUPS_LISTED: usize = 20;
const NOT_STARTED_HERE: &str = "this sign-in was not started in this browser, or it took too long. Try again, at the \
    address that the config gives as http.public_url";

/// What the browser keeps in a cookie while it is at the provider.
#[derive(Serialize, Deserialize)]
struct Departure {
    pending: PendingSignIn,
    /// The page to show after signing in.
    back: String,
}

/// What the provider sends back with the browser.
#[derive(Deserialize)]
pub struct CallbackQuery {
    #[serde(default)]
    state: String,
    code: Option<String>,
    error: Option<String>,
    error_description: Option<String>,
}

/// Sends the browser to the provider.
pub async fn start(Guest { back }: Guest, State(app): State<App>) -> Result<Response, ApiError> {
    let config = app.config();
    let provider = match discover(&config.http).await {
        Ok(provider) => provider,
        Err(error) => return Ok(refuse(&config.http, &back, &error)),
    };
    let (url, pending) = provider.begin();
    let name = cookie_name(&pending.state);
    let back = if back.as_str().len() <= MAX_BACK_BYTES { back } else { Link::home() };
    let departure =
        serde_json::to_vec(&Departure { pending, back: back.as_str().into() }).map_err(ApiError::internal)?;
    let cookie = session::set_cookie(&config.http, &name, &URL_SAFE_NO_PAD.encode(departure), SIGN_IN_WINDOW);
    Ok(([(SET_COOKIE, cookie)], Redirect::to(url.as_str())).into_response())
}

/// Checks what the browser has brought back, and starts a session.
pub async fn callback(
    _: Guest,
    State(app): State<App>,
    headers: HeaderMap,
    QueryParams(query): QueryParams<CallbackQuery>,
) -> Result<Response, ApiError> {
    let config = app.config();
    let name = cookie_name(&query.state);
    let departure = cookie(&headers, &name).and_then(decode).filter(|it| it.pending.state == query.state);
    let Some(Departure { pending, back }) = departure else {
        return Ok(refuse(&config.http, &Link::home(), &ApiError::bad_request(NOT_STARTED_HERE)));
    };
    let back = Link::own(&back);
    let response = match identify(&config.http, query, pending).await {
        Ok(person) => {
            info!("{:?} signed in", person.name);
            session::begin(&app, &headers, &Credential::Person(person, oidc_of(&config.http)?), &back).await?
        }
        Err(error) => refuse(&config.http, &back, &error),
    };
    let used_up = session::set_cookie(&config.http, &name, "", Span::ZERO);
    Ok((AppendHeaders([(SET_COOKIE, used_up)]), response).into_response())
}

pub async fn discover(config: &HttpConfig) -> Result<Provider<'_>, ApiError> {
    Provider::discover(oidc_of(config)?, format!("{}/oidc-callback", config.base_url())).await
}

/// The person who has signed in. It fails if none of their groups has a grant.
async fn identify(config: &HttpConfig, query: CallbackQuery, pending: PendingSignIn) -> Result<Person, ApiError> {
    let Some(code) = query.code else {
        let reason = query.error_description.or(query.error).unwrap_or_else(|| "it sent no code".into());
        return Err(ApiError::forbidden(format!("the identity provider refused the sign-in: {}", clip(&reason, 300))));
    };
    let oidc = oidc_of(config)?;
    let person = discover(config).await?.finish(code, pending).await?;
    if oidc.grants_of(&person.groups).next().is_some() {
        return Ok(person);
    }
    let groups = match &person.groups[..] {
        [] => format!("The provider sent no group in the claim {:?}", oidc.groups_claim),
        all => format!("The provider sent these groups: {}", all[..all.len().min(MAX_GROUPS_LISTED)].join(", ")),
    };
    Err(ApiError::forbidden(format!("{} is in no group that has a grant in dlqd's config. {groups}", person.name)))
}

fn oidc_of(config: &HttpConfig) -> Result<&OidcConfig, ApiError> {
    config
        .oidc
        .as_ref()
        .ok_or_else(|| ApiError::not_found("no identity provider is set under [http.oidc] in the config"))
}

/// Shows the sign-in form again, with the reason.
fn refuse(config: &HttpConfig, back: &Link, error: &ApiError) -> Response {
    if error.status == StatusCode::BAD_GATEWAY {
        warn!("a sign-in failed: {:?}", error.message);
    }
    session::sign_in_form(config, error.status, back, Some(&format!("{}.", error.message)))
}

/// Each sign-in has a cookie of its own, so that two tabs do not disturb each other.
fn cookie_name(state: &str) -> String {
    format!("dlqd_sign_in_{}", state.chars().filter(char::is_ascii_alphanumeric).take(8).collect::<String>())
}

fn decode(cookie: &str) -> Option<Departure> {
    serde_json::from_slice(&URL_SAFE_NO_PAD.decode(cookie).ok()?).ok()
}
