//! Builds the relative links between pages.
//!
//! The names of queues and job types travel in the query string, where any character can be escaped safely.

use axum::http::{Method, Uri};
use axum::response::Redirect;
use maud::Render;
use serde::Deserialize;
use url::form_urlencoded;

use crate::engine::{ChartQuery, Range};
use crate::letters::{LetterId, Selection};
use crate::model::{Alert, CauseId, Globs, Name};

/// The pages that a form may return to. Any other target becomes the overview, so no link can redirect elsewhere.
const PAGES: [&str; 14] = [
    "",
    "incidents",
    "incident",
    "alerts",
    "queue",
    "causes",
    "cause",
    "letters",
    "letter",
    "throttles",
    "replays",
    "replay",
    "silences",
    "audit-trail",
];

/// A relative address, such as `./queue?source=main&queue=billing`.
#[derive(Clone, Debug, PartialEq)]
pub struct Link(String);

impl Link {
    pub fn to(page: &str) -> Self {
        Self(format!("./{page}"))
    }

    pub fn home() -> Self {
        Self::to("")
    }

    pub fn queue(source: &str, queue: &str) -> Self {
        Self::to("queue").with("source", source).with("queue", queue)
    }

    pub fn cause(id: &str) -> Self {
        Self::to("cause").with("id", id)
    }

    pub fn letter(id: LetterId) -> Self {
        Self::to("letter").with("id", &id.to_string())
    }

    /// The list of the dead letters in a masked selection.
    pub fn letters(selection: &Selection) -> Self {
        Self::to("letters").with_selection(selection)
    }

    /// The same dead letters as a CSV file.
    pub fn letters_csv(selection: &Selection) -> Self {
        Self::to("v1/letters").with_selection(selection).with("format", "csv")
    }

    pub fn incident(id: &str) -> Self {
        Self::to("incident").with("id", id)
    }

    pub fn replay(id: &str) -> Self {
        Self::to("replay").with("id", id)
    }

    /// The link to the address of a request that matched one of the page's routes.
    pub fn same_as(uri: &Uri) -> Self {
        Self::to(uri.path().trim_start_matches('/')).with_query(uri.query().unwrap_or_default())
    }

    /// The page that the visitor is on. For a form or the sign-in page, it is the one that the parameter `back` names.
    pub fn of_request(method: &Method, uri: &Uri) -> Self {
        let query = uri.query().unwrap_or_default();
        if *method == Method::GET && !matches!(uri.path(), "/sign-in" | "/oidc-start") {
            return Self::own_page(uri.path(), query);
        }
        let Some((_, back)) = parameters(query).find(|(key, _)| key == "back") else { return Self::home() };
        Self::own(&back)
    }

    /// The link to an address that came from a request. It leads to the overview unless that is one of our pages.
    pub fn own(address: &str) -> Self {
        let (path, query) = address.split_once('?').unwrap_or((address, ""));
        Self::own_page(path, query)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Adds a parameter.
    pub fn with(mut self, key: &str, value: &str) -> Self {
        if !self.0.contains('?') {
            self.0.push('?');
        }
        let query_start = self.0.find('?').map_or(0, |mark| mark + 1);
        Self(form_urlencoded::Serializer::for_suffix(self.0, query_start).append_pair(key, value).finish())
    }

    /// Adds the parameters of a selection.
    pub fn with_selection(self, selection: &Selection) -> Self {
        selection.to_pairs().iter().fold(self, |link, (key, value)| link.with(key, value))
    }

    /// Adds a parameter if it has a value.
    pub fn with_optional(self, key: &str, value: Option<&str>) -> Self {
        match value {
            Some(value) => self.with(key, value),
            None => self,
        }
    }

    /// Replaces a parameter or, with `None`, removes it.
    pub fn set(&self, key: &str, value: Option<&str>) -> Self {
        let (page, query) = self.0.split_once('?').unwrap_or((&self.0, ""));
        let others = parameters(query).filter(|(other, _)| other != key);
        others.fold(Self(page.into()), |link, (key, value)| link.with(&key, &value)).with_optional(key, value)
    }

    /// Adds the page to return to. It is for the address of a form.
    pub fn back_to(self, page: &Self) -> Self {
        self.with("back", &page.0)
    }

    /// The same target, as seen from an address that is `folders` below the pages.
    pub fn up(self, folders: usize) -> Self {
        Self("../".repeat(folders) + &self.0)
    }

    pub fn redirect(&self) -> Redirect {
        Redirect::to(&self.0)
    }

    fn own_page(path: &str, query: &str) -> Self {
        let page = path.trim_start_matches(['.', '/']);
        if PAGES.contains(&page) { Self::to(page).with_query(query) } else { Self::home() }
    }

    /// Adds every parameter of `query`. Each is escaped anew, since the text comes from a request.
    fn with_query(self, query: &str) -> Self {
        parameters(query).fold(self, |link, (key, value)| link.with(&key, &value))
    }
}

impl Render for Link {
    fn render_to(&self, buffer: &mut String) {
        self.0.render_to(buffer);
    }
}

fn parameters(query: &str) -> form_urlencoded::Parse<'_> {
    form_urlencoded::parse(query.as_bytes())
}

/// What a page or a form is about. Its names are exact names, never patterns.
#[derive(Clone, Default, Deserialize)]
pub struct Subject {
    pub source: Option<Name>,
    pub queue: Option<Name>,
    pub job_type: Option<Name>,
    pub cause: Option<CauseId>,
}

impl Subject {
    /// The source, queue and job type of an alert.
    pub fn of_alert(alert: &Alert) -> Self {
        let Alert { source, queue, job_type, .. } = alert.clone();
        Self { source: Some(source), queue, job_type, cause: None }
    }

    /// The link to `page`, with this subject in its query string.
    pub fn link(&self, page: &str) -> Link {
        Link::to(page)
            .with_optional("source", self.source.as_deref())
            .with_optional("queue", self.queue.as_deref())
            .with_optional("job_type", self.job_type.as_deref())
            .with_optional("cause", self.cause.as_deref())
    }

    /// The dead letters of this subject.
    pub fn selection(&self) -> Selection {
        Selection {
            source: self.source.clone(),
            queue: Globs::literal(self.queue.as_deref()),
            job_type: Globs::literal(self.job_type.as_deref()),
            causes: self.cause.iter().cloned().collect(),
            ..Selection::default()
        }
    }

    pub fn chart_query(&self, range: Range) -> ChartQuery {
        let Self { source, queue, job_type, cause } = self.clone();
        ChartQuery { source, queue, job_type, cause, range }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_form_returns_only_to_one_of_our_pages() {
        let after = |back: &str| {
            let uri = Link::to("sign-in").with("back", back).0[1..].parse().unwrap();
            Link::of_request(&Method::POST, &uri).0
        };
        assert_eq!(after("./queue?queue=a%2Fb%23%EA%B0%80"), "./queue?queue=a%2Fb%23%EA%B0%80");
        assert_eq!(after("./cause?id=a\r\nb: c"), "./cause?id=a%0D%0Ab%3A+c");
        assert_eq!(after("//queue"), "./queue");
        for elsewhere in ["https://example.com/", "//example.com", "/\\example.com", "javascript:1", "../admin", ""] {
            assert_eq!(after(elsewhere), "./", "{elsewhere}");
        }
    }

    #[test]
    fn a_parameter_is_replaced_and_the_rest_kept() {
        let link = Link::queue("main", "a?b&c").with("range", "1h");
        assert_eq!(link.set("range", Some("7d")).0, "./queue?source=main&queue=a%3Fb%26c&range=7d");
        assert_eq!(Link::home().with("page", "2").set("page", None), Link::home());
    }
}
