"""Recognises SQL tools by their recorded calls, and learns their dialect, wording and schema."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable

from sqlglot import exp

from afterrun.model.transcript import ToolCall
from afterrun.model.values import Json, as_text, dump_json, leaves
from afterrun.replay.simulators.records.learning.evidence import Conversation, commonest
from afterrun.replay.simulators.sql.calls import SqlCall
from afterrun.replay.simulators.sql.catalog import holds_data, listed
from afterrun.replay.simulators.sql.discovery import discover
from afterrun.replay.simulators.sql.recovery import shows_of
from afterrun.replay.simulators.sql.refusals import error_template, error_text, kind_of
from afterrun.replay.simulators.sql.replies import table_part
from afterrun.replay.simulators.sql.schema import Schema
from afterrun.replay.simulators.sql.seeds import schema_of
from afterrun.replay.simulators.sql.settings import Cells, Dialect, Settings, Situation
from afterrun.replay.simulators.sql.statements import WRITES
from afterrun.replay.simulators.text.tables import learn_style

_MAX_CALLS = 2000
_MAX_SHOWN = 200
_SIGNS: dict[Dialect, str] = {
    "sqlite": r"sqlite|no such (?:table|column)|constraint failed|\bpragma|dflt_value"
    r"|\bpk\W+[01]\b|last_?(?:insert_?)?rowid|strftime\(|julianday\(|\bautoincrement",
    "postgres": r"postgres|psycopg|asyncpg|supabase|\bpg_|relation \S+ does not exist|\w::\w"
    r"|\bilike\b|serial (?:not|primary)|character varying|with(?:out)? time zone"
    r"|violates \w+|insert 0 \d|(?:update|delete) \d+\s*$|read-only transaction|_pkey|nextval\(",
    "mysql": r"mysql|mariadb|unknown column|affectedrows|engine=|auto_increment|tables_in_"
    r"|curdate\(",
    "tsql": r"sql server|mssql|t-sql|select top \d|\bdbo\.|getdate\(",
    "oracle": r"oracle|\bora-\d|varchar2",
    "duckdb": r"duckdb|binder error|catalog error",
    "snowflake": r"snowflake",
    "bigquery": r"bigquery",
}
_CHECKS = re.compile(r"check|valid|lint|review|verif", re.IGNORECASE)
_RUNS = re.compile(r"sql|query|exec|run|db|database|table|statement", re.IGNORECASE)
_STATEMENT = re.compile(r"sql|query|statement|stmt|input", re.IGNORECASE)
_KEEPS = re.compile(r"save|draft|store|log\b|submit|propose|request|schedule|file", re.IGNORECASE)
_ONLY_READS = re.compile(r"read.?only|read_|^read|select|only read", re.IGNORECASE)
_WRITES = re.compile(r"write|insert|update|delete|modif|\bdml\b", re.IGNORECASE)
_LIMIT = re.compile(r"limit|max_?(?:rows|results)|row_?limit|top_?[kn]", re.IGNORECASE)
_NULLS = ("NULL", "None", "null", "(null)", "<null>", "")
_BOOLEANS = (("True", "False"), ("true", "false"), ("t", "f"))


def propose(
    conversations: list[Conversation],
    arguments: dict[str, str],
    tools: list[str],
    kept: dict[str, Settings],
) -> dict[str, Settings]:
    """Return settings for the SQL tools. `arguments` names the one that holds SQL, by tool."""
    calls: dict[str, list[ToolCall]] = defaultdict(list)
    for use in (use for conversation in conversations for use in conversation.uses):
        if len(calls[use.call.name]) < _MAX_CALLS:
            calls[use.call.name].append(use.call)
    hints = {tool: tool for tool in calls}
    hints |= {t.name: f"{t.name} {t.description or ''}" for c in conversations for t in c.tools}
    about = [tool for tool in tools if tool in arguments or re.search("(?i)table|schema", tool)]
    dialect = next((one.dialect for one in kept.values() if one.dialect), None) or _dialect(
        [hints[tool] for tool in about], [call for tool in about for call in calls[tool][:200]]
    )
    found = {}
    for tool, argument in arguments.items():
        settings = Settings(argument=argument, dialect=dialect)
        if made := _checker(tool, calls[tool], settings) or _runner(
            hints[tool], calls[tool], settings
        ):
            found[tool] = made
    runners = [tool for tool, one in (kept | found).items() if one.does == "query"]
    if not runners:
        return {}
    read = [SqlCall(call, (kept | found)[tool]) for tool in runners for call in calls[tool]]
    used = {
        name
        for call in read
        if call.has_worked and call.main.kind != "catalog"
        for name in call.main.tables
    }
    for tool in (tool for tool in tools if tool not in arguments):
        if made := _describer(calls[tool], dialect):
            found[tool] = made
            read += [SqlCall(call, made) for call in calls[tool]]
    used |= {one.table.name.lower() for call in read for one in call.described}
    for tool in (tool for tool in tools if tool not in arguments and tool not in found):
        if made := _lister(calls[tool], used):
            found[tool] = made
    entries = [entry for one in kept.values() for entry in one.tables]
    known = schema_of(entries, dialect, "`tables` in evals/tools.yaml")
    _share_schema(found, discover(read, known, dialect), known, dialect)
    return found


def _share_schema(
    found: dict[str, Settings], schema: Schema, known: Schema, dialect: Dialect
) -> None:
    """Give what is new of the schema to one tool. Only those that run SQL keep the dialect."""
    new = [table for name, table in sorted(schema.items()) if table != known.get(name)]
    holders = sorted(found.values(), key=lambda one: one.does != "query")
    for holder in holders[:1]:
        holder.tables = [table.entry(dialect) for table in new if table.columns]
    for settings in (one for one in found.values() if one.does != "query"):
        settings.dialect = ""


def _dialect(hints: list[str], calls: list[ToolCall]) -> Dialect:
    """Return the dialect that the tools name or most calls show signs of, or none."""
    votes: Counter[Dialect] = Counter({d: d in " ".join(hints).lower() for d in _SIGNS})
    is_reflected = False
    for call in calls:
        asked, reply = as_text(call.arguments).lower(), as_text(call.error or call.result).lower()
        # Values may name any database, so rows and quoted text are left out.
        has_rows = "select" in asked and not re.search("sqlite_|_schema|pg_", asked)
        reply = "" if has_rows and error_text(call) is None else reply[:5000]
        text = re.sub(r"'[^'\n]*'(?!\s*:)|(?s:/\*.*?(?:\*/|$))", "", f"{asked[:2000]} {reply}")
        votes.update(dialect for dialect, signs in _SIGNS.items() if re.search(signs, text))
        is_reflected |= "\n\tprimary key (" in text or "integer primary key" in text
    [(best, most), (_, next_most)] = votes.most_common(2)
    # Definitions that are read from a server always show signs of that server.
    return best if most > next_most else "sqlite" if is_reflected and not most else ""


def _checker(tool: str, calls: list[ToolCall], settings: Settings) -> Settings | None:
    """Return the settings of a tool that gives a statement back, checked, and does not run it."""
    read = [SqlCall(call, settings) for call in calls if call.error is None]
    texts = [(call, call.call.result) for call in read if isinstance(call.call.result, str)]
    if not texts or len(texts) < len(read) or any(call.shown.rows for call in read):
        return None

    def spaced(text: str) -> str:
        return " ".join(re.sub(r"```\w*|;", " ", text).lower().split())

    is_echo = all(spaced(call.text) == spaced(reply) for call, reply in texts)
    has_sql = any(call.main.command in reply.upper() for call, reply in texts)
    if not (is_echo or (_CHECKS.search(tool) and (has_sql or any(not c.may_write for c in read)))):
        return None
    is_fenced = 2 * sum(reply.startswith("```sql") for _, reply in texts) > len(texts)
    replies: dict[Situation, Json] = {"other": "```sql\n$statement\n```"} if is_fenced else {}
    return Settings(does="check", argument=settings.argument, replies=replies)


def _runner(hint: str, calls: list[ToolCall], settings: Settings) -> Settings | None:
    """Return the settings of a tool that runs statements, if its replies can be read."""
    _assign_arguments(settings, calls)
    plain = [SqlCall(call, settings) for call in calls]
    unread = [c for c in plain if c.wants_rows and c.shown.rows is None and c.error is None]
    texts = [t for c in unread for t in leaves(c.call.result) if isinstance(t, str) and "\n" in t]
    tables = [table_part(text)[1] for text in texts]
    # A table of one column does not show what separates cells.
    wide = [table for table in tables if re.search(r"[,;|\t]", table.partition("\n")[0])]
    settings.style = learn_style(wide) or learn_style(tables)
    read = [SqlCall(call, settings) for call in calls]
    ran = [
        call for call in read if call.has_worked and (call.main.tree or call.main.kind != "other")
    ]
    refused = [call for call in read if call.error is not None]
    is_sql = any(kind_of(call.error or "") for call in refused)
    is_sql |= any(_shows_its_outputs(call) for call in ran if call.wants_rows)
    # A tool that only keeps or passes on a statement also says that all went well.
    is_counted = any(call.shown.count is not None and not call.further_arguments for call in ran)
    name = hint.partition(" ")[0]
    is_named = _RUNS.search(name) and _STATEMENT.search(settings.argument)
    is_sql |= bool(ran and (is_counted or is_named) and not _KEEPS.search(name))
    if not is_sql or 2 * len(ran) < len(read) - len(refused):
        return None
    settings.cells = _cells(ran)
    settings.replies = _replies(
        call for call in ran if len(call.statements) == 1 and call.main.kind != "catalog"
    )
    settings.replies = _replies(ran) | settings.replies
    errors: dict[Json, list[Json]] = defaultdict(list)
    for call in refused:
        if (kind := kind_of(call.error or "")) and (kind != "read_only" or call.may_write):
            errors[kind].append(error_template(call.call, kind, call.text, call.main.command))
    settings.errors = {kind: commonest(templates) for kind, templates in errors.items()}
    wrote = any(call.main.kind in WRITES for call in ran) or bool(
        errors.keys() & {"unique", "not_null", "foreign_key", "check"}
    )
    only_reads = _ONLY_READS.search(hint) and not _WRITES.search(name)
    settings.writes = (
        True if wrote else False if "read_only" in errors else None if only_reads else True
    )
    settings.several = any(len(call.statements) > 1 for call in ran)
    # SQLite refuses these outside a transaction, where a server only warns.
    ends = [
        call for call in ran if [one.kind for one in call.statements] in (["commit"], ["rollback"])
    ]
    settings.keeps_transactions = bool(ends) and settings.dialect == "sqlite"
    settings.shows = _shows(
        call for call in ran if call.main.kind == "catalog" and len(call.statements) == 1
    )
    return settings


def _shows_its_outputs(call: SqlCall) -> bool:
    """Return whether a reply has the columns that were asked for, as one to a sentence has not."""
    tree = call.main.tree
    is_listed = isinstance(tree, exp.Query) and not tree.is_star
    return call.shown.rows is not None and not (is_listed and call.rows_for(tree.selects) is None)


def _assign_arguments(settings: Settings, calls: list[ToolCall]) -> None:
    values: dict[str, list[Json]] = defaultdict(list)
    for call in calls:
        for name, value in call.named_arguments.items():
            values[name] += [] if value is None or name == settings.argument else [value]
    for name, given in ((name, given) for name, given in sorted(values.items()) if given):
        if all(isinstance(value, list | dict) for value in given) or re.match("param|bind", name):
            settings.parameters = settings.parameters or name
        elif _LIMIT.fullmatch(name):
            settings.limit = name
        elif all(isinstance(v, str) and v.count(" ") > 1 for v in given) or "timeout" in name:
            settings.ignores = [*settings.ignores, name]


def _replies(calls: Iterable[SqlCall]) -> dict[Situation, Json]:
    seen: dict[Situation, list[SqlCall]] = defaultdict(list)
    for call in calls:
        is_ddl = call.main.kind == "other"
        seen[call.situation] += [] if is_ddl else [call]
    replies = {}
    for situation, own in seen.items():
        # A write that reached nothing may have words of its own, and one row may have a singular.
        own = [call for call in own if call.shown.count != 0 and call.shown.rows != []] or own
        templates = [call.shown.template for call in own]
        telling = [one for one in templates if re.search(r'\$s\b|"unicode"', as_text(one))]
        if templates:
            replies[situation] = commonest(telling or templates)
    return replies


def _cells(calls: list[SqlCall]) -> Cells:
    texts: set[str] = set()
    quoted: dict[str, bool] = {}
    for call in calls:
        shown, tree = call.shown, call.main.tree
        cells = [cell for row in shown.rows or [] for cell in row]
        if shown.form == "text":
            texts.update(cells)
        elif shown.form == "json" and call.settings.dialect != "sqlite" and shown.rows:
            outputs = tree.selects if isinstance(tree, exp.Query) else []
            for output, cell in zip(outputs, (call.rows_for(outputs) or [[]])[0], strict=False):
                if isinstance(output.unalias(), exp.Count):
                    quoted["bigint"] = isinstance(cell, str)
            if any(isinstance(c, str) and re.fullmatch(r"-?\d+\.\d+", c) for c in cells):
                quoted["decimal"] = True
            elif any(isinstance(cell, float) for cell in cells):
                quoted.setdefault("decimal", False)
    none = next((word for word in _NULLS if word in texts), None)
    booleans = next((pair for pair in _BOOLEANS if texts & {*pair}), None)
    return Cells.model_validate({"none": none, "booleans": booleans, "quoted": quoted})


def _shows(calls: Iterable[SqlCall]) -> dict[str, Json]:
    """Return the replies about the schema, without sample rows and those that hold other data."""
    found: dict[str, Json] = {}
    for call in calls:
        definitions = {
            one.text: one.definition
            for one in call.described
            if one.samples or holds_data(one.text[len(one.definition) :])
        }
        is_own = not call.statements or all(
            re.match(r"sqlite_(?:master|schema)|pragma_|information_schema\.|pg_", n)
            for n in call.main.tables
        )
        for key, reply in shows_of(call).items():
            if isinstance(reply, str) and reply in definitions:
                found[key] = definitions[reply]
            elif is_own and not holds_data(key, reply) and not key.startswith("explain"):
                found[key] = reply
    return dict(sorted(found.items())[:_MAX_SHOWN])


def _describer(calls: list[ToolCall], dialect: Dialect) -> Settings | None:
    """Return the settings of a tool whose replies are the definitions of tables."""
    names = dict.fromkeys(n for call in calls for n, v in call.named_arguments.items() if v)
    for argument in [*sorted(names, key=lambda name: "table" not in name.lower()), ""]:
        settings = Settings(does="describe", argument=argument, dialect=dialect)
        if not _describes(SqlCall(call, settings) for call in calls[:5]):
            continue
        read = [SqlCall(call, settings) for call in calls]
        good = [call for call in read if call.described]
        if 2 * len(good) <= sum(call.error is None for call in read):
            continue
        settings.shows = _shows(good)
        settings.has_samples = any(" rows from " in o.text for c in good for o in c.described)
        for call in (
            call for call in read if call.error is not None and len(call.asked_tables) == 1
        ):
            name, words = call.asked_tables[0], call.error or ""
            if (
                name in words
                and len(words) < 200
                and "," not in words
                and isinstance(call.call.error or call.call.result, str)
            ):
                text = re.sub(rf"(?<!\w){re.escape(name)}(?!\w)", "$name", words)
                settings.errors = {
                    "no_table": text if call.call.error is None else {"$error": text}
                }
        return settings
    return None


def _describes(calls: Iterable[SqlCall]) -> bool:
    """Return whether a call shows just the tables that it asks for. A file of SQL does not."""
    for call in calls:
        shown = {one.table.name.lower() for one in call.described}
        asked = {name.lower().removeprefix("public.") for name in call.asked_tables}
        if shown and (
            shown == asked
            or (
                not call.settings.argument
                and not any(re.search(r"[/.]", as_text(v)) for v in call.further_arguments.values())
            )
        ):
            return True
    return False


def _lister(calls: list[ToolCall], used: set[str]) -> Settings | None:
    """Return the settings of a tool whose reply names the tables that statements used."""
    answered = [call for call in calls if call.error is None]
    if (
        not answered
        or len(
            {
                dump_json(call.named_arguments)
                for call in answered
                if any(call.named_arguments.values())
            }
        )
        > 1
    ):
        return None
    names = listed(answered[-1].result)
    shared = used & {name.lower().removeprefix("public.") for name in names}
    if not shared or 2 * len(shared) < len(used):
        return None
    shows = {} if holds_data(answered[-1].result) else {"": answered[-1].result}
    is_all = shared == used and not any(answered[-1].named_arguments.values())
    return Settings(
        does="list_tables",
        shows=shows,
        table_names=[n.removeprefix("public.") for n in names] * is_all,
    )
