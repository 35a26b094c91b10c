//! The parts that all pages share: the HTML document, the top bar, the heading, and cards.

use maud::{DOCTYPE, Markup, PreEscaped, Render, html};

use super::link::Link;
use super::session::Visitor;
use super::{assets, format, letters};
use crate::model::printable_lines;

/// The entries of the top bar: each one's path and label.
const SECTIONS: [(&str, &str); 9] = [
    ("", "Overview"),
    ("incidents", "Incidents"),
    ("alerts", "Alerts"),
    ("causes", "Causes"),
    ("letters", "Dead letters"),
    ("throttles", "Throttles"),
    ("replays", "Replays"),
    ("silences", "Silences"),
    ("audit-trail", "Audit trail"),
];
/// How often an open page updates itself. More often gives fresher figures, and more work for the engine.
pub const REFRESH_SECONDS: u32 = 5;

/// A page with the top bar, which updates itself.
pub struct Page<'a> {
    pub title: &'a str,
    /// The path of the top bar's entry that the page belongs under.
    pub section: &'a str,
    /// With 0, the page does not update itself.
    pub refresh_seconds: u32,
}

impl<'a> Page<'a> {
    pub fn new(title: &'a str, section: &'a str) -> Self {
        Self { title, section, refresh_seconds: REFRESH_SECONDS }
    }

    /// The whole document. The script fills in `#stale`, `#tip` and `#zone`.
    pub fn render(self, visitor: &Visitor, content: Markup) -> Markup {
        let body = html! {
            a.skip href="#content" { "Skip to content" }
            (self.top_bar(visitor))
            p #stale role="alert" hidden {}
            main #content data-refresh=[(self.refresh_seconds > 0).then_some(self.refresh_seconds)] { (content) }
            div #tip hidden {}
            footer.width {
                "dlqd " (env!("CARGO_PKG_VERSION")) " · Times are in " span #zone { "UTC" }
                @if visitor.is_signed_in { " · Signed in as " bdi { (visitor.caller.name) } }
                @if let Some(queues) = visitor.caller.read_limit() { " · You see only " (queues) }
            }
        };
        document(self.title, 0, body)
    }

    fn top_bar(&self, visitor: &Visitor) -> Markup {
        html! { header.top { div.width {
            (logo(0))
            nav aria-label="Sections" { @for (path, label) in SECTIONS {
                a href=(Link::to(path)) aria-current=[(path == self.section).then_some("page")] { (label) }
            } }
            (letters::search_box())
            div.tools {
                @if self.refresh_seconds > 0 { span.live title="This page updates by itself" { "Live" } }
                button #theme .quiet type="button" aria-label="Switch between light and dark" title="Light or dark" {
                    svg viewBox="0 0 16 16" aria-hidden="true" {
                        circle cx="8" cy="8" r="6.25" {}
                        path d="M8 2a6 6 0 0 1 0 12z" {}
                    }
                }
                @if visitor.is_signed_in {
                    form method="post" action=(Link::to("sign-out")) {
                        button.quiet { "Sign out" }
                    }
                }
            }
        } } }
    }
}

/// A small page with no top bar and no figures, which is safe to show to someone who is not signed in.
pub fn notice(title: &str, content: Markup) -> Markup {
    notice_in_folder(0, title, content)
}

/// A notice for an address such as `/a/b`, whose relative links must first go up `folders_deep` folders.
pub fn notice_in_folder(folders_deep: usize, title: &str, content: Markup) -> Markup {
    let body = html! { main.notice { (logo(folders_deep)) section.card { h1 { (title) } (content) } } };
    document(title, folders_deep, body)
}

/// The band at the top of a page: the breadcrumb trail, the title, a line about the subject, and the buttons.
pub fn heading(trail: Markup, title: impl Render, about: Markup, actions: Markup) -> Markup {
    html! { header.heading { div.width {
        div.titles { nav.trail aria-label="Breadcrumb" { (trail) } h1 { (title) } div.about { (about) } }
        div #actions .actions { (actions) }
    } } }
}

/// The heading of a page that lists things, which has no trail and no buttons.
pub fn list_heading(title: &str, about: &str) -> Markup {
    heading(html! {}, title, html! { (about) }, html! {})
}

/// A box with a title. `aside` goes to the right of the title.
pub fn card(id: &str, title: &str, aside: impl Render, content: Markup) -> Markup {
    html! { section.card id=(id) { header { h2 { (title) } div.aside { (aside) } } (content) } }
}

/// One of the choices in a `nav.segments`.
pub fn segment(label: &str, link: Link, is_chosen: bool) -> Markup {
    html! { a href=(link) aria-current=[is_chosen.then_some("true")] { (label) } }
}

/// The link under a list that shows only `shown` of its `total` rows. It adds `all=true` to the page's address.
pub fn show_all_link(total: usize, shown: usize, noun: &str, here: &Link) -> Markup {
    html! { @if total > shown {
        p.more { a href=(here.set("all", Some("true"))) { "Show all " (format::counted(total as u64, noun)) } }
    } }
}

fn logo(folders_deep: usize) -> Markup {
    html! { a.brand href=(Link::home().up(folders_deep)) {
        img src=(assets::link("icon.svg").up(folders_deep)) alt="" width="24" height="24";
        "dlqd"
    } }
}

fn document(title: &str, folders_deep: usize, body: Markup) -> Markup {
    let asset = |name: &str| assets::link(name).up(folders_deep);
    let document = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) " · dlqd" }
                link rel="icon" href=(asset("icon.svg"));
                link rel="stylesheet" href=(asset("style.css"));
                script src=(asset("live.js")) {}
            }
            body { (body) }
        }
    };
    // Dead letters lose their control characters when they arrive. This covers other text, such as a silence's reason.
    PreEscaped(printable_lines(&document.0).into_owned())
}
