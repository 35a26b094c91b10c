//! Single dead letters: the row that each has, its status, and the one selection by which people choose rows.
//!
//! This module holds the types and the rules, and does no I/O. `ledger::letters` stores and finds the rows, and
//! `engine::letters` has the queries that the API, the commands and the page call.

mod breakdown;
mod csv;
mod filter;
mod selection;
mod status;
mod view;
pub mod words;

pub use self::csv::{LetterCsv, breakdown_csv};
pub use breakdown::{Breakdown, BreakdownCounter, BreakdownRequest, FieldBreakdown, MAX_FIELDS};
pub use filter::{Filter, IncidentPart, IncidentScope, LetterGroup, NamedRow, RowText};
pub use selection::{FieldValue, Selection, SelectionError, parse_nature};
pub use status::{LetterStatus, LetterTarget, PlacedChange, RowUpdate, StatusChange, StatusCounts};
pub use view::{HistoryEntry, HistoryKind, LetterDetail, LetterId, LetterPage, LetterView, PayloadFields};
