//! Makes a form take effect once, however often the browser sends it.
//!
//! Every form holds a hidden random id. When the same form arrives again with the same id and the same values, as
//! after a double click, its handler does not run again. The repeat is sent to where the first submission led.
//!
//! The second click of a double click can also land on the next page, where another button may stand in the same
//! place. `style/forms.css` guards against that: a form's button ignores clicks for a moment after it appears.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::header::LOCATION;
use axum::http::{HeaderValue, Method, StatusCode, Uri};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use maud::{Markup, html};
use sha2::{Digest, Sha256};
use tokio::sync::OnceCell;
use url::form_urlencoded;

use crate::http::{ApiError, MAX_BODY_BYTES, ReceivedBody};

/// The name of the hidden field. `live.js` knows it too, and leaves the field alone when it updates the page.
const ID_FIELD: &str = "submission";
/// How many submissions are remembered. A repeat comes within seconds, so this is ample, and it takes little memory.
const MAX_REMEMBERED: usize = 1024;

/// A hidden field with a fresh id. Every form that changes something must hold one.
pub fn id_field() -> Markup {
    html! { input type="hidden" name=(ID_FIELD) value=(format!("{:032x}", fastrand::u128(..))); }
}

/// What someone typed or chose in a form. The default is an untouched form.
#[derive(Clone, Default)]
pub struct FormValues(Vec<(String, String)>);

impl FormValues {
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().find(|(field, _)| field == name).map(|(_, value)| value.as_str())
    }
}

/// The latest submissions, oldest first.
#[derive(Default)]
pub struct Submissions(Mutex<VecDeque<Submission>>);

struct Submission {
    /// A hash of the form's address and values, its id among them.
    fingerprint: [u8; 32],
    /// Where the submission redirected to. It is empty until the handler has succeeded.
    destination: Arc<OnceCell<HeaderValue>>,
}

impl Submissions {
    /// Returns the cell that this submission shares with its repeats.
    fn destination(&self, uri: &Uri, body: &[u8]) -> Arc<OnceCell<HeaderValue>> {
        let hash = Sha256::new().chain_update(uri.to_string()).chain_update("\n").chain_update(body);
        let fingerprint: [u8; 32] = hash.finalize().into();
        let mut submissions = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(earlier) = submissions.iter().find(|submission| submission.fingerprint == fingerprint) {
            return earlier.destination.clone();
        }
        if submissions.len() == MAX_REMEMBERED {
            submissions.pop_front();
        }
        let destination = Arc::new(OnceCell::new());
        submissions.push_back(Submission { fingerprint, destination: destination.clone() });
        destination
    }
}

/// The middleware that runs a form's handler once for each submission.
///
/// It adds the form's values to the response as an extension, so that an error page can show them again.
pub async fn run_once(
    State(submissions): State<Arc<Submissions>>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    if request.method() != Method::POST {
        return Ok(next.run(request).await);
    }
    let (head, body) = request.into_parts();
    let body = ReceivedBody::read(body, MAX_BODY_BYTES).await?;
    let values = FormValues(form_urlencoded::parse(&body).into_owned().collect());
    let request = Request::from_parts(head, Body::from(body.to_vec()));

    let mut response = if values.get(ID_FIELD).is_some() {
        let destination = submissions.destination(request.uri(), &body);
        // At the second click, the browser drops the first connection. In a task of its own, the handler still
        // finishes, and its result is still remembered.
        let task = tokio::spawn(run_unless_done(destination, request, next));
        task.await.map_err(ApiError::internal)?
    } else {
        next.run(request).await
    };
    response.extensions_mut().insert(values);
    Ok(response)
}

/// A handler that succeeds always redirects. A failure has changed nothing, so it is not remembered.
async fn run_unless_done(destination: Arc<OnceCell<HeaderValue>>, request: Request, next: Next) -> Response {
    let run_handler = || async move {
        let response = next.run(request).await;
        let location = response.headers().get(LOCATION).cloned();
        location.ok_or(response)
    };
    match destination.get_or_try_init(run_handler).await {
        Ok(location) => (StatusCode::SEE_OTHER, [(LOCATION, location.clone())]).into_response(),
        Err(failure) => failure,
    }
}
