//! The extractors that parse a request's JSON body and query string. A failure becomes an `ApiError`.

use axum::extract::{FromRequest, FromRequestParts, Query, Request};
use axum::http::request::Parts;
use serde::de::DeserializeOwned;

use super::{ApiError, ReceivedBody};

/// The limit on every body except a batch of events.
pub const MAX_BODY_BYTES: usize = 64 << 10;

/// A JSON body. The content type is ignored, because `curl -d` claims to send a form. An empty body reads as `{}`.
pub struct JsonBody<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequest<S> for JsonBody<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &S) -> Result<Self, ApiError> {
        let body = ReceivedBody::read(request.into_body(), MAX_BODY_BYTES).await?;
        let json: &[u8] = if body.is_empty() { b"{}" } else { &body };
        serde_json::from_slice(json).map(Self).map_err(ApiError::bad_request)
    }
}

/// The parameters in the query string.
pub struct QueryParams<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for QueryParams<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ApiError> {
        match Query::try_from_uri(&parts.uri) {
            Ok(Query(parameters)) => Ok(Self(parameters)),
            Err(rejection) => Err(ApiError::bad_request(explain_rejection(&rejection.body_text()))),
        }
    }
}

/// Rewords axum's message about a query string or a form, which speaks of deserializing, fields and variants.
/// Any other message is returned as it is.
pub fn explain_rejection(message: &str) -> String {
    let Some((_, problem)) = message.strip_prefix("Failed to deserialize").and_then(|rest| rest.split_once(": "))
    else {
        return message.into();
    };
    if let Some(name) = problem.strip_prefix("missing field ") {
        return format!("the parameter {name} is missing").replace('`', "\"");
    }
    if let Some(name) = problem.strip_prefix("duplicate field ") {
        return format!("the parameter {name} is given twice").replace('`', "\"");
    }
    let Some((name, reason)) = problem.split_once(": ") else { return problem.into() };
    let unknown_choice = reason.strip_prefix("unknown variant `").and_then(|rest| rest.rsplit_once("`, expected "));
    match unknown_choice {
        Some((given, choices)) => {
            format!("the parameter {name:?} cannot be {given:?}: choose {}", choices.replace('`', ""))
        }
        None if reason.starts_with("invalid digit") || reason.starts_with("cannot parse integer") => {
            format!("the parameter {name:?} takes a whole number")
        }
        None => format!("the parameter {name:?} is not valid: {reason}"),
    }
}
