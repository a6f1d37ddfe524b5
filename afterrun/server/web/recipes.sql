-- Pass rate over time
select day, harness, grader, grader_version, pass_rate, low, high
from grade_trends where source = 'live' order by grader, day

-- Pass rate by layer
select day, layer, sum(passed) / sum(graded) as pass_rate
from grade_trends where source = 'live' group by all order by day, layer

-- By one of your attributes
select attributes->>'plan' as plan, grader, count(*) as graded, avg(score) as pass_rate
from grades join transcripts on id = transcript_id
where grades.source = 'live' and verdict in ('pass', 'fail') group by all

-- Calls that failures blame
select grader, name, arguments, reason
from grades join tool_calls using (transcript_id) where verdict = 'fail' and seq = step

-- Tools that give errors
select name, count(*) as calls, count(error) / count(*) as error_rate, mode(error) as usual_error
from tool_calls where transcript_id in (select id from transcripts where source = 'live')
group by name having count(error) > 0 order by error_rate desc

-- Commonest paths through the tools
select path, count(*) as runs
from (select string_agg(name, ' > ' order by seq) as path from tool_calls group by transcript_id)
group by path order by runs desc

-- Where graders cannot tell
select grader, verdict, mode(reason) as usual_reason, count(*) as grades
from grades where verdict in ('unknown', 'error') group by all order by grades desc

-- Verdicts that an edit turned
select transcript_id, grader, old.verdict as was, new.verdict as now, new.reason
from grade_history old join grades new using (transcript_id, grader)
where not old.is_current and old.verdict <> new.verdict

-- Where a person disagrees
select g.transcript_id, g.grader, g.verdict, person.reason as note
from grades g join grades person
  on person.transcript_id = g.transcript_id and person.grader = 'label:' || g.grader
where g.verdict <> person.verdict

-- Cost and latency by model
select model, count(*) as runs, count(cost_usd) as priced, avg(cost_usd) as mean_usd,
  quantile_cont(duration_ms, 0.95) as p95_ms
from transcripts where source = 'live' group by model

-- Tasks of the latest run
select task_id, count(*) filter (status = 'pass') as passed,
  count(*) filter (status in ('pass', 'fail')) as decided
from trials join transcripts on id = transcript_id
group by run_id, task_id qualify dense_rank() over (order by run_id desc) = 1
order by passed / decided
