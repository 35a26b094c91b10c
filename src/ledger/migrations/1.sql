-- Small things that live in memory and are loaded at start: totals, cursors, the outbox. Bodies are JSON.
CREATE TABLE records (
    kind TEXT NOT NULL,
    key  TEXT NOT NULL,
    body TEXT NOT NULL,
    PRIMARY KEY (kind, key)
) WITHOUT ROWID;

-- Every event, one row for each batch. journal.rs has the encoding.
CREATE TABLE journal (
    seq        INTEGER PRIMARY KEY AUTOINCREMENT,
    seen_at    INTEGER NOT NULL,
    source     TEXT NOT NULL,
    identities BLOB NOT NULL,
    events     BLOB NOT NULL
);
CREATE INDEX journal_by_time ON journal (seen_at);

-- The detector's state after the journal row seq.
CREATE TABLE checkpoint (
    only  INTEGER PRIMARY KEY CHECK (only = 1),
    seq   INTEGER NOT NULL,
    state BLOB NOT NULL
);

-- Dead letters by time, at several steps. Times and steps are in milliseconds.
CREATE TABLE inflow (
    step   INTEGER NOT NULL,
    queue  INTEGER NOT NULL,
    start  INTEGER NOT NULL,
    series INTEGER NOT NULL,
    count  INTEGER NOT NULL,
    PRIMARY KEY (step, queue, start, series)
) WITHOUT ROWID;

-- What is read by time: alerts, deploys, throttle changes and samples. Bodies are JSON.
CREATE TABLE history (
    seq     INTEGER PRIMARY KEY,
    kind    TEXT NOT NULL,
    subject TEXT NOT NULL,
    at      INTEGER NOT NULL,
    body    TEXT NOT NULL
);
CREATE INDEX history_by_subject ON history (kind, subject, at);
CREATE INDEX history_by_time ON history (kind, at);

-- The frozen set of each replay, and how far each item has come. Bodies are JSON.
CREATE TABLE replay_items (
    replay   TEXT NOT NULL,
    position INTEGER NOT NULL,
    body     TEXT NOT NULL,
    PRIMARY KEY (replay, position)
) WITHOUT ROWID;
