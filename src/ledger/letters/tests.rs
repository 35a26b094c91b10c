//! Compares the ledger's rows with a plain list, across several segments, crashes and retention.

use std::sync::Arc;

use tempfile::TempDir;

use super::SEGMENT_ROWS;
use crate::ledger::{Ledger, LedgerConfig};
use crate::letters::LetterStatus::{self, Dead, Dismissed, Gone, Replayed, Unknown};
use crate::letters::{Filter, LetterTarget, PlacedChange, RowUpdate, Selection, StatusChange};
use crate::model::{Cause, Death, Event, Fact, LetterKey, Nature, RowDetail, Span, Time};

const START: Time = Time::from_millis(1_800_000_000_000);
const ERRORS: [&str; 3] = ["no currency", "gateway timeout", "주소가 없습니다"];

/// A ledger, and the status that each of its rows should have. Row `n` is job `n`, which died `n` ms after `START`.
struct Model {
    ledger: Option<Ledger>,
    statuses: Vec<LetterStatus>,
    /// The rows before this one have been deleted.
    first: usize,
    causes: [Arc<Cause>; 3],
    folder: TempDir,
}

/// The cause of row `n`. The third is rare.
fn cause_of(n: usize) -> usize {
    if n.is_multiple_of(9001) { 2 } else { n % 2 }
}

fn queue_of(n: usize) -> &'static str {
    if n.is_multiple_of(7) { "mail" } else { "orders" }
}

fn key_of(n: usize) -> LetterKey {
    LetterKey::from_position(0, n as u64)
}

fn time_of(n: usize) -> Time {
    START + Span::from_millis(n as i64)
}

impl Model {
    fn new() -> Self {
        let cause = |index: usize| {
            let title = ERRORS[index].into();
            let nature = if index == 1 { Nature::Transient } else { Nature::Persistent };
            Arc::new(Cause {
                id: format!("c{index}").into(),
                title,
                nature,
                nature_basis: None,
                class: None,
                function: None,
            })
        };
        let folder = TempDir::new().unwrap();
        let ledger = Some(Ledger::open(folder.path()).unwrap());
        Self { ledger, statuses: Vec::new(), first: 0, causes: [0, 1, 2].map(cause), folder }
    }

    fn ledger(&mut self) -> &mut Ledger {
        self.ledger.as_mut().unwrap()
    }

    fn event(&self, n: usize, seen_at: Time) -> Event {
        let death = Death {
            queue: queue_of(n).into(),
            origin: None,
            job_type: "job".into(),
            cause: self.causes[cause_of(n)].clone(),
            id: Some(format!("j{n}")),
            error: ERRORS[cause_of(n)].into(),
            count: 1,
            backlog: false,
            attempts: None,
            enqueued_at: None,
            first_failed_at: None,
            version: None,
            fields: [("user".into(), format!("u{}", n % 5000))].into(),
            identity: None,
            sample: None,
            detail: RowDetail { key: Some(key_of(n)), ..RowDetail::default() },
        };
        Event { fact: Fact::DeadLetter(death), at: time_of(n), seen_at, source: "main".into() }
    }

    fn add(&mut self, count: usize) {
        let numbers = self.statuses.len()..self.statuses.len() + count;
        let events: Vec<_> = numbers.clone().map(|n| self.event(n, time_of(numbers.end))).collect();
        self.statuses.resize(numbers.end, Dead);
        self.ledger().writes.journal(&events, Vec::new(), Vec::new());
        self.ledger().commit().unwrap();
    }

    /// Reports a change of the queue `orders`. `expected` gives the new status of each of its open rows.
    fn change(&mut self, change: StatusChange, expected: impl Fn(usize) -> Option<LetterStatus>) {
        self.ledger().writes.status_change(&"main".into(), &"orders".into(), change);
        for (n, status) in self.statuses.iter_mut().enumerate() {
            if queue_of(n) == "orders" && status.is_open() {
                *status = expected(n).unwrap_or(*status);
            }
        }
    }

    /// Commits, does one step of the background work, crashes, and then does all the rest.
    fn crash_and_settle(&mut self) {
        self.ledger().commit().unwrap();
        self.ledger().maintain(&LedgerConfig::default(), START).unwrap();
        self.ledger = None;
        self.ledger = Some(Ledger::open(self.folder.path()).unwrap());
        self.settle();
    }

    fn settle(&mut self) {
        self.ledger().maintain(&LedgerConfig::default(), START).unwrap();
        while self.ledger().has_maintenance_left() {
            self.ledger().maintain(&LedgerConfig::default(), START).unwrap();
        }
    }

    /// Checks two pages and the counts of a selection, which is given as a query string.
    #[track_caller]
    fn check(&mut self, query: &str, is_selected: impl Fn(usize, LetterStatus) -> bool) {
        let mut selection = Selection::default();
        for (name, value) in url::form_urlencoded::parse(query.as_bytes()) {
            assert!(selection.set(&name, &value, START).unwrap());
        }
        let filter = Filter::new(selection);
        let all_rows = self.statuses.iter().copied().enumerate().skip(self.first);
        let expected: Vec<_> = all_rows.rev().filter(|&(n, status)| is_selected(n, status)).collect();

        let reader = self.ledger().read();
        let first_page = reader.letters(&filter, None, 20).unwrap();
        assert!(first_page.total.is_none_or(|total| total == expected.len() as u64), "{query}");
        let mut found = first_page.letters;
        found.extend(
            first_page.next.into_iter().flat_map(|next| reader.letters(&filter, Some(next), 20).unwrap().letters),
        );
        assert!(found.iter().all(|row| row.job_id == Some(format!("j{}", row.id.0))));
        let found: Vec<_> = found.iter().map(|row| (row.id.0 as usize, row.status)).collect();
        assert_eq!(found, expected[..expected.len().min(40)], "{query}");
        let counts = reader.count_letters(&filter).unwrap();
        for status in LetterStatus::ALL {
            assert_eq!(counts.of(status), expected.iter().filter(|row| row.1 == status).count() as u64, "{query}");
        }
    }

    fn check_statuses(&mut self) {
        for wanted in LetterStatus::ALL {
            self.check(&format!("status={}&queue=ord*", wanted.as_str()), |n, status| {
                status == wanted && queue_of(n) == "orders"
            });
        }
    }
}

#[test]
fn every_query_gives_what_a_plain_list_would() {
    let mut model = Model::new();
    for count in [1, 510, 3, 5000, SEGMENT_ROWS as usize, 1, SEGMENT_ROWS as usize - 5000, 600] {
        model.add(count);
    }
    model.crash_and_settle();
    assert_eq!(super::Extent::read(&model.ledger().read().connection).unwrap().indexed_until, 2);
    model.check("", |_, _| true);
    model.check("cause=c2", |n, _| cause_of(n) == 2);
    model.check("nature=transient&queue=mail", |n, _| cause_of(n) == 1 && queue_of(n) == "mail");
    model.check("id=j5&id=dl_40000&id=j66000&id=none", |n, _| [5, 40_000, 66_000].contains(&n));
    model.check("where=user%3Du17&where=user%3Du4001&queue=orders", |n, _| {
        [17, 4001].contains(&(n % 5000)) && queue_of(n) == "orders"
    });
    model.check("search=u17", |n, _| n % 5000 == 17);
    model.check("search=U17+Timeout", |n, _| n % 5000 == 17 && cause_of(n) == 1);
    model.check("search=주소", |n, _| cause_of(n) == 2);
    model.check("search=currency+timeout", |_, _| false);
    model.check("search=dl_33000", |n, _| n == 33_000);
    model.check(&format!("since={}&until={}", time_of(32_760), time_of(32_790)), |n, _| (32_760..32_790).contains(&n));

    for (n, status) in [(3, Replayed), (40_001, Gone), (66_002, Replayed), (9_999_999, Gone)] {
        let change =
            StatusChange::One { target: LetterTarget::Key(key_of(n)), update: RowUpdate::Left(status), at: START };
        model.change(change, |row| (row == n).then_some(status));
    }
    model.change(StatusChange::Ranges(vec![key_of(0)..key_of(600), key_of(32_700)..key_of(32_800)], Gone), |n| {
        (n < 600 || (32_700..32_800).contains(&n)).then_some(Gone)
    });
    model.change(StatusChange::All(Unknown), |_| Some(Unknown));
    model.add(10);
    model.crash_and_settle();
    model.check_statuses();

    let long_list: Vec<_> = (0..model.statuses.len()).filter(|n| n % 10 != 3).map(key_of).collect();
    assert!(long_list.len() > 2 * super::waiting::KEYS_PER_PART);
    model.change(StatusChange::Listed(long_list), |n| Some(if n % 10 == 3 { Gone } else { Dead }));
    model.crash_and_settle();
    model.check_statuses();

    let listed = (0..model.statuses.len()).step_by(1000).map(key_of).collect();
    model.change(StatusChange::Listed(listed), |n| Some(if n % 1000 == 0 { Dead } else { Gone }));
    model.crash_and_settle();
    model.check_statuses();

    // Retention deletes the first five batches, and so the first segment and a part of the second.
    model.first = 5514 + SEGMENT_ROWS as usize;
    model.ledger().writes.checkpoint(vec![0]);
    model.crash_and_settle();
    let config = LedgerConfig::default();
    let now = time_of(model.first + 1) + config.retention;
    model.ledger().expire(&config, now);
    model.settle();
    model.check_statuses();
    model.check("search=u17", |n, _| n % 5000 == 17);

    model.ledger().expire(&config, now + Span::from_days(1));
    model.settle();
    for table in ["parts", "groups", "counts", "index", "notes", "changes"] {
        let sql = format!("SELECT count(*) FROM letter_{table}");
        assert_eq!(model.ledger().read().connection.query_row(&sql, [], |row| row.get(0)), Ok(0), "{table}");
    }
    model.first = model.statuses.len();
    model.add(3);
    model.check("", |_, _| true);
}

#[test]
fn a_change_concerns_only_the_deaths_before_it() {
    let mut model = Model::new();
    let target = || LetterTarget::Key(key_of(1));
    let placed = |position, update| PlacedChange {
        position,
        source: "main".into(),
        queue: "orders".into(),
        change: StatusChange::One { target: target(), update, at: START },
    };
    let sent = |status, sent_after| RowUpdate::Sent { status, replay_id: "run-0".into(), sent_after };
    let mut statuses_after = |deaths: usize, seen_at: Time, changes: Vec<PlacedChange>| {
        let events = vec![model.event(1, seen_at); deaths];
        model.ledger().writes.journal(&events, Vec::new(), changes);
        model.crash_and_settle();
        let page = model.ledger().read().letters(&Filter::default(), None, 10).unwrap();
        page.letters.iter().rev().map(|row| row.status).collect::<Vec<_>>()
    };
    // One job dies, is retried, and dies again, all within one batch.
    assert_eq!(statuses_after(2, time_of(10), vec![placed(1, RowUpdate::Left(Replayed))]), [Replayed, Dead]);
    // dlqd replays it, and sees its third death before it notes the send.
    assert_eq!(
        statuses_after(1, time_of(30), vec![placed(1, sent(Replayed, time_of(20)))]),
        [Replayed, Replayed, Dead]
    );
    // The source sees a dismissal as a removal, before or after dlqd notes it.
    let dismissal = vec![
        placed(0, RowUpdate::Left(Gone)),
        placed(0, sent(Dismissed, time_of(40))),
        placed(0, RowUpdate::Left(Gone)),
    ];
    assert_eq!(statuses_after(0, time_of(50), dismissal), [Replayed, Replayed, Dismissed]);
}
