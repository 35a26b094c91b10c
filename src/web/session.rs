//! Signing in and out, and what a visitor who is refused gets to see.

use axum::Form;
use axum::extract::{FromRequestParts, State};
use axum::http::StatusCode;
use axum::http::header::{SET_COOKIE, WWW_AUTHENTICATE};
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use maud::{Markup, html};
use serde::Deserialize;

use super::layout;
use super::link::Link;
use crate::config::{HttpConfig, Scope};
use crate::http::access::{self, Caller, CanRead};
use crate::http::{ApiError, App};
use crate::model::Span;

/// Longer than a turn on call, so that nobody has to find a token at night.
const SESSION: Span = Span::from_days(30);
const FOR_PRODUCERS: &str = "That token is for producers. The page needs one with the scope read or admin.";

/// Someone who may read.
pub struct Visitor {
    pub caller: Caller,
    pub has_token: bool,
    /// The page that was asked for, or that sent the form.
    pub here: Link,
}

/// Someone who may change things.
pub struct Admin(pub Visitor);

/// Anyone, unless another site's page sent the request.
pub struct Guest(Link);

impl Visitor {
    pub fn is_admin(&self) -> bool {
        self.caller.scope == Scope::Admin
    }
}

impl FromRequestParts<App> for Guest {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self, ApiError> {
        match access::is_same_site(parts, &app.engine.config().http) {
            true => Ok(Self(Link::of_request(&parts.method, &parts.uri))),
            false => Err(ApiError::new(
                StatusCode::FORBIDDEN,
                "this request came from another site's page. If a proxy stands in between, set http.public_url",
            )),
        }
    }
}

impl FromRequestParts<App> for Visitor {
    type Rejection = Response;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self, Response> {
        let Guest(here) = Guest::from_request_parts(parts, app).await.map_err(IntoResponse::into_response)?;
        let has_token = !app.engine.config().http.tokens.is_empty();
        match CanRead::from_request_parts(parts, app).await {
            Ok(allowed) => Ok(Self { caller: allowed.0, has_token, here }),
            Err(refusal) if !has_token => Err((refusal.status, how_to_open()).into_response()),
            Err(ApiError { status: StatusCode::UNAUTHORIZED, .. }) => Err(ask(StatusCode::UNAUTHORIZED, &here, None)),
            Err(refusal) => Err(ask(refusal.status, &here, Some(FOR_PRODUCERS))),
        }
    }
}

impl FromRequestParts<App> for Admin {
    type Rejection = Response;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self, Response> {
        let visitor = Visitor::from_request_parts(parts, app).await?;
        if !visitor.is_admin() {
            let problem = "Your token can only read. That needs one with the scope admin.";
            return Err(ask(StatusCode::FORBIDDEN, &visitor.here, Some(problem)));
        }
        Ok(Self(visitor))
    }
}

#[derive(Deserialize)]
pub struct Offer {
    token: String,
}

pub async fn page(Guest(back): Guest, State(app): State<App>) -> Response {
    match app.engine.config().http.tokens.is_empty() {
        true => back.redirect().into_response(),
        false => ask(StatusCode::OK, &back, None),
    }
}

pub async fn sign_in(Guest(back): Guest, State(app): State<App>, Form(offer): Form<Offer>) -> Response {
    let config = app.engine.config();
    let offered = offer.token.trim();
    match access::find_token(&config.http, offered) {
        None => ask(StatusCode::UNAUTHORIZED, &back, Some("That is not one of this daemon's tokens.")),
        Some((_, token)) if token.scope == Scope::Producer => ask(StatusCode::FORBIDDEN, &back, Some(FOR_PRODUCERS)),
        Some(_) => with_cookie(&access::session(offered), SESSION, &config.http, &back),
    }
}

pub async fn sign_out(_: Guest, State(app): State<App>) -> Response {
    with_cookie("", Span::ZERO, &app.engine.config().http, &Link::home())
}

/// The cookie names no path, so the browser keeps it to the folder that it sees the page in.
fn with_cookie(value: &str, life: Span, config: &HttpConfig, next: &Link) -> Response {
    let secure = if config.base_url().to_ascii_lowercase().starts_with("https:") { "; Secure" } else { "" };
    let cookie = format!("{}={value}; Max-Age={}; HttpOnly; SameSite=Lax{secure}", access::COOKIE, life.seconds());
    ([(SET_COOKIE, cookie)], next.redirect()).into_response()
}

fn ask(status: StatusCode, back: &Link, problem: Option<&str>) -> Response {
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
             This one came from another machine, through a proxy, or by another host name." }
        p { "To open it to others, add a token to the config and reload dlqd with SIGHUP:" }
        pre { "[http.tokens.oncall]\ntoken = \"…\"      # openssl rand -hex 24\nscope = \"admin\"  # or \"read\"" }
        p { "Or reach it through a tunnel, at " code { "http://localhost:7857" } ":" }
        pre { "ssh -L 7857:127.0.0.1:7857 HOST" }
    };
    layout::notice("dlqd is not open to this address", content)
}
