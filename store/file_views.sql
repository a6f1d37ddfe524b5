-- The views that views.sql builds on, for a file. lake_views.sql defines them for a lake.

CREATE OR REPLACE VIEW internal.unique_spans AS
SELECT
    *, make_timestamptz(nullif(start_ns // 1000, 0)::BIGINT) AS started_at,
    make_timestamptz(nullif(end_ns // 1000, 0)::BIGINT) AS ended_at
FROM internal.spans;

-- This is the quickest way to compute the day in UTC.
CREATE OR REPLACE VIEW internal.daily_grades AS
SELECT *, make_timestamp(epoch_us(started_at))::DATE AS day FROM internal.grades;
