-- No table has a key or an index: both slow appends down more and more as the table grows.

-- JSON is typed as text where there is much of it, or DuckDB would parse it at each insert.
CREATE TABLE internal.spans (
    batch BIGINT NOT NULL,
    received_at DOUBLE NOT NULL,
    trace_id VARCHAR NOT NULL,
    span_id VARCHAR NOT NULL,
    parent_span_id VARCHAR,
    service VARCHAR,
    name VARCHAR NOT NULL,
    start_ns UBIGINT NOT NULL,
    end_ns UBIGINT NOT NULL,
    attributes VARCHAR NOT NULL USING COMPRESSION zstd,
    resource VARCHAR NOT NULL,
    scope VARCHAR NOT NULL,
    kind BIGINT NOT NULL,
    flags BIGINT NOT NULL,
    status_code BIGINT NOT NULL,
    status_message VARCHAR NOT NULL,
    events VARCHAR NOT NULL USING COMPRESSION zstd,
    links VARCHAR NOT NULL,
    dropped_attributes BIGINT NOT NULL,
    dropped_events BIGINT NOT NULL
);

CREATE TABLE internal.logs (
    batch BIGINT NOT NULL,
    received_at DOUBLE NOT NULL,
    seq INTEGER NOT NULL,
    digest VARCHAR NOT NULL,
    trace_id VARCHAR,
    span_id VARCHAR,
    service VARCHAR,
    name VARCHAR NOT NULL,
    time_ns UBIGINT NOT NULL,
    attributes JSON NOT NULL USING COMPRESSION zstd,
    body JSON NOT NULL USING COMPRESSION zstd,
    resource JSON NOT NULL
);

-- One row for each trace in each batch. It is the index to the two tables above: `key` is a hash of
-- the id that is quick to scan, and a batch's number leads straight to its rows.
CREATE TABLE internal.arrivals (
    key BIGINT NOT NULL,
    trace_id VARCHAR NOT NULL,
    batch BIGINT NOT NULL,
    received_at DOUBLE NOT NULL,
    records BIGINT NOT NULL,
    is_feedback BOOLEAN NOT NULL,  -- it brought evaluation events and nothing else
    happened_at DOUBLE NOT NULL  -- its latest time, but not after it came: a clock can be wrong
);

-- Log records that came with no trace id are `loose`, and belong to the trace with the same key.
CREATE TABLE internal.joins (trace_id VARCHAR NOT NULL, key VARCHAR NOT NULL, loose BOOLEAN NOT NULL);

CREATE TABLE internal.refusals (noted_at DOUBLE NOT NULL, reason VARCHAR NOT NULL, count BIGINT NOT NULL);

-- The batches whose traces have been assembled and graded. In a file, so have all before them.
CREATE TABLE internal.settled (batch BIGINT NOT NULL);

-- `document` is the whole transcript. The other columns, and the two tables below, are for queries.
CREATE TABLE internal.transcripts (
    id VARCHAR NOT NULL,
    source VARCHAR NOT NULL,
    recorded BOOLEAN NOT NULL,  -- its tools were real: it was not answered by an environment here
    service VARCHAR,
    session_id VARCHAR,
    user_id VARCHAR,
    attributes JSON NOT NULL,
    started_at TIMESTAMPTZ,
    duration_ms DOUBLE,
    model VARCHAR,
    harness VARCHAR,
    input VARCHAR USING COMPRESSION zstd,
    final_message VARCHAR USING COMPRESSION zstd,
    llm_calls BIGINT,
    input_tokens BIGINT,
    output_tokens BIGINT,
    cache_read_tokens BIGINT,
    cache_write_tokens BIGINT,
    reasoning_tokens BIGINT,
    cost_usd DOUBLE,
    dialects VARCHAR[] NOT NULL,
    complete BOOLEAN NOT NULL,
    warnings VARCHAR[] NOT NULL,
    tool_names VARCHAR[] NOT NULL,
    response_ids VARCHAR[] NOT NULL,
    harness_parts JSON NOT NULL,
    document VARCHAR NOT NULL USING COMPRESSION zstd
);

CREATE TABLE internal.messages (
    transcript_id VARCHAR NOT NULL,
    seq INTEGER NOT NULL,
    role VARCHAR NOT NULL,
    content VARCHAR USING COMPRESSION zstd,
    reasoning VARCHAR USING COMPRESSION zstd,
    agent VARCHAR
);

CREATE TABLE internal.tool_calls (
    transcript_id VARCHAR NOT NULL,
    seq INTEGER NOT NULL,
    name VARCHAR NOT NULL,
    arguments JSON USING COMPRESSION zstd,
    result JSON USING COMPRESSION zstd,
    error VARCHAR,
    agent VARCHAR
);

-- It repeats four of the transcript's columns, so that trends need no join.
CREATE TABLE internal.grades (
    transcript_id VARCHAR NOT NULL,
    source VARCHAR NOT NULL,
    service VARCHAR,
    started_at TIMESTAMPTZ,
    harness VARCHAR,
    seq INTEGER NOT NULL,
    grader VARCHAR NOT NULL,
    grader_version VARCHAR NOT NULL,
    verdict VARCHAR NOT NULL,
    score DOUBLE,
    reason VARCHAR NOT NULL,
    step BIGINT,
    layer VARCHAR,
    weight DOUBLE NOT NULL,
    gates BOOLEAN NOT NULL,
    graded_ns UBIGINT NOT NULL,
    origin VARCHAR,  -- the trace that carried it, if it is feedback
    cause VARCHAR,  -- of a failure, as are the next three
    tool VARCHAR,
    error VARCHAR,
    path VARCHAR[]
);

CREATE TABLE internal.past_grades AS FROM internal.grades;

-- Labels and evaluation results. The latest under each name is copied to its target's grades.
CREATE TABLE internal.feedback (
    target VARCHAR NOT NULL,
    grader VARCHAR NOT NULL,
    verdict VARCHAR NOT NULL,
    reason VARCHAR NOT NULL,
    given_ns UBIGINT NOT NULL,
    score DOUBLE,
    version VARCHAR NOT NULL,
    origin VARCHAR,
    stored_ns UBIGINT NOT NULL  -- of two that were given at the same time, the later to come counts
);

-- These were picked for labelling by a grader's verdict, and so are no plain sample.
CREATE TABLE internal.offers (transcript_id VARCHAR NOT NULL, labels VARCHAR NOT NULL);

CREATE TABLE internal.judge_queue (
    transcript_id VARCHAR NOT NULL,
    grader VARCHAR NOT NULL,
    queued_ns UBIGINT NOT NULL,
    attempts INTEGER NOT NULL DEFAULT 0
);

CREATE TABLE internal.judge_cache (
    digest VARCHAR NOT NULL,
    transcript_id VARCHAR NOT NULL,
    verdict VARCHAR NOT NULL,
    reason VARCHAR NOT NULL
);

-- A ledger: a call's highest cost is entered before it, and the difference after it.
CREATE TABLE internal.judge_spending (day DATE NOT NULL, usd DOUBLE NOT NULL, calls BIGINT NOT NULL);

CREATE TABLE internal.marks (name VARCHAR NOT NULL, value JSON NOT NULL);

CREATE TABLE internal.trials (
    run_id VARCHAR NOT NULL,
    task_id VARCHAR NOT NULL,
    trial BIGINT NOT NULL,
    transcript_id VARCHAR NOT NULL,
    status VARCHAR NOT NULL,
    score DOUBLE,
    reason VARCHAR,
    outcome JSON,
    origin VARCHAR,
    task_version VARCHAR,
    extra BOOLEAN NOT NULL DEFAULT false
);

CREATE TABLE internal.runs (id VARCHAR NOT NULL, record JSON NOT NULL);
