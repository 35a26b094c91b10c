//! Splits a long list into numbered pages, so that the HTML stays light with thousands of rows.

use maud::{Markup, html};
use serde::Deserialize;

use super::format;
use super::link::Link;

/// More rows save clicks, but the browser fetches all of them again at each update.
const PAGE_SIZE: usize = 50;

/// The query string of a list that has no parameter but its page number.
#[derive(Deserialize)]
pub struct PageQuery {
    #[serde(default)]
    pub page: usize,
}

/// One page of a list.
pub struct Paged<'a, T> {
    pub items: &'a [T],
    /// The first page is 1.
    number: usize,
    last_number: usize,
    total_items: usize,
}

impl<'a, T> Paged<'a, T> {
    /// A `number` that is out of range gives the nearest page, since the list may have shrunk.
    pub fn new(all: &'a [T], number: usize) -> Self {
        let last_number = all.len().div_ceil(PAGE_SIZE).max(1);
        let number = number.clamp(1, last_number);
        let items = all.chunks(PAGE_SIZE).nth(number - 1).unwrap_or_default();
        Self { items, number, last_number, total_items: all.len() }
    }

    /// The links to the previous and the next page. `noun` names one item. Empty if there is only one page.
    pub fn links(&self, noun: &str, here: &Link) -> Markup {
        let to_page = |number: usize| here.set("page", Some(&number.to_string()));
        html! { @if self.last_number > 1 { nav.more aria-label="Pages" {
            span { "Page " (self.number) " of " (self.last_number) " · " (format::counted(self.total_items as u64, noun)) }
            @if self.number > 1 { a.button data-key="previous" href=(to_page(self.number - 1)) { "Previous" } }
            @if self.number < self.last_number { a.button data-key="next" href=(to_page(self.number + 1)) { "Next" } }
        } } }
    }
}
