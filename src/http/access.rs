//! Who may do what. A handler states its need by taking one of the `Can…` types.

use std::net::{IpAddr, SocketAddr};

use axum::extract::{ConnectInfo, FromRequestParts};
use axum::http::request::Parts;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, Method, StatusCode};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use sha2::{Digest, Sha256};

use super::{ApiError, App};
use crate::config::{HttpConfig, Scope, Token};
use crate::model::{Secret, clip};

/// Holds `session(token)` after a sign-in on the page.
pub const COOKIE: &str = "dlqd_session";
/// Percent-encoded. The command line sends the user's name in it, for the record.
pub const USER_HEADER: &str = "dlqd-user";

const FORWARDING_HEADERS: [&str; 6] =
    ["forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-real-ip"];
const HOW_TO_OPEN: &str = "with no token configured, dlqd serves only direct requests from its own machine. \
    To open it to others, add [http.tokens.NAME] with a token and a scope to the config";

pub struct Caller {
    /// For the record of who did what.
    pub name: String,
    pub scope: Scope,
}

pub type CanRead = Can<{ 1 << Scope::Read as u8 }>;
pub type CanPush = Can<{ 1 << Scope::Producer as u8 }>;
pub type CanReadThrottles = Can<{ 1 << Scope::Read as u8 | 1 << Scope::Producer as u8 }>;
pub type CanAdmin = Can<0>;

/// A caller who is an admin, or has one of the scopes in the bit set.
pub struct Can<const SCOPES: u8>(pub Caller);

impl<const SCOPES: u8> FromRequestParts<App> for Can<SCOPES> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self, ApiError> {
        let caller = identify(parts, &app.engine.config().http)?;
        if caller.scope == Scope::Admin || SCOPES & (1 << caller.scope as u8) != 0 {
            Ok(Self(caller))
        } else {
            Err(ApiError::new(StatusCode::FORBIDDEN, "this token's scope does not allow that"))
        }
    }
}

/// Stands for a token in a browser, so that the cookie does not give the token away.
pub fn session(token: &str) -> String {
    URL_SAFE_NO_PAD.encode(Sha256::new().chain_update("dlqd session\n").chain_update(token).finalize())
}

pub fn find_token<'a>(config: &'a HttpConfig, offered: &str) -> Option<(&'a String, &'a Token)> {
    config.tokens.iter().find(|(_, token)| token.token == Secret::from(offered))
}

/// False for what another site's page made the browser send, unless it only follows a link.
pub fn is_same_site(parts: &Parts, config: &HttpConfig) -> bool {
    let headers = &parts.headers;
    let is_own = |origin: &str| {
        origin.split_once("://").map(|(_, host)| host) == header(headers, "host")
            || url::Url::parse(&config.base_url()).is_ok_and(|url| url.origin().ascii_serialization() == origin)
    };
    match header(headers, "sec-fetch-site") {
        Some("same-origin" | "none") => true,
        Some(_) => parts.method == Method::GET && header(headers, "sec-fetch-dest") == Some("document"),
        None => !headers.contains_key("origin") || header(headers, "origin").is_some_and(is_own),
    }
}

fn identify(parts: &Parts, config: &HttpConfig) -> Result<Caller, ApiError> {
    let headers = &parts.headers;
    if !is_same_site(parts, config) {
        return Err(ApiError::new(StatusCode::FORBIDDEN, "requests from another site's page are refused"));
    }
    let (via, scope) = if config.tokens.is_empty() {
        if !is_direct_loopback(parts) {
            return Err(ApiError::new(StatusCode::FORBIDDEN, HOW_TO_OPEN));
        }
        ("loopback".to_owned(), Scope::Admin)
    } else {
        let bearer = header(headers, "authorization").and_then(|value| value.split_once(' '));
        let found = match bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")) {
            Some((_, offered)) => find_token(config, offered.trim()),
            None => cookie(headers).and_then(|offered| {
                config
                    .tokens
                    .iter()
                    .find(|(_, token)| Secret::from(&*session(token.token.expose())) == Secret::from(offered))
            }),
        };
        let missing = || {
            ApiError::new(
                StatusCode::UNAUTHORIZED,
                "send a valid token as `Authorization: Bearer TOKEN`, or set DLQD_TOKEN",
            )
        };
        found.map(|(name, token)| (format!("token {name}"), token.scope)).ok_or_else(missing)?
    };
    let name =
        match header(headers, USER_HEADER).map(|user| percent_encoding::percent_decode_str(user).decode_utf8_lossy()) {
            Some(user) => format!("{} ({via})", clip(&user, 100)),
            None => via,
        };
    Ok(Caller { name, scope })
}

/// The host is checked too, because another site can point its own name at 127.0.0.1.
fn is_direct_loopback(parts: &Parts) -> bool {
    let is_loopback = |address: IpAddr| address.to_canonical().is_loopback();
    let peer = parts.extensions.get::<ConnectInfo<SocketAddr>>().is_some_and(|peer| is_loopback(peer.0.ip()));
    let host =
        header(&parts.headers, "host").and_then(|host| host.parse::<Authority>().ok()).is_some_and(|authority| {
            authority.host().eq_ignore_ascii_case("localhost")
                || authority.host().trim_matches(['[', ']']).parse().is_ok_and(is_loopback)
        });
    // A proxy that adds no header still gives itself away where it speaks HTTP/1.0, as nginx does by default.
    let is_proxied = parts.version < axum::http::Version::HTTP_11
        || FORWARDING_HEADERS.iter().any(|name| parts.headers.contains_key(*name));
    peer && host && !is_proxied
}

fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

fn cookie(headers: &HeaderMap) -> Option<&str> {
    let cookies =
        headers.get_all("cookie").iter().filter_map(|value| value.to_str().ok()).flat_map(|value| value.split(';'));
    cookies.filter_map(|cookie| cookie.trim().split_once('=')).find(|(name, _)| *name == COOKIE).map(|(_, value)| value)
}
