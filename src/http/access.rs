//! Decides who is calling, and what they may do.
//!
//! A handler states what it needs by taking `CanRead`, `CanPush`, `CanReadThrottles` or `CanAdmin` as an argument.
//! With tokens in the config, a caller needs a token or a session. With none, only direct requests from the
//! daemon's own machine are served, and they may do everything.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use axum::extract::{ConnectInfo, FromRequestParts};
use axum::http::request::Parts;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, Method, StatusCode, Version};
use percent_encoding::percent_decode_str;

use super::{ApiError, App};
use crate::config::{HttpConfig, Scope, Token};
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

/// Whoever sent a request.
pub struct Caller {
    /// The name under which their actions are recorded, such as `ann (token oncall)`.
    pub name: String,
    pub scope: Scope,
}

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

// One bit for each scope. A `const fn` here would make the compiler report a cycle in optimised builds.
const READ: u8 = 1 << Scope::Read as u8;
const PRODUCER: u8 = 1 << Scope::Producer as u8;
const ADMIN: u8 = 1 << Scope::Admin as u8;

pub type CanRead = Can<{ READ | ADMIN }>;
pub type CanPush = Can<{ PRODUCER | ADMIN }>;
pub type CanReadThrottles = Can<{ READ | PRODUCER | ADMIN }>;
pub type CanAdmin = Can<ADMIN>;

/// A caller whose scope is in the bit set `SCOPES`. Any other caller is refused before the handler runs.
pub struct Can<const SCOPES: u8>(pub Caller);

impl<const SCOPES: u8> FromRequestParts<App> for Can<SCOPES> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self, ApiError> {
        let caller = identify(parts, app).await?;
        if SCOPES & (1 << caller.scope as u8) == 0 {
            return Err(ApiError::new(StatusCode::FORBIDDEN, "this token's scope does not allow that"));
        }
        Ok(Self(caller))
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
        return Err(ApiError::new(StatusCode::FORBIDDEN, "requests from another site's page are refused"));
    }
    let mut caller = if config.tokens.is_empty() {
        if !is_direct_from_own_machine(parts) {
            return Err(ApiError::new(StatusCode::FORBIDDEN, HOW_TO_OPEN));
        }
        Caller { name: "loopback".into(), scope: Scope::Admin }
    } else {
        let found = match bearer_token(&parts.headers) {
            Some(offered) => NamedToken::find(config, offered),
            None => app.sessions.token_of(&parts.headers, config).await?,
        };
        let found = found.ok_or_else(|| ApiError::new(StatusCode::UNAUTHORIZED, HOW_TO_SEND_A_TOKEN))?;
        Caller { name: format!("token {}", found.name), scope: found.token.scope }
    };
    if let Some(user) = header(&parts.headers, USER_HEADER) {
        let user = percent_decode_str(user).decode_utf8_lossy();
        caller.name = format!("{} ({})", clip(&user, MAX_USER_BYTES), caller.name);
    }
    Ok(caller)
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
