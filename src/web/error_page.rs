//! Turns any failure into a page that says what went wrong, with a way back.

use std::time::Duration;

use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use maud::html;

use super::layout;
use super::link::Link;
use crate::http::ApiError;

/// A form that never finishes arriving must not hold its connection for good.
const PATIENCE: Duration = Duration::from_secs(30);

pub async fn as_page(request: Request, next: Next) -> Response {
    let back =
        if request.method().is_safe() { Link::home() } else { Link::of_request(request.method(), request.uri()) };
    let late = |_| ApiError::new(StatusCode::REQUEST_TIMEOUT, "the request took over 30 s").into_response();
    let response = tokio::time::timeout(PATIENCE, next.run(request)).await.unwrap_or_else(late);
    let status = response.status();
    let is_page = response.headers().get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"text/html"));
    if status.as_u16() < 400 || is_page {
        return response;
    }
    // The API's errors are JSON, and axum's are text.
    let body = axum::body::to_bytes(response.into_body(), usize::MAX).await.unwrap_or_default();
    let json = serde_json::from_slice::<serde_json::Value>(&body).unwrap_or_default();
    let message = json["error"].as_str().map_or_else(|| String::from_utf8_lossy(&body), Into::into);
    let title = match status {
        StatusCode::NOT_FOUND => "Not found",
        _ if status.is_server_error() => "dlqd could not answer",
        _ => "That cannot be done",
    };
    let content = html! {
        p.sentence { (message) }
        a.button href=(back) { @if back == Link::home() { "Go to the overview" } @else { "Go back" } }
    };
    (status, layout::notice(title, content)).into_response()
}
