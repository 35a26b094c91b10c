//! Signing in to the page and out of it, and the extractors with which a page states who may see it.
//!
//! The API answers a refused caller with JSON. These extractors answer with a sign-in form or an explanation.

use std::time::Duration;

use axum::Form;
use axum::extract::{FromRequestParts, State};
use axum::http::header::{SET_COOKIE, WWW_AUTHENTICATE};
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use maud::{Markup, html};
use serde::Deserialize;

use super::link::Link;
use super::{layout, oidc};
use crate::config::{HttpConfig, Scope};
use crate::http::access::{self, Caller, Can, CanRead, Credential, NamedToken};
use crate::http::{ApiError, App};
use crate::model::Span;

const CANNOT_READ: &str = "The page needs the scope read or admin, which you do not have.";
const READ_ONLY: &str = "You can only read. To do that, sign in with the scope admin.";
const UNKNOWN_TOKEN: &str = "That is not one of this daemon's tokens.";
/// How long signing out waits for the provider to tell where its own session can be ended.
const SIGN_OUT_WAIT: Duration = Duration::from_secs(2);

/// Someone who may read the pages.
pub struct Visitor {
    pub caller: Caller,
    /// False when dlqd asks for no credentials, so that there is nothing to sign out of.
    pub is_signed_in: bool,
    /// Whether they may change what the page is about. It decides only which buttons are locked.
    pub is_admin: bool,
    /// The page that was asked for. For a form, it is the page that the form was on.
    pub here: Link,
}

/// A visitor who may also change things.
pub struct Admin(pub Visitor);

/// Anyone, signed in or not, unless another site's page sent the request.
pub struct Guest {
    /// The page to show after signing in.
    pub back: Link,
}

impl Visitor {
    /// Says that the page is about one queue, so that its buttons are locked unless they are its admin.
    pub fn visit_queue(&mut self, source: &str, queue: &str) {
        self.is_admin = self.caller.is_admin_of(source, queue);
    }
}

impl FromRequestParts<App> for Guest {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self, ApiError> {
        if !access::is_same_site(parts, &app.config().http) {
            let problem = "this request came from another site's page. If dlqd is behind a proxy, set http.public_url";
            return Err(ApiError::new(StatusCode::FORBIDDEN, problem));
        }
        Ok(Self { back: Link::of_request(&parts.method, &parts.uri) })
    }
}

impl FromRequestParts<App> for Visitor {
    type Rejection = Response;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self, Response> {
        let here = Guest::from_request_parts(parts, app).await.map_err(IntoResponse::into_response)?.back;
        let config = &app.config().http;
        let is_signed_in = config.needs_credentials();
        match CanRead::from_request_parts(parts, app).await {
            Ok(Can(caller)) => Ok(Self { is_admin: caller.is_admin(), caller, is_signed_in, here }),
            Err(refusal) => Err(match refusal.status {
                StatusCode::FORBIDDEN if !is_signed_in => (refusal.status, how_to_open()).into_response(),
                StatusCode::FORBIDDEN => sign_in_form(config, refusal.status, &here, Some(CANNOT_READ)),
                StatusCode::UNAUTHORIZED => sign_in_form(config, refusal.status, &here, None),
                _ => refusal.into_response(),
            }),
        }
    }
}

impl FromRequestParts<App> for Admin {
    type Rejection = Response;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self, Response> {
        let visitor = Visitor::from_request_parts(parts, app).await?;
        if !visitor.is_admin {
            return Err(sign_in_form(&app.config().http, StatusCode::FORBIDDEN, &visitor.here, Some(READ_ONLY)));
        }
        Ok(Self(visitor))
    }
}

#[derive(Deserialize)]
pub struct SignInForm {
    token: String,
}

/// Shows the sign-in form. If dlqd asks for no credentials, it goes straight back.
pub async fn page(Guest { back }: Guest, State(app): State<App>) -> Response {
    let config = &app.config().http;
    if !config.needs_credentials() {
        return back.redirect().into_response();
    }
    sign_in_form(config, StatusCode::OK, &back, None)
}

/// Signs in with a token.
pub async fn sign_in(
    Guest { back }: Guest,
    State(app): State<App>,
    headers: HeaderMap,
    Form(form): Form<SignInForm>,
) -> Result<Response, ApiError> {
    let config = &app.config().http;
    let Some(found) = NamedToken::find(config, &form.token) else {
        return Ok(sign_in_form(config, StatusCode::UNAUTHORIZED, &back, Some(UNKNOWN_TOKEN)));
    };
    if found.token.scope == Scope::Producer {
        return Ok(sign_in_form(config, StatusCode::FORBIDDEN, &back, Some(CANNOT_READ)));
    }
    begin(&app, &headers, &Credential::Token(found), &back).await
}

/// Starts a session, and sends the browser to `back` with its cookie.
pub async fn begin(
    app: &App,
    headers: &HeaderMap,
    credential: &Credential<'_>,
    back: &Link,
) -> Result<Response, ApiError> {
    let config = &app.config().http;
    // The browser is about to forget its old cookie, so it could never sign out of that session.
    app.sessions.end(headers, config).await?;
    let secret = app.sessions.start(credential).await?;
    let cookie = set_cookie(config, app.sessions.cookie_name(), &secret, credential.session_length());
    Ok(([(SET_COOKIE, cookie)], back.redirect()).into_response())
}

pub async fn sign_out(_: Guest, State(app): State<App>, headers: HeaderMap) -> Result<Response, ApiError> {
    let config = &app.config().http;
    let ended = app.sessions.end(&headers, config).await?;
    let forget = [(SET_COOKIE, set_cookie(config, app.sessions.cookie_name(), "", Span::ZERO))];
    if !matches!(ended, Some(Credential::Person(..))) {
        return Ok((forget, Link::home().redirect()).into_response());
    }
    let provider = tokio::time::timeout(SIGN_OUT_WAIT, oidc::discover(config)).await;
    let sign_out_url = provider.ok().and_then(Result::ok).and_then(|provider| provider.sign_out_url);
    let content = html! {
        p { "You are still signed in with your identity provider. On a shared computer, sign out there too." }
        div.line {
            a.button.primary href=(Link::to("oidc-start")) { "Sign in again" }
            @if let Some(url) = sign_out_url { a.button href=(url) { "Sign out of the provider" } }
        }
    };
    Ok((forget, layout::notice("You have signed out of dlqd", content)).into_response())
}

/// The value of a `Set-Cookie` header. It names no path, so the browser limits the cookie to the sub-path under which
/// it sees the page.
pub fn set_cookie(config: &HttpConfig, name: &str, value: &str, max_age: Span) -> String {
    let secure = if config.base_url().to_ascii_lowercase().starts_with("https:") { "; Secure" } else { "" };
    format!("{name}={value}; Max-Age={}; HttpOnly; SameSite=Lax{secure}", max_age.seconds().ceil())
}

pub fn sign_in_form(config: &HttpConfig, status: StatusCode, back: &Link, problem: Option<&str>) -> Response {
    let has_provider = config.oidc.is_some();
    let content = html! {
        @if let Some(problem) = problem { p.banner.critical.sentence role="alert" { (problem) } }
        @if has_provider { a.button.primary href=(Link::to("oidc-start").back_to(back)) { "Sign in with your company account" } }
        @if !config.tokens.is_empty() {
            form.fields method="post" action=(Link::to("sign-in").back_to(back)) {
                label { "Token" input type="password" name="token" autocomplete="current-password" required autofocus[!has_provider]; }
                button.primary[!has_provider] { "Sign in" @if has_provider { " with a token" } }
            }
            p.hint { "Tokens are in the daemon's config, under " code { "[http.tokens]" } "." }
        }
    };
    let challenge = (status == StatusCode::UNAUTHORIZED).then_some([(WWW_AUTHENTICATE, "Bearer")]);
    (status, challenge, layout::notice("Sign in", content)).into_response()
}

fn how_to_open() -> Markup {
    let content = html! {
        p { "No token is configured, so dlqd answers only direct requests from its own machine. \
             This request came from another machine, through a proxy, or by another host name." }
        p { "To open dlqd to others, add a token to the config:" }
        pre { "[http.tokens.oncall]\ntoken = \"…\"      # openssl rand -hex 24\nscope = \"admin\"  # or \"read\"" }
        p { "Or open a tunnel, and go to " code { "http://localhost:7857" } ":" }
        pre { "ssh -L 7857:127.0.0.1:7857 HOST" }
    };
    layout::notice("dlqd is not open to this address", content)
}
