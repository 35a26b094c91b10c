//! An admin's view of one dead letter's payload, and the card that offers it and lists who has looked.

use maud::{Markup, html};

use super::letter::{self, LetterPageQuery};
use crate::engine::TrailAction;
use crate::http::{ApiError, QueryParams};
use crate::letters::LetterView;
use crate::model::Time;
use crate::web::layout::{self, Page};
use crate::web::link::Link;
use crate::web::session::{Admin, Visitor};
use crate::web::{controls, format};

/// How many views of one payload are listed. The audit trail has them all.
const MAX_LISTED_VIEWS: u32 = 20;

/// Fetches the payload and shows it. It answers a form and not a link, so that no browser fetches it ahead or again.
pub async fn show(
    Admin(visitor): Admin,
    QueryParams(LetterPageQuery { id }): QueryParams<LetterPageQuery>,
) -> Result<Markup, ApiError> {
    let letter = visitor.caller.letter(id).await?.letter;
    let payload = visitor.caller.view_payload(&letter).await?;
    let text = html! {
        div.inset { pre { (payload) } }
        p.more { span { "This was read from the broker just now, and is not stored. dlqd has recorded that you viewed it." } }
    };
    let content = html! {
        (letter::heading(&letter, html! { a.button href=(Link::letter(id)) { "Back to the dead letter" } }))
        div.width.stack { (layout::card("payload", "Payload", html! { small { "Personal data is masked" } }, text)) }
    };
    Ok(Page { title: &letter::title(&letter), section: "letters", refresh_seconds: 0 }.render(&visitor, content))
}

/// The card with the button and the record of views. It is empty where there is neither.
pub async fn card(letter: &LetterView, visitor: &Visitor, now: Time) -> Result<Markup, ApiError> {
    let views = visitor.caller.actions_on(&letter.id.to_string(), TrailAction::ViewPayload, MAX_LISTED_VIEWS).await?;
    let is_offered = visitor.caller.check_payload_offered(letter).is_ok();
    // The form has no submission id, because each time that it is sent is a view.
    let button = html! { form method="post" action=(Link::to("payload").with("id", &letter.id.to_string()).back_to(&visitor.here)) {
        button { "View payload" }
    } };
    let offer = html! { @if is_offered { (controls::for_admin(visitor, "View payload", button)) } };
    let content = html! { ul.rows {
        @for view in &views { li { span { "Viewed by " b { (view.by) } } small { (format::ago(view.at, now)) } } }
        @if views.is_empty() { li { small { "It is read from the broker and masked. Each view is recorded." } } }
    } };
    Ok(html! { @if is_offered || !views.is_empty() { (layout::card("payload", "Payload", offer, content)) } })
}
