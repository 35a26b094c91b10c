//! Tells one submission of a form from another.

use maud::{Markup, html};

/// A hidden field with a fresh id. Every form that changes something must hold one.
pub fn id_field() -> Markup {
    html! { input type="hidden" name="submission" value=(format!("{:032x}", fastrand::u128(..))); }
}
