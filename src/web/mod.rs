//! The web page.

use axum::Router;

use crate::http::App;

pub fn routes() -> Router<App> {
    Router::new()
}
