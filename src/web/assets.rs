//! The style sheet, the script and the icon. They are compiled in and hold no data, so anyone may fetch them.

use std::hash::BuildHasher;
use std::sync::LazyLock;

use axum::Router;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::routing::get;

use super::link::Link;
use crate::http::App;

const STYLE: &str = concat!(
    include_str!("style/base.css"),
    include_str!("style/layout.css"),
    include_str!("style/parts.css"),
    include_str!("style/charts.css"),
    include_str!("style/forms.css"),
    include_str!("style/letters.css"),
    include_str!("style/narrow.css"),
);

#[derive(Hash)]
struct Asset {
    path: &'static str,
    content_type: &'static str,
    text: &'static str,
}

const ASSETS: [Asset; 3] = [
    Asset { path: "/style.css", content_type: "text/css; charset=utf-8", text: STYLE },
    Asset { path: "/live.js", content_type: "text/javascript; charset=utf-8", text: include_str!("live.js") },
    Asset { path: "/icon.svg", content_type: "image/svg+xml", text: include_str!("icon.svg") },
];

pub fn routes() -> Router<App> {
    let mut router = Router::new();
    for asset in ASSETS {
        let headers = [(CONTENT_TYPE, asset.content_type), (CACHE_CONTROL, "max-age=31536000, immutable")];
        router = router.route(asset.path, get((headers, asset.text)));
    }
    router
}

/// The link to an asset. It holds a hash of the contents, so that a browser can cache each version for ever.
pub fn link(name: &str) -> Link {
    static VERSION: LazyLock<String> =
        LazyLock::new(|| format!("{:x}", foldhash::quality::FixedState::default().hash_one(ASSETS)));
    Link::to(name).with("v", &VERSION)
}
