-- The rows of single dead letters. letters/mod.rs explains how these tables work together.
CREATE TABLE letter_progress (
    only             INTEGER PRIMARY KEY CHECK (only = 1),
    next_number      INTEGER NOT NULL,
    -- The segments before this one have an index.
    indexed_until    INTEGER NOT NULL,
    -- The journal rows after migrated_seq, up to last_old_seq, are from an earlier format and have no rows yet.
    migrated_seq     INTEGER NOT NULL,
    last_old_seq     INTEGER NOT NULL
);
INSERT INTO letter_progress VALUES
    (1, 0, 0, coalesce((SELECT min(seq) FROM journal), 1) - 1, coalesce((SELECT max(seq) FROM journal), 0));

-- Where the rows from the number `first` on are in the journal row seq.
CREATE TABLE letter_parts (
    first   INTEGER PRIMARY KEY,
    seq     INTEGER NOT NULL,
    seen_at INTEGER NOT NULL,
    entries BLOB NOT NULL
);

-- The group and the status of each row of a block, and the range of their times of death.
CREATE TABLE letter_blocks (
    block    INTEGER PRIMARY KEY,
    first_at INTEGER NOT NULL,
    last_at  INTEGER NOT NULL,
    states   BLOB NOT NULL,
    members  BLOB NOT NULL
);
CREATE INDEX letter_blocks_by_time ON letter_blocks (last_at, first_at);

-- Each combination of source, queue, job type and cause, with the number of its rows in each status.
CREATE TABLE letter_groups (
    id        INTEGER PRIMARY KEY,
    source    TEXT NOT NULL,
    queue     TEXT NOT NULL,
    job_type  TEXT NOT NULL,
    cause     TEXT NOT NULL,
    title     TEXT NOT NULL,
    nature    TEXT NOT NULL,
    class     TEXT,
    dead      INTEGER NOT NULL DEFAULT 0,
    replayed  INTEGER NOT NULL DEFAULT 0,
    dismissed INTEGER NOT NULL DEFAULT 0,
    gone      INTEGER NOT NULL DEFAULT 0,
    unknown   INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX letter_groups_by_cause ON letter_groups (cause);
CREATE INDEX letter_groups_by_queue ON letter_groups (source, queue);

-- How many rows of a segment have a group and a status. blocks has one bit for each block that holds some.
CREATE TABLE letter_counts (
    segment  INTEGER NOT NULL,
    group_id INTEGER NOT NULL,
    status   INTEGER NOT NULL,
    count    INTEGER NOT NULL,
    blocks   INTEGER NOT NULL,
    PRIMARY KEY (segment, group_id, status)
) WITHOUT ROWID;

-- The index of ids, kept values and words. letters/index.rs has the encoding.
CREATE TABLE letter_index (
    bucket  INTEGER PRIMARY KEY,
    entries BLOB NOT NULL
);

-- Each different stack trace, with the last journal row that refers to it.
CREATE TABLE letter_stacks (
    id       INTEGER PRIMARY KEY,
    last_seq INTEGER NOT NULL,
    text     TEXT NOT NULL
);
CREATE INDEX letter_stacks_by_use ON letter_stacks (last_seq);

-- Changes of status that are not applied yet. Each concerns only the rows with numbers below `below`.
CREATE TABLE letter_changes (
    id     INTEGER PRIMARY KEY AUTOINCREMENT,
    source TEXT NOT NULL,
    queue  TEXT NOT NULL,
    below  INTEGER NOT NULL,
    body   BLOB NOT NULL
);
CREATE INDEX letter_changes_by_queue ON letter_changes (source, queue);

-- What happened to a row after its death.
CREATE TABLE letter_notes (
    number    INTEGER NOT NULL,
    at        INTEGER NOT NULL,
    what      TEXT NOT NULL,
    replay_id TEXT
);
CREATE INDEX letter_notes_by_number ON letter_notes (number);
CREATE INDEX letter_notes_by_replay ON letter_notes (replay_id) WHERE replay_id IS NOT NULL;

-- How each of dlqd's replays of a dead letter ended. If it failed, job_id is the id with which it died again.
CREATE TABLE letter_outcomes (
    replay_id TEXT PRIMARY KEY,
    seq       INTEGER NOT NULL,
    at        INTEGER NOT NULL,
    what      TEXT NOT NULL,
    job_id    TEXT
) WITHOUT ROWID;
CREATE INDEX letter_outcomes_by_seq ON letter_outcomes (seq);
CREATE INDEX letter_outcomes_by_job ON letter_outcomes (job_id) WHERE job_id IS NOT NULL;
