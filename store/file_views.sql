-- What views.sql builds on. A lake has its own way to each, in lake_views.sql.

CREATE OR REPLACE VIEW internal.unique_spans AS
SELECT
    *, make_timestamptz(nullif(start_ns // 1000, 0)::BIGINT) AS started_at,
    make_timestamptz(nullif(end_ns // 1000, 0)::BIGINT) AS ended_at
FROM internal.spans;

-- The day is UTC's, by the quickest way.
CREATE OR REPLACE VIEW internal.daily_grades AS
SELECT *, make_timestamp(epoch_us(started_at))::DATE AS day FROM internal.grades;
