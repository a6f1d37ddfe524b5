-- A file stores each piece of long text once, and the JSON of spans and documents refers to it by
-- its id, between two characters 0x01. texts.py has the details.
CREATE TABLE internal.texts (
    id BIGINT NOT NULL,
    generation BIGINT NOT NULL,
    text VARCHAR NOT NULL USING COMPRESSION zstd
);

-- A row refers only to texts of its own generation.
ALTER TABLE internal.spans ADD COLUMN generation BIGINT;
ALTER TABLE internal.transcripts ADD COLUMN generation BIGINT;

-- The generations that have lost rows, and so may have texts that nothing refers to.
CREATE TABLE internal.unswept (generation BIGINT NOT NULL);

-- How much a turn adds to its session's history, and how much of it its own trace shows.
ALTER TABLE internal.transcripts ADD COLUMN lent BIGINT[];
ALTER TABLE internal.transcripts ADD COLUMN shown BIGINT[];

-- The session that a trace's records in this batch name, if any.
ALTER TABLE internal.arrivals ADD COLUMN session_key BIGINT;

-- The number of the transaction that saved a row. Readers tell by it what has changed, and where a
-- transcript's messages and tool calls lie, since those always have its number.
ALTER TABLE internal.transcripts ADD COLUMN saved_in BIGINT DEFAULT 0;
ALTER TABLE internal.messages ADD COLUMN saved_in BIGINT DEFAULT 0;
ALTER TABLE internal.tool_calls ADD COLUMN saved_in BIGINT DEFAULT 0;
ALTER TABLE internal.grades ADD COLUMN saved_in BIGINT DEFAULT 0;
ALTER TABLE internal.past_grades ADD COLUMN saved_in BIGINT DEFAULT 0;
