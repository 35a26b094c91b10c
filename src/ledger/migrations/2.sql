-- A checkpoint can be tens of megabytes, so it is stored in parts, one part in each transaction.
CREATE TABLE checkpoint_parts (
    id    INTEGER PRIMARY KEY,
    bytes BLOB NOT NULL
);
INSERT INTO checkpoint_parts SELECT 1, state FROM checkpoint;

-- The parts from first_part to last_part hold the detector's state after the journal row seq.
-- Any other part belongs to a checkpoint that is unfinished or has been replaced.
ALTER TABLE checkpoint DROP COLUMN state;
ALTER TABLE checkpoint ADD COLUMN first_part INTEGER NOT NULL DEFAULT 1;
ALTER TABLE checkpoint ADD COLUMN last_part INTEGER NOT NULL DEFAULT 1;
