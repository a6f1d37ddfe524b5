ALTER TABLE internal.transcripts ADD COLUMN error VARCHAR;

-- Whose some expired transcripts were. Without it, `forget` would miss what retention has kept of
-- the same person: a trial made from one of them, or a labelled turn of its session.
CREATE TABLE internal.expired (
    id VARCHAR NOT NULL,
    service VARCHAR,
    session_id VARCHAR,
    user_id VARCHAR
);

-- The live transcripts that retention has kept for labels' sake. They are no sample of their time.
CREATE TABLE internal.outlived (id VARCHAR NOT NULL);

-- Sessions of the web page that ended early. With no ticket, a row ends all that expire by then.
CREATE TABLE internal.sign_outs (ticket VARCHAR, expires_at DOUBLE NOT NULL);
