//! Relative links. Names travel in the query string, where any character is safe.

use axum::http::{Method, Uri};
use axum::response::Redirect;
use maud::Render;
use serde::Deserialize;
use url::form_urlencoded;

use crate::engine::{ChartQuery, Range};
use crate::model::{Alert, CauseId, Name};

const PAGES: [&str; 7] = ["", "queue", "causes", "cause", "replays", "replay", "silences"];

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

    pub fn replay(id: &str) -> Self {
        Self::to("replay").with("id", id)
    }

    /// The page that a request is for or, if it sends a form, came from. Whatever it claims, that is one of ours.
    pub fn of_request(method: &Method, uri: &Uri) -> Self {
        let query = uri.query().unwrap_or_default();
        let is_page = *method == Method::GET && uri.path() != "/sign-in";
        let back = pairs(query).find(|(key, _)| key == "back").map(|(_, back)| back);
        let (path, query) = match &back {
            Some(back) if !is_page => back.split_once('?').unwrap_or((back, "")),
            _ if is_page => (uri.path(), query),
            _ => return Self::home(),
        };
        match PAGES.into_iter().find(|page| *page == path.trim_start_matches(['.', '/'])) {
            Some(page) => pairs(query).fold(Self::to(page), |link, (key, value)| link.with(&key, &value)),
            None => Self::home(),
        }
    }

    pub fn with(mut self, key: &str, value: &str) -> Self {
        let start = self.0.find('?').unwrap_or_else(|| {
            self.0.push('?');
            self.0.len() - 1
        });
        Self(form_urlencoded::Serializer::for_suffix(self.0, start + 1).append_pair(key, value).finish())
    }

    /// Replaces or removes one parameter.
    pub fn set(&self, key: &str, value: Option<&str>) -> Self {
        let (page, query) = self.0.split_once('?').unwrap_or((&self.0, ""));
        let others = pairs(query).filter(|(other, _)| other != key);
        others.fold(Self(page.into()), |link, (key, value)| link.with(&key, &value)).maybe(key, value)
    }

    pub fn maybe(self, key: &str, value: Option<&str>) -> Self {
        value.into_iter().fold(self, |link, value| link.with(key, value))
    }

    /// For a form's action: where to go afterwards.
    pub fn back_to(self, page: &Self) -> Self {
        self.with("back", &page.0)
    }

    pub fn redirect(&self) -> Redirect {
        Redirect::to(&self.0)
    }
}

impl Render for Link {
    fn render_to(&self, buffer: &mut String) {
        self.0.render_to(buffer);
    }
}

fn pairs(query: &str) -> form_urlencoded::Parse<'_> {
    form_urlencoded::parse(query.as_bytes())
}

/// What a page or a form is about, by exact names.
#[derive(Clone, Default, Deserialize)]
pub struct Subject {
    pub source: Option<Name>,
    pub queue: Option<Name>,
    pub job_type: Option<Name>,
    pub cause: Option<CauseId>,
}

impl Subject {
    pub fn of_alert(alert: &Alert) -> Self {
        let Alert { source, queue, job_type, .. } = alert.clone();
        Self { source: Some(source), queue, job_type, cause: None }
    }

    pub fn link(&self, page: &str) -> Link {
        let parts =
            [("source", &self.source), ("queue", &self.queue), ("job_type", &self.job_type), ("cause", &self.cause)];
        parts.into_iter().fold(Link::to(page), |link, (key, name)| link.maybe(key, name.as_deref()))
    }

    pub fn chart(&self, range: Range) -> ChartQuery {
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
