//! What surrounds every page.

use maud::{DOCTYPE, Markup, Render, html};

use super::assets;
use super::link::Link;
use super::session::Visitor;

const SECTIONS: [(&str, &str); 4] =
    [("", "Overview"), ("causes", "Causes"), ("replays", "Replays"), ("silences", "Silences")];
pub const REFRESH_SECONDS: u32 = 5;

pub struct Page<'a> {
    pub title: &'a str,
    /// The path of the entry in the top bar that it belongs under.
    pub section: &'a str,
    pub refresh_seconds: u32,
}

impl<'a> Page<'a> {
    pub fn new(title: &'a str, section: &'a str) -> Self {
        Self { title, section, refresh_seconds: REFRESH_SECONDS }
    }

    pub fn render(self, visitor: &Visitor, content: Markup) -> Markup {
        let body = html! {
            a.skip href="#content" { "Skip to content" }
            header.top { div.width {
                (brand())
                nav aria-label="Sections" { @for (path, name) in SECTIONS {
                    a href=(Link::to(path)) aria-current=[(path == self.section).then_some("page")] { (name) }
                } }
                div.tools {
                    span.live title="This page updates by itself" { "Live" }
                    button #theme .quiet type="button" aria-label="Switch between light and dark" title="Light or dark" {
                        svg viewBox="0 0 16 16" aria-hidden="true" {
                            circle cx="8" cy="8" r="6.25" {}
                            path d="M8 2a6 6 0 0 1 0 12z" {}
                        }
                    }
                    @if visitor.has_token {
                        form method="post" action=(Link::to("sign-out")) {
                            button.quiet title={ "Signed in as " (visitor.caller.name) } { "Sign out" }
                        }
                    }
                }
            } }
            p #stale role="alert" hidden {}
            main #content data-refresh=(self.refresh_seconds) { (content) }
            div #tip hidden {}
            footer.width { "dlqd " (env!("CARGO_PKG_VERSION")) " · Times are in " span #zone { "UTC" } }
        };
        document(self.title, body)
    }
}

/// A page with no data on it, for someone who may not be signed in.
pub fn notice(title: &str, content: Markup) -> Markup {
    document(title, html! { main.notice { (brand()) section.card { h1 { (title) } (content) } } })
}

/// The band at the top of a page: where it is, what it is, and what can be done.
pub fn heading(trail: Markup, title: impl Render, about: Markup, actions: Markup) -> Markup {
    html! { header.heading { div.width {
        div.titles { nav.trail aria-label="Breadcrumb" { (trail) } h1 { (title) } div.about { (about) } }
        div #actions .actions { (actions) }
    } } }
}

/// The band for a page that lists things.
pub fn list_heading(title: &str, about: &str) -> Markup {
    heading(html! {}, title, html! { (about) }, html! {})
}

pub fn card(id: &str, title: &str, aside: impl Render, content: Markup) -> Markup {
    html! { section.card id=(id) { header { h2 { (title) } div.aside { (aside) } } (content) } }
}

fn brand() -> Markup {
    html! { a.brand href=(Link::home()) { img src=(assets::link("icon.svg")) alt="" width="24" height="24"; "dlqd" } }
}

fn document(title: &str, body: Markup) -> Markup {
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) " · dlqd" }
                link rel="icon" href=(assets::link("icon.svg"));
                link rel="stylesheet" href=(assets::link("style.css"));
                script src=(assets::link("live.js")) {}
            }
            body { (body) }
        }
    }
}
