//! Tests that the ledger's background work gets done, in steps of a limited size, and survives a crash.

use tempfile::TempDir;

use super::*;
use crate::model::{Event, Fact, SourceStatus, Span, Time};

const MIB: i64 = 1 << 20;
/// No step may change more rows than this.
const MAX_ROWS_PER_STEP: u64 = 4010;

struct LedgerFixture {
    ledger: Ledger,
    config: LedgerConfig,
    now: Time,
    folder: TempDir,
}

impl LedgerFixture {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let ledger = Ledger::open(folder.path()).unwrap();
        let mut fixture =
            Self { ledger, config: LedgerConfig::default(), now: Time::from_millis(1_800_000_000_000), folder };
        fixture.finish_maintenance();
        fixture
    }

    fn crash(self) -> Self {
        drop(self.ledger);
        Self { ledger: Ledger::open(self.folder.path()).unwrap(), ..self }
    }

    fn number(&self, sql: &str) -> i64 {
        self.ledger.reader.connection.query_row(sql, [], |row| row.get(0)).unwrap()
    }

    fn rows(&self, table: &str) -> i64 {
        self.number(&format!("SELECT count(*) FROM {table}"))
    }

    fn file_bytes(&self) -> i64 {
        self.number("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size")
    }

    /// Commits journal rows of about `bytes` each.
    fn add_events(&mut self, rows: usize, bytes: usize) {
        let fact = Fact::SourceStatus { sight: SourceStatus::Down, reason: Some("x".repeat(bytes)) };
        let events = [Event { fact, at: self.now, seen_at: self.now, source: "main".into() }];
        for _ in 0..rows {
            self.ledger.writes.journal(&events, Vec::new(), Vec::new());
        }
        self.ledger.commit().unwrap();
    }

    fn start_checkpoint(&mut self, state: &[u8]) {
        self.ledger.writes.checkpoint(state.into());
        self.ledger.commit().unwrap();
    }

    /// Takes one step as the engine does, and checks that the step is small.
    fn step(&mut self) {
        if self.ledger.needs_checkpoint(&self.config).unwrap() {
            self.start_checkpoint(b"state");
        }
        let changes_before = self.ledger.reader.connection.total_changes();
        let used_before = self.ledger.used_bytes().unwrap();
        let file_before = self.file_bytes();
        self.ledger.maintain(&self.config, self.now).unwrap();
        assert!(self.ledger.reader.connection.total_changes() - changes_before <= MAX_ROWS_PER_STEP);
        assert!((used_before - self.ledger.used_bytes().unwrap()).abs() <= 5 * MIB);
        assert!((file_before - self.file_bytes()).abs() <= 3 * MIB);
    }

    fn finish_maintenance(&mut self) {
        for _ in 0..1000 {
            self.step();
            if !self.ledger.has_maintenance_left() {
                return;
            }
        }
        panic!("the maintenance never ends");
    }
}

#[test]
fn a_lower_limit_shrinks_the_file_in_small_steps_and_keeps_the_newest_events_and_the_charts() {
    let mut fixture = LedgerFixture::new();
    fixture.ledger.writes.inflow(1, 1, fixture.now, 5, fixture.now);
    for _ in 0..48 {
        fixture.add_events(10, 100_000);
    }
    fixture.config.max_size_mib = 16;
    fixture.finish_maintenance();
    assert!(fixture.file_bytes() <= 12 * MIB);
    assert!(fixture.rows("journal") > 60);
    assert_eq!(fixture.ledger.read().last_seq().unwrap(), 480);
    assert_eq!(fixture.rows("inflow"), 3);
}

#[test]
fn old_data_expires_in_small_steps_and_new_data_stays() {
    let mut fixture = LedgerFixture::new();
    for _ in 0..2 {
        fixture.now += Span::from_days(100);
        let now = fixture.now;
        for number in 0..9000 {
            // One queue with many series, and many queues with one.
            fixture.ledger.writes.inflow((number - 8000).max(0), number, now, 1, now);
            fixture.ledger.writes.history(History::Alert, "queue", now, &number);
            fixture.ledger.writes.history(History::Sample, &number.to_string(), now, &number);
        }
        fixture.add_events(9000, 10);
    }
    fixture.start_checkpoint(b"state");
    fixture.ledger.expire(&fixture.config, fixture.now);
    fixture.finish_maintenance();
    assert_eq!(fixture.number("SELECT min(seq) FROM journal"), 9001);
    assert_eq!(fixture.rows("inflow"), 3 * 9000);
    assert_eq!(fixture.rows("history WHERE kind = 'alert'"), 9000);
    assert_eq!(fixture.rows("history WHERE kind = 'sample'"), 5000);
}

#[test]
fn events_that_are_newer_than_the_checkpoint_never_expire() {
    let mut fixture = LedgerFixture::new();
    fixture.add_events(3, 10);
    fixture.start_checkpoint(b"state");
    fixture.add_events(2, 10);
    fixture.ledger.expire(&fixture.config, fixture.now + Span::from_days(100));
    fixture.finish_maintenance();
    assert_eq!(fixture.rows("journal"), 2);
}

#[test]
fn without_events_to_delete_the_oldest_samples_go_before_any_alert() {
    let mut fixture = LedgerFixture::new();
    fixture.ledger.writes.history(History::Alert, "queue", fixture.now - Span::from_days(50), &"alert");
    for age in 0..3000 {
        let at = fixture.now - Span::from_mins(age);
        fixture.ledger.writes.history(History::Sample, &age.to_string(), at, &"x".repeat(3000));
    }
    fixture.ledger.commit().unwrap();
    fixture.config.max_size_mib = 16;
    fixture.finish_maintenance();
    assert!(fixture.ledger.used_bytes().unwrap() <= 8 * MIB);
    assert_eq!(fixture.rows("history WHERE kind = 'alert' OR subject = '0'"), 2);
}

#[test]
fn a_ledger_that_cannot_shrink_stops_trying() {
    let mut fixture = LedgerFixture::new();
    fixture.ledger.writes.put(Record::Setting, "large", &"x".repeat(10 << 20));
    fixture.ledger.commit().unwrap();
    fixture.config.max_size_mib = 16;
    fixture.finish_maintenance();
    fixture.add_events(1, 10);
    assert!(!fixture.ledger.needs_checkpoint(&fixture.config).unwrap());
}

#[test]
fn the_items_of_an_ended_replay_are_deleted_in_small_steps_through_a_crash() {
    let mut fixture = LedgerFixture::new();
    for position in 0..20_000 {
        fixture.ledger.writes.replay_item("ended", position, &position);
    }
    fixture.ledger.writes.replay_item("open", 0, &0);
    fixture.ledger.writes.delete_replay_items("ended");
    fixture.ledger.commit().unwrap();
    fixture.step();
    assert_eq!(fixture.rows("replay_items"), 16_001);
    let mut fixture = fixture.crash();
    fixture.finish_maintenance();
    assert_eq!(fixture.rows("replay_items"), 1);
    assert_eq!(fixture.rows("records"), 0);
}

#[test]
fn a_large_checkpoint_replaces_the_previous_one_only_when_it_is_complete() {
    let large: Vec<u8> = (0..9 * MIB).map(|index| (index % 251) as u8).collect();
    let mut fixture = LedgerFixture::new();
    fixture.start_checkpoint(b"previous");
    fixture.finish_maintenance();
    fixture.add_events(1, 10);
    fixture.start_checkpoint(&large);
    fixture.step();
    let mut fixture = fixture.crash();
    assert_eq!(fixture.ledger.read().checkpoint().unwrap(), Some((0, b"previous".into())));

    fixture.start_checkpoint(&large);
    fixture.add_events(1, 10);
    fixture.finish_maintenance();
    assert!(fixture.ledger.read().checkpoint().unwrap() == Some((1, large)));
    assert_eq!(fixture.rows("checkpoint_parts"), 5);
}
