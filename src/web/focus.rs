//! The links that narrow the overview to one owner or one source.

use std::collections::BTreeSet;

use maud::{Markup, html};

use super::layout;
use super::link::Link;
use crate::http::access::{Focus, View};

/// The owners and the sources among a visitor's queues.
pub struct FocusChoices {
    owners: BTreeSet<String>,
    sources: BTreeSet<String>,
    /// Whether choosing an owner would leave out some queue.
    owners_differ: bool,
}

impl FocusChoices {
    pub fn read(view: &View<'_>) -> Self {
        let owners: BTreeSet<Option<String>> = view.queues().map(|queue| view.queue_info(&queue.queue).owner).collect();
        Self {
            owners_differ: owners.len() > 1,
            owners: owners.into_iter().flatten().collect(),
            sources: view.sources().iter().map(|source| source.name.to_string()).collect(),
        }
    }

    /// A row of links for each filter that offers a choice, or that is in use.
    pub fn links(&self, focus: &Focus) -> Markup {
        let here = parameters(focus).fold(Link::home(), |link, (name, value)| link.with(name, value));
        let row = |label: &str, name: &str, choices: &BTreeSet<String>, chosen: &str| {
            html! { div.line { small { (label) } nav.segments aria-label=(label) {
                (layout::segment("All", here.set(name, None), chosen.is_empty()))
                @for choice in choices { (layout::segment(choice, here.set(name, Some(choice)), choice == chosen)) }
            } } }
        };
        let offers_owners = self.owners_differ || !focus.owner.is_empty();
        let offers_sources = self.sources.len() > 1 || !focus.source.is_empty();
        html! { @if offers_owners || offers_sources { div #filters .filters {
            @if offers_owners { (row("Owner", "owner", &self.owners, &focus.owner)) }
            @if offers_sources { (row("Source", "source", &self.sources, &focus.source)) }
        } } }
    }
}

/// The parameters of an address that ask for this focus.
pub fn parameters(focus: &Focus) -> impl Iterator<Item = (&'static str, &str)> {
    [("owner", focus.owner.as_str()), ("source", focus.source.as_str())]
        .into_iter()
        .filter(|(_, value)| !value.is_empty())
}
