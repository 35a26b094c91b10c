//! Signing in to the page and out of it, and the extractors with which a page states who may see it.
//!
//! The API answers a refused caller with JSON. These extractors answer with a sign-in form or an explanation.

use axum::Form;
use axum::extract::{FromRequestParts, State};
use axum::http::header::{SET_COOKIE, WWW_AUTHENTICATE};
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use maud::{Markup, html};
use serde::Deserialize;

use super::layout;
use super::link::Link;
use crate::config::Scope;
use crate::http::access::{self, Caller, CanRead, NamedToken};
use crate::http::{ApiError, App, SESSION_LENGTH};
use crate::model::Span;

const PRODUCER_TOKEN: &str = "That token is for producers. The page needs a token with the scope read or admin.";
const READ_TOKEN: &str = "Your token can only read. To do that, sign in with a token that has the scope admin.";
const UNKNOWN_TOKEN: &str = "That is not one of this daemon's tokens.";

/// Someone who may read the pages.
pub struct Visitor {
    pub caller: Caller,
    /// False when no token is configured, so that there is nothing to sign out of.
    pub has_token: bool,
    /// The page that was asked for. For a form, it is the page that the form was on.
    pub here: Link,
}

/// A visitor who may also change things.
pub struct Admin(pub Visitor);

/// Anyone, signed in or not, unless another site's page sent the request.
pub struct Guest {
    /// The page to show after signing in.
    back: Link,
}

impl Visitor {
    pub fn is_admin(&self) -> bool {
        self.caller.scope == Scope::Admin
    }
}

impl FromRequestParts<App> for Guest {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self, ApiError> {
        if !access::is_same_site(parts, &app.engine.config().http) {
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
        let has_token = !app.engine.config().http.tokens.is_empty();
        match CanRead::from_request_parts(parts, app).await {
            Ok(allowed) => Ok(Self { caller: allowed.0, has_token, here }),
            Err(refusal) => Err(match refusal.status {
                StatusCode::FORBIDDEN if !has_token => (refusal.status, how_to_open()).into_response(),
                StatusCode::FORBIDDEN => sign_in_form(refusal.status, &here, Some(PRODUCER_TOKEN)),
                StatusCode::UNAUTHORIZED => sign_in_form(refusal.status, &here, None),
                _ => refusal.into_response(),
            }),
        }
    }
}

impl FromRequestParts<App> for Admin {
    type Rejection = Response;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self, Response> {
        let visitor = Visitor::from_request_parts(parts, app).await?;
        if !visitor.is_admin() {
            return Err(sign_in_form(StatusCode::FORBIDDEN, &visitor.here, Some(READ_TOKEN)));
        }
        Ok(Self(visitor))
    }
}

#[derive(Deserialize)]
pub struct SignInForm {
    token: String,
}

/// Shows the sign-in form. With no token configured there is nothing to ask, so it goes straight back.
pub async fn page(Guest { back }: Guest, State(app): State<App>) -> Response {
    if app.engine.config().http.tokens.is_empty() {
        return back.redirect().into_response();
    }
    sign_in_form(StatusCode::OK, &back, None)
}

pub async fn sign_in(
    Guest { back }: Guest,
    State(app): State<App>,
    headers: HeaderMap,
    Form(form): Form<SignInForm>,
) -> Result<Response, ApiError> {
    let config = app.engine.config();
    let Some(found) = NamedToken::find(&config.http, &form.token) else {
        return Ok(sign_in_form(StatusCode::UNAUTHORIZED, &back, Some(UNKNOWN_TOKEN)));
    };
    if found.token.scope == Scope::Producer {
        return Ok(sign_in_form(StatusCode::FORBIDDEN, &back, Some(PRODUCER_TOKEN)));
    }
    // The browser is about to forget its old cookie, so it could never sign out of that session.
    app.sessions.end(&headers, &config.http).await?;
    let secret = app.sessions.start(found).await?;
    Ok(redirect_with_cookie(&app, &secret, SESSION_LENGTH, &back))
}

pub async fn sign_out(_: Guest, State(app): State<App>, headers: HeaderMap) -> Result<Response, ApiError> {
    app.sessions.end(&headers, &app.engine.config().http).await?;
    Ok(redirect_with_cookie(&app, "", Span::ZERO, &Link::home()))
}

/// The cookie names no path. The browser then limits it to the sub-path under which it sees the page.
fn redirect_with_cookie(app: &App, value: &str, max_age: Span, next: &Link) -> Response {
    let is_https = app.engine.config().http.base_url().to_ascii_lowercase().starts_with("https:");
    let secure = if is_https { "; Secure" } else { "" };
    let name = app.sessions.cookie_name();
    let cookie = format!("{name}={value}; Max-Age={}; HttpOnly; SameSite=Lax{secure}", max_age.seconds());
    ([(SET_COOKIE, cookie)], next.redirect()).into_response()
}

fn sign_in_form(status: StatusCode, back: &Link, problem: Option<&str>) -> Response {
    let content = html! {
        @if let Some(problem) = problem { p.banner.critical role="alert" { (problem) } }
        form.fields method="post" action=(Link::to("sign-in").back_to(back)) {
            label { "Token" input type="password" name="token" autocomplete="current-password" required autofocus; }
            button.primary { "Sign in" }
        }
        p.hint { "Tokens are in the daemon's config, under " code { "[http.tokens]" } "." }
    };
    let challenge = (status == StatusCode::UNAUTHORIZED).then_some([(WWW_AUTHENTICATE, "Bearer")]);
    (status, challenge, layout::notice("Sign in", content)).into_response()
}

fn how_to_open() -> Markup {
    let content = html! {
        p { "No token is configured, so dlqd answers only direct requests from its own machine. \
             This request came from another machine, through a proxy, or by another host name." }
        p { "To open dlqd to others, add a token to the config and reload it with SIGHUP:" }
        pre { "[http.tokens.oncall]\ntoken = \"…\"      # openssl rand -hex 24\nscope = \"admin\"  # or \"read\"" }
        p { "Or open a tunnel, and go to " code { "http://localhost:7857" } ":" }
        pre { "ssh -L 7857:127.0.0.1:7857 HOST" }
    };
    layout::notice("dlqd is not open to this address", content)
}
