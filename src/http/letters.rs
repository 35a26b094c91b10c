//! The API routes that list, show and count single dead letters.
//!
//! Each takes its parameters from the URL. The list and the breakdown also take them as a form in a POST, which keeps a
//! searched address out of the logs of proxies.

use std::collections::BTreeSet;
use std::str::FromStr;

use axum::body::{Body, Bytes};
use axum::extract::{FromRequest, Path, Request};
use axum::http::header::{CONTENT_DISPOSITION, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use futures_util::{StreamExt, stream};
use utoipa::OpenApi;
use utoipa::openapi::path::{Parameter, ParameterBuilder, ParameterIn};
use utoipa::openapi::{ObjectBuilder, Type};

use super::access::{Caller, Can, CanRead};
use super::{ApiError, App, MAX_BODY_BYTES, ReceivedBody};
use crate::engine::LettersError;
use crate::letters::{
    Breakdown, BreakdownRequest, LetterCsv, LetterDetail, LetterId, LetterPage, Selection, SelectionError,
    breakdown_csv,
};
use crate::model::Time;

const DEFAULT_PAGE: usize = 50;
/// The most rows in a page of JSON, and in each piece of a CSV file. More would take more memory for each request.
pub const MAX_LETTERS_PER_PAGE: usize = 1000;
const DEFAULT_TOP: usize = 10;

#[derive(OpenApi)]
#[openapi(paths(list, show, breakdown))]
pub struct LettersApi;

pub fn routes() -> Router<App> {
    Router::new()
        .route("/v1/letters", get(list).post(list))
        .route("/v1/letters/breakdown", get(breakdown).post(breakdown))
        .route("/v1/letters/{id}", get(show))
}

/// The parameters of a request: a selection, and what to do with it.
#[derive(Default)]
struct LetterParams {
    selection: Selection,
    before: Option<LetterId>,
    limit: Option<usize>,
    by: Vec<String>,
    wants_csv: bool,
}

impl<S: Sync> FromRequest<S> for LetterParams {
    type Rejection = ApiError;

    /// An unknown parameter is refused, because ignoring a misspelt filter would select too much.
    async fn from_request(request: Request, _: &S) -> Result<Self, ApiError> {
        let query = request.uri().query().unwrap_or_default().to_owned();
        let body = ReceivedBody::read(request.into_body(), MAX_BODY_BYTES).await?;
        let mut params = Self::default();
        for (name, value) in url::form_urlencoded::parse(query.as_bytes()).chain(url::form_urlencoded::parse(&body)) {
            match (&*name, &*value) {
                ("before", id) => params.before = Some(id.parse()?),
                ("limit", count) => {
                    let invalid = |_| ApiError::bad_request("the parameter \"limit\" takes a whole number");
                    params.limit = Some(usize::from_str(count).map_err(invalid)?);
                }
                ("by", field) => params.by.push(field.into()),
                ("format", "csv" | "json") => params.wants_csv = value == "csv",
                ("format", _) => return Err(ApiError::bad_request("the parameter \"format\" takes json or csv")),
                (name, value) if params.selection.set(name, value, Time::now())? => {}
                _ => {
                    let known = Selection::PARAMETERS.join(", ");
                    let message = format!("a parameter is unknown: use {known}, before, limit, by or format");
                    return Err(ApiError::bad_request(message));
                }
            }
        }
        Ok(params)
    }
}

/// Describes the parameters of a selection in the OpenAPI document.
struct SelectionParamsDoc;

impl utoipa::IntoParams for SelectionParamsDoc {
    fn into_params(_: impl Fn() -> Option<ParameterIn>) -> Vec<Parameter> {
        let describe = |name| {
            let text = ObjectBuilder::new().schema_type(Type::String).build();
            ParameterBuilder::new().name(name).parameter_in(ParameterIn::Query).schema(Some(text)).build()
        };
        Selection::PARAMETERS.map(describe).into()
    }
}

/// List dead letters, newest first. A POST takes the same parameters as a form. Scope: read.
#[utoipa::path(
    get, path = "/v1/letters",
    params(
        SelectionParamsDoc,
        ("before" = Option<String>, Query, description = "The value of `next` in the previous page"),
        ("limit" = Option<usize>, Query, description = "For JSON 50 by default and at most 1,000. For CSV all by default"),
        ("format" = Option<String>, Query, description = "json or csv"),
    ),
    responses((status = 200, body = LetterPage), (status = 400)),
)]
async fn list(Can(caller): CanRead, params: LetterParams) -> Result<Response, ApiError> {
    let LetterParams { selection, before, limit, wants_csv, .. } = params;
    if wants_csv {
        return letters_as_csv(caller, selection, before, limit.unwrap_or(usize::MAX)).await;
    }
    let limit = limit.unwrap_or(DEFAULT_PAGE);
    if limit > MAX_LETTERS_PER_PAGE {
        return Err(ApiError::bad_request(format!("a page holds at most {MAX_LETTERS_PER_PAGE} dead letters")));
    }
    Ok(Json(caller.letters(&selection, before, limit).await?).into_response())
}

/// Get one dead letter, with its stack trace and the history of its job. Scope: read.
#[utoipa::path(
    get, path = "/v1/letters/{id}",
    params(("id" = String, Path, description = "The id of a row, such as dl_42")),
    responses((status = 200, body = LetterDetail), (status = 404)),
)]
async fn show(Can(caller): CanRead, Path(id): Path<String>) -> Result<Json<LetterDetail>, ApiError> {
    Ok(Json(caller.letter(id.parse()?).await?))
}

/// Count the statuses and the kept values of dead letters. A POST takes the same parameters as a form. Scope: read.
#[utoipa::path(
    get, path = "/v1/letters/breakdown",
    params(
        SelectionParamsDoc,
        ("by" = Option<String>, Query, description = "A kept field. Without it, all are counted"),
        ("limit" = Option<usize>, Query, description = "How many values of each field. For JSON 10 by default, for CSV all"),
        ("format" = Option<String>, Query, description = "json or csv"),
    ),
    responses((status = 200, body = Breakdown), (status = 400)),
)]
async fn breakdown(Can(caller): CanRead, params: LetterParams) -> Result<Response, ApiError> {
    let top = params.limit.unwrap_or(if params.wants_csv { usize::MAX } else { DEFAULT_TOP });
    let request = BreakdownRequest { fields: params.by, top, max_letters: u64::MAX };
    let breakdown = caller.breakdown(&params.selection, request).await?;
    if !params.wants_csv {
        return Ok(Json(breakdown).into_response());
    }
    if breakdown.fields.iter().any(|field| !field.distinct_complete) {
        // A file has no place to say that values are missing from it.
        return Err(ApiError::bad_request("there are too many different values to list: select fewer dead letters"));
    }
    Ok(csv_response(breakdown_csv(&breakdown).into()))
}

/// Answers with up to `limit` selected dead letters as a CSV file. It is sent in pieces, so its size does not matter.
async fn letters_as_csv(
    caller: Caller,
    selection: Selection,
    before: Option<LetterId>,
    limit: usize,
) -> Result<Response, ApiError> {
    // Rows that arrive from now on are left out, so that the header has a column for every field.
    let newest = caller.letters(&selection, before, 0).await?.next;
    let fields: BTreeSet<String> = caller.kept_fields(&selection, newest, limit).await?;
    let csv = LetterCsv::new(fields);
    let header = stream::iter([Ok(Bytes::from(csv.header()))]);
    let export = CsvExport { caller, selection, csv, next: newest, rows_left: limit };
    Ok(csv_response(Body::from_stream(header.chain(stream::try_unfold(export, CsvExport::next_piece)))))
}

/// A CSV file that is being sent.
struct CsvExport {
    caller: Caller,
    selection: Selection,
    csv: LetterCsv,
    /// Where the next piece starts. `None` at the end.
    next: Option<LetterId>,
    rows_left: usize,
}

impl CsvExport {
    async fn next_piece(mut self) -> Result<Option<(Bytes, Self)>, ApiError> {
        if self.next.is_none() || self.rows_left == 0 {
            return Ok(None);
        }
        let page = self.caller.letters(&self.selection, self.next, self.rows_left.min(MAX_LETTERS_PER_PAGE)).await?;
        self.next = page.next;
        self.rows_left -= page.letters.len();
        Ok(Some((self.csv.rows(&page.letters).into(), self)))
    }
}

fn csv_response(body: Body) -> Response {
    let headers =
        [(CONTENT_TYPE, "text/csv; charset=utf-8"), (CONTENT_DISPOSITION, "attachment; filename=\"dead-letters.csv\"")];
    (headers, body).into_response()
}

impl From<SelectionError> for ApiError {
    fn from(error: SelectionError) -> Self {
        Self::bad_request(error)
    }
}

impl From<LettersError> for ApiError {
    fn from(error: LettersError) -> Self {
        match error {
            LettersError::Selection(error) => error.into(),
            LettersError::Ledger(error) => error.into(),
            LettersError::Stopped(error) => error.into(),
        }
    }
}
