//! Says who was affected: counts the values that the kept fields have among some dead letters.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{LetterStatus, PayloadFields, StatusCounts};

/// The memory for distinct values, over all fields. It holds about 400,000 short ones. Later ones are not counted.
const MAX_VALUE_BYTES: usize = 32 << 20;
/// About how much memory a value takes, apart from its text.
const BYTES_PER_VALUE: usize = 64;
/// The most fields that are counted at once. Only senders of pushed events can make up more.
pub const MAX_FIELDS: usize = 100;
/// A value is pointed out when this share of the dead letters has it. Less would also point out a shop's main currency.
const NEARLY_ALL: f64 = 0.9;
/// Fewer dead letters than this can share a value by chance.
const MIN_LETTERS_FOR_HINT: u64 = 5;

/// What to count.
#[derive(Clone, Debug)]
pub struct BreakdownRequest {
    /// The kept fields to count. With none, all are counted.
    pub fields: Vec<String>,
    /// How many of the most frequent values of each field to give.
    pub top: usize,
    /// Counts only this many of the newest dead letters. A million take about half a second.
    pub max_letters: u64,
}

/// The statuses and kept values of the selected dead letters.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Breakdown {
    /// How many dead letters were counted.
    pub total: u64,
    /// False when there are more, and only the newest were counted.
    pub complete: bool,
    pub statuses: StatusCounts,
    pub fields: Vec<FieldBreakdown>,
    /// What could be kept, for each source of the selection that keeps nothing.
    pub payload_fields: Vec<PayloadFields>,
}

/// The values of one kept field.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct FieldBreakdown {
    pub field: String,
    /// How many different values it has. Masked values are told apart by their hashes.
    pub distinct: u64,
    /// False when there were too many values to count. `distinct` is then a lower bound.
    pub distinct_complete: bool,
    /// How many of the dead letters do not have the field.
    pub missing: u64,
    /// The most frequent values first.
    pub top: Vec<ValueCount>,
    /// A sentence such as "98% have currency = KRW", when nearly all share one value.
    pub hint: Option<String>,
}

/// A value, and how many dead letters have it. The value can be given to `where` as it is, even if it is masked.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ValueCount {
    pub value: String,
    pub count: u64,
}

/// Builds a `Breakdown` from one dead letter at a time.
pub struct BreakdownCounter {
    request: BreakdownRequest,
    statuses: StatusCounts,
    fields: BTreeMap<String, FieldCounter>,
    value_bytes: usize,
}

#[derive(Default)]
struct FieldCounter {
    counts: HashMap<Box<str>, u64>,
    present: u64,
    has_overflowed: bool,
}

impl BreakdownCounter {
    pub fn new(request: BreakdownRequest) -> Self {
        let fields = request.fields.iter().map(|field| (field.clone(), FieldCounter::default())).collect();
        Self { request, statuses: StatusCounts::default(), fields, value_bytes: 0 }
    }

    pub fn is_full(&self) -> bool {
        self.statuses.total() >= self.request.max_letters
    }

    pub fn add(&mut self, status: LetterStatus, fields: &[(&str, &str)]) {
        self.statuses.add(status, 1);
        for &(field, value) in fields {
            if self.request.fields.is_empty() && self.fields.len() < MAX_FIELDS && !self.fields.contains_key(field) {
                self.fields.insert(field.into(), FieldCounter::default());
            }
            let Some(counter) = self.fields.get_mut(field) else { continue };
            counter.present += 1;
            if let Some(count) = counter.counts.get_mut(value) {
                *count += 1;
            } else if self.value_bytes < MAX_VALUE_BYTES {
                self.value_bytes += value.len() + BYTES_PER_VALUE;
                counter.counts.insert(value.into(), 1);
            } else {
                counter.has_overflowed = true;
            }
        }
    }

    pub fn finish(self, complete: bool) -> Breakdown {
        let total = self.statuses.total();
        let fields = self.fields.into_iter().map(|(field, counter)| counter.finish(field, total, self.request.top));
        Breakdown { total, complete, statuses: self.statuses, fields: fields.collect(), payload_fields: Vec::new() }
    }
}

impl FieldCounter {
    fn finish(self, field: String, total: u64, top: usize) -> FieldBreakdown {
        let mut values: Vec<_> = self.counts.into_iter().map(|(value, count)| (Reverse(count), value)).collect();
        values.sort_unstable();
        let mut hint = None;
        if let Some((Reverse(count), value)) = values.first()
            && total >= MIN_LETTERS_FOR_HINT
            && *count as f64 >= NEARLY_ALL * total as f64
        {
            // The share is rounded down, so that 100% means all.
            hint = Some(format!("{}% have {field} = {value}", count * 100 / total));
        }
        let distinct = values.len() as u64;
        let top = values.into_iter().take(top).map(|(Reverse(count), value)| ValueCount { value: value.into(), count });
        FieldBreakdown {
            field,
            distinct,
            distinct_complete: !self.has_overflowed,
            missing: total - self.present,
            top: top.collect(),
            hint,
        }
    }
}
