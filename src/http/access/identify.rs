//! Finds out who sent a request.
//!
//! A handler states what it needs by taking `CanRead`, `CanPush`, `CanReadThrottles` or `CanAdmin` as an argument.
//! With tokens or a provider in the config, a caller needs a token or a session. With neither, only direct requests
//! from the daemon's own machine are served, and they may do everything.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use axum::extract::{ConnectInfo, FromRequestParts};
use axum::http::request::Parts;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, Method, StatusCode, Version};
use percent_encoding::percent_decode_str;

use super::{App, Caller, Credential, Rights};
use crate::config::{HttpConfig, Scope, Token};
use crate::http::ApiError;
use crate::model::{Secret, clip};

/// The header in which the command line sends the user's name, percent-encoded. The name is not verified.
pub const USER_HEADER: &str = "dlqd-user";
const MAX_USER_BYTES: usize = 100;

/// The headers that show that a request came through a proxy.
const FORWARDING_HEADERS: [&str; 6] =
    ["forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-real-ip"];
/// The addresses that programs on this machine connect from. The rest of 127.0.0.0/8 is not trusted, because a
/// sidecar proxy forwards outside traffic from there. Istio uses 127.0.0.6.
const OWN_ADDRESSES: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

const HOW_TO_OPEN: &str = "with no token configured, dlqd serves only direct requests from its own machine. \
    To open it to others, add [http.tokens.NAME] with a token and a scope to the config";
const HOW_TO_SEND_A_TOKEN: &str = "send a valid token as `Authorization: Bearer TOKEN`, or set DLQD_TOKEN";

/// A token of the config, with the name of its table.
#[derive(Clone, Copy)]
pub struct NamedToken<'a> {
    pub name: &'a str,
    pub token: &'a Token,
}

impl<'a> NamedToken<'a> {
    pub fn all(config: &'a HttpConfig) -> impl Iterator<Item = Self> {
        config.tokens.iter().map(|(name, token)| Self { name, token })
    }

    /// The token whose text is `offered`. The comparison takes constant time.
    pub fn find(config: &'a HttpConfig, offered: &str) -> Option<Self> {
        let offered = Secret::from(offered.trim());
        Self::all(config).find(|named| named.token.token == offered)
    }
}

// One bit for each scope.
const READ: u8 = 1;
const PRODUCER: u8 = 2;
const ADMIN: u8 = 4;

pub type CanRead = Can<READ>;
pub type CanPush = Can<PRODUCER>;
pub type CanReadThrottles = Can<{ READ | PRODUCER }>;
pub type CanAdmin = Can<ADMIN>;

/// A caller who has one of the scopes in the bit set `SCOPES`, on at least some queues.
/// Any other caller is refused before the handler runs.
pub struct Can<const SCOPES: u8>(pub Caller);

/// Proof that a request may read the metrics.
pub struct CanScrape(());

impl<const SCOPES: u8> FromRequestParts<App> for Can<SCOPES> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self, ApiError> {
        let caller = identify(parts, app).await?;
        let Rights { read, produce, admin } = &*caller.rights;
        let scopes = [(READ, "read", read), (PRODUCER, "producer", produce), (ADMIN, "admin", admin)];
        let accepted = || scopes.iter().filter(|(bit, ..)| (SCOPES | ADMIN) & bit != 0);
        if accepted().all(|(.., queues)| queues.is_empty()) {
            let names: Vec<&str> = accepted().map(|(_, name, _)| *name).collect();
            return Err(ApiError::forbidden(format!(
                "your scope does not allow that: it needs {}",
                names.join(" or ")
            )));
        }
        Ok(Self(caller))
    }
}

impl FromRequestParts<App> for CanScrape {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self, ApiError> {
        if app.config().http.protects_metrics() {
            let Can(caller) = CanRead::from_request_parts(parts, app).await?;
            if !caller.rights.read.is_all() {
                return Err(ApiError::forbidden("the metrics name all queues, so they need a token that may read all"));
            }
        }
        Ok(Self(()))
    }
}

/// Guards against cross-site request forgery. Returns false if another site's page made the browser send the
/// request, unless the user only followed a link.
pub fn is_same_site(parts: &Parts, config: &HttpConfig) -> bool {
    let headers = &parts.headers;
    match header(headers, "sec-fetch-site") {
        Some("same-origin" | "none") => true,
        Some(_) => parts.method == Method::GET && header(headers, "sec-fetch-dest") == Some("document"),
        // Browsers leave out `sec-fetch-site` on plain HTTP. Programs send no `origin` either.
        None if !headers.contains_key("origin") => true,
        None => header(headers, "origin").is_some_and(|origin| is_own_origin(origin, headers, config)),
    }
}

fn is_own_origin(origin: &str, headers: &HeaderMap, config: &HttpConfig) -> bool {
    let is_requested_host = origin.split_once("://").map(|(_, host)| host) == header(headers, "host");
    let public_url = url::Url::parse(&config.base_url());
    is_requested_host || public_url.is_ok_and(|url| url.origin().ascii_serialization() == origin)
}

async fn identify(parts: &Parts, app: &App) -> Result<Caller, ApiError> {
    let config = app.engine.config();
    let config = &config.http;
    if !is_same_site(parts, config) {
        return Err(ApiError::forbidden("requests from another site's page are refused"));
    }
    if !config.needs_credentials() {
        if !is_direct_from_own_machine(parts) {
            return Err(ApiError::forbidden(HOW_TO_OPEN));
        }
        return Ok(app.caller(with_user_name(parts, "loopback"), Rights::everywhere(Scope::Admin)));
    }
    let credential = match bearer_token(&parts.headers) {
        Some(offered) => NamedToken::find(config, offered).map(Credential::Token),
        None => app.sessions.credential_of(&parts.headers, config).await?,
    };
    match credential {
        Some(Credential::Token(NamedToken { name, token })) => {
            Ok(app.caller(with_user_name(parts, &format!("token {name}")), Rights::of([token.grant()])))
        }
        Some(Credential::Person(person, oidc)) => {
            Ok(app.caller(person.name, Rights::of(oidc.grants_of(&person.groups))))
        }
        None => Err(ApiError::new(StatusCode::UNAUTHORIZED, HOW_TO_SEND_A_TOKEN)),
    }
}

/// Puts the name that the command line sent before the name of a credential that several people may share.
fn with_user_name(parts: &Parts, credential: &str) -> String {
    let Some(user) = header(&parts.headers, USER_HEADER) else { return credential.into() };
    format!("{} ({credential})", clip(&percent_decode_str(user).decode_utf8_lossy(), MAX_USER_BYTES))
}

fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = header(headers, "authorization")?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(token)
}

fn is_direct_from_own_machine(parts: &Parts) -> bool {
    let peer = parts.extensions.get::<ConnectInfo<SocketAddr>>();
    let is_own_address = peer.is_some_and(|ConnectInfo(peer)| OWN_ADDRESSES.contains(&peer.ip().to_canonical()));
    // The host is checked too, because another site can point its own name at 127.0.0.1.
    let asks_for_loopback = header(&parts.headers, "host").is_some_and(is_loopback_host);
    // A proxy that adds no header may still speak HTTP/1.0, as nginx does by default.
    let is_proxied =
        parts.version < Version::HTTP_11 || FORWARDING_HEADERS.iter().any(|name| parts.headers.contains_key(*name));
    is_own_address && asks_for_loopback && !is_proxied
}

fn is_loopback_host(host_and_port: &str) -> bool {
    let Ok(authority) = host_and_port.parse::<Authority>() else { return false };
    let address = authority.host().trim_matches(['[', ']']).parse::<IpAddr>();
    authority.host().eq_ignore_ascii_case("localhost") || address.is_ok_and(|ip| ip.to_canonical().is_loopback())
}

fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}
