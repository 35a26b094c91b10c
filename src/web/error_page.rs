//! Turns any failure into a page that says what went wrong and offers a way back.
//!
//! If a form was refused, the page shows the form again with what was typed, ready to be corrected.

use axum::extract::Request;
use axum::http::header::CONTENT_TYPE;
use axum::http::{StatusCode, Uri};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use maud::{Markup, html};

use super::link::Link;
use super::submission::FormValues;
use super::{controls, layout, throttle_controls};
use crate::http::{ApiError, explain_rejection};

/// The middleware that replaces an error in JSON or plain text with a page.
pub async fn as_page(request: Request, next: Next) -> Response {
    let uri = request.uri().clone();
    let is_form = !request.method().is_safe();
    let back = if is_form { Link::of_request(request.method(), &uri) } else { Link::home() };

    let mut response = next.run(request).await;
    let status = response.status();
    let is_failure = status.is_client_error() || status.is_server_error();
    let is_page = response.headers().get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"text/html"));
    if !is_failure || is_page {
        return response;
    }
    let form = match response.extensions_mut().remove::<FormValues>() {
        // A refused caller may be another site, which must not get to fill in a form for the user.
        Some(values) if status != StatusCode::FORBIDDEN => form_to_correct(&uri, &values),
        _ => None,
    };
    let title = match status {
        StatusCode::NOT_FOUND => "Not found",
        _ if status.is_server_error() => "dlqd could not answer",
        _ => "That cannot be done",
    };
    let message = message_of(response).await;
    let content = html! {
        p.sentence role="alert" { (message) }
        @if let Some(form) = form { (form) }
        a.button href=(back) { @if back == Link::home() { "Go to the overview" } @else { "Go back" } }
    };
    (status, layout::notice(title, content)).into_response()
}

/// Answers a path that has no route: with JSON under `/v1`, and with a page anywhere else.
pub async fn unknown_path(uri: Uri) -> Response {
    let path = uri.path();
    if path.starts_with("/v1/") {
        return ApiError::not_found(format!("the API has no route {path}; /v1/openapi.json lists them"))
            .into_response();
    }
    let folders_deep = path.matches('/').count().saturating_sub(1);
    let content = html! {
        p { "dlqd has no page at " code { (path) } "." }
        a.button href=(Link::home().up(folders_deep)) { "Go to the overview" }
    };
    (StatusCode::NOT_FOUND, layout::notice_in_folder(folders_deep, "Not found", content)).into_response()
}

/// The message in a failure's body. dlqd's own errors are JSON, and those of axum are text.
async fn message_of(response: Response) -> String {
    let body = axum::body::to_bytes(response.into_body(), usize::MAX).await.unwrap_or_default();
    let json = serde_json::from_slice::<serde_json::Value>(&body).unwrap_or_default();
    match json["error"].as_str() {
        Some(message) => message.into(),
        None if body.is_empty() => "this address cannot be opened directly".into(),
        None => explain_rejection(&String::from_utf8_lossy(&body)),
    }
}

/// The form that was sent to `uri`, filled in with `values`. Returns `None` for a form with nothing to type in.
fn form_to_correct(uri: &Uri, values: &FormValues) -> Option<Markup> {
    let fields = match uri.path() {
        "/silences" => controls::silence_fields(values),
        "/replays" => html! { (controls::replay_fields(values)) button.primary { "Make a plan" } },
        "/note" => super::incident_cards::note_fields(values),
        "/throttles" => throttle_controls::set_fields(values),
        "/unthrottle" => throttle_controls::lift_fields(values),
        _ => return None,
    };
    Some(controls::form(&Link::same_as(uri), fields))
}
