//! The files that are compiled in. They hold no data, so anyone may fetch them.

use std::hash::BuildHasher;
use std::sync::LazyLock;

use axum::Router;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::routing::get;

use super::link::Link;
use crate::http::App;

const STYLE: &str = concat!(
    include_str!("style/base.css"),
    include_str!("style/frame.css"),
    include_str!("style/parts.css"),
    include_str!("style/charts.css"),
    include_str!("style/forms.css"),
    include_str!("style/narrow.css"),
);
const FILES: [(&str, &str, &str); 3] = [
    ("/style.css", "text/css; charset=utf-8", STYLE),
    ("/live.js", "text/javascript; charset=utf-8", include_str!("live.js")),
    ("/icon.svg", "image/svg+xml", include_str!("icon.svg")),
];

pub fn routes() -> Router<App> {
    FILES.into_iter().fold(Router::new(), |router, (path, kind, text)| {
        router.route(path, get(([(CONTENT_TYPE, kind), (CACHE_CONTROL, "max-age=31536000, immutable")], text)))
    })
}

/// The link changes with the contents, so that a browser can keep each file for good.
pub fn link(name: &str) -> Link {
    static VERSION: LazyLock<String> =
        LazyLock::new(|| format!("{:x}", foldhash::quality::FixedState::default().hash_one(FILES)));
    Link::to(name).with("v", &VERSION)
}
