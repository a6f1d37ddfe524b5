"""Makes a PostgreSQL database and a role for one trial from a template, and shows its rows.

It needs the extra `postgres`, so it is imported only for a task that names a template.
"""

import logging
import secrets
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from psycopg.rows import TupleRow
from psycopg.sql import SQL, Composable, Identifier, Literal
from psycopg.types.json import Jsonb

from afterrun.errors import AfterrunError, Unknown
from afterrun.model.outcome import Record, Tables
from afterrun.project.copy_settings import PostgresSettings
from afterrun.replay.copies.parts import (
    MAX_BYTES,
    MAX_ROWS,
    Changes,
    cannot_write,
    check_row_count,
    keyed,
    row_to_write,
)
from afterrun.replay.copies.postgres_relay import Relay

_Connection = psycopg.Connection[TupleRow]

_PREFIX = "afterrun_trial_"
_LIMITS = "-c statement_timeout=60s -c lock_timeout=10s -c row_security=off -c TimeZone=UTC"

_OWN_SCHEMA = "nspname !~ '^(pg_|information_schema$)'"
_RELATIONS = f"""
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
WHERE {_OWN_SCHEMA} AND NOT EXISTS (
    SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = c.oid AND deptype = 'e')
"""
_TABLES = f"""
SELECT nspname, relname,
    ARRAY(SELECT attname::text FROM pg_attribute
        WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped AND attgenerated = ''),
    ARRAY(SELECT attname::text
        FROM pg_constraint, unnest(conkey) WITH ORDINALITY k(number, place), pg_attribute
        WHERE conrelid = c.oid AND contype = 'p' AND attrelid = c.oid AND attnum = number
        ORDER BY place)
{_RELATIONS} AND relkind IN ('r', 'p') AND NOT relispartition ORDER BY 1, 2
"""
_STRUCTURE = f"""
SELECT pg_get_constraintdef(oid) FROM pg_constraint WHERE conrelid IN (SELECT c.oid {_RELATIONS})
UNION ALL SELECT pg_get_triggerdef(oid) FROM pg_trigger WHERE NOT tgisinternal
UNION ALL SELECT prosrc FROM pg_proc JOIN pg_namespace n ON n.oid = pronamespace WHERE {_OWN_SCHEMA}
ORDER BY 1
"""
# The session that made a copy stays open under the copy's name for as long as it is in use.
_ABANDONED = f"""
SELECT rolname FROM pg_roles WHERE rolname ~ '^{_PREFIX}[0-9a-f]{{16}}$'
AND NOT EXISTS (SELECT FROM pg_stat_activity WHERE application_name = rolname)
"""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Table:
    path: Identifier
    columns: list[str]
    key: list[str]


class PostgresCopy:
    """A database that is made from a template. `stack` drops it, and its role, when it closes."""

    def __init__(self, settings: PostgresSettings, url: str, stack: ExitStack) -> None:
        self._url, self._name = url, _PREFIX + secrets.token_hex(8)
        self._password = secrets.token_hex(16)
        admin = stack.enter_context(self._connect_to_server(settings.server))
        self.server = admin.info.host, admin.info.port
        stack.callback(self._drop)
        try:
            self._create(admin, settings.template)
        except psycopg.Error as error:
            raise AfterrunError(
                f"the template database {settings.template} cannot be copied: {_cause(error)}. It "
                f"must exist and have no session open, and the user in {settings.server} must own "
                "it and be able to create databases and roles."
            ) from None
        self.relay = Relay(self.server, self._name)
        stack.callback(self.relay.close)
        login = f"{self._name}:{self._password}"
        self.address = f"postgresql://{login}@127.0.0.1:{self.relay.port}/{self._name}"
        try:
            # Rows are read as the trial's role, so that nothing it defines runs with more rights.
            self._own = stack.enter_context(
                psycopg.connect(self.address, autocommit=True, options=_LIMITS, sslmode="disable")
            )
        except psycopg.Error as error:
            raise AfterrunError(
                f"a trial cannot log in to its copy of {settings.template}: {_cause(error)}. Let "
                "new roles log in from this machine with a password and without TLS."
            ) from None

    @property
    def variables(self) -> dict[str, str]:
        """The variables from which libpq and most drivers take their defaults."""
        place = {"PGHOST": "127.0.0.1", "PGPORT": str(self.relay.port), "PGSSLMODE": "disable"}
        login = {"PGUSER": self._name, "PGPASSWORD": self._password, "PGDATABASE": self._name}
        return place | login

    def table_names(self) -> list[str]:
        return list(self._tables())

    def structure(self) -> str:
        return str(self._own.execute(_STRUCTURE).fetchall())

    def read(self) -> Tables:
        tables: Tables = {}
        try:
            for name, table in self._tables().items():
                query = SQL("SELECT to_jsonb(t.*) FROM {} t LIMIT {}")
                rows = self._own.execute(query.format(table.path, MAX_ROWS + 1))
                tables[name] = keyed((row for (row,) in rows), table.key)
                check_row_count(tables)
        except psycopg.Error as error:
            raise Unknown(f"the PostgreSQL database cannot be read: {_cause(error)}") from None
        return tables

    def write(self, changes: Changes, is_strict: bool) -> None:
        tables = self._tables()
        waiting = [(table, *pair) for table, rows in changes.items() for pair in rows.items()]
        # A row may refer to one that comes later, so those that fail are tried again.
        while waiting:
            failed = {}
            for at, (name, key, record) in enumerate(waiting):
                table = tables[name]
                row, known_by = row_to_write(
                    name, key, record or {}, table.columns, table.key, is_strict
                )
                try:
                    if known_by:
                        self._write_row(table, known_by, row, is_removed=record is None)
                except psycopg.Error as error:
                    failed[at] = cannot_write(name, key, error)
            if len(failed) == len(waiting):
                raise failed[0]
            waiting = [waiting[at] for at in failed]

    def _write_row(self, table: _Table, known_by: list[str], row: Record, is_removed: bool) -> None:
        def listed(form: str, columns: list[str]) -> Composable:
            return SQL(", ").join(SQL(form).format(Identifier(column)) for column in columns)

        others = [column for column in row if column not in known_by]
        parts = {
            "table": table.path,
            "given": SQL("jsonb_populate_record(NULL::{}, {}) g").format(table.path, Jsonb(row)),
            "same": SQL("ROW({}) IS NOT DISTINCT FROM ROW({})").format(
                listed("to_jsonb(t.{})", known_by), listed("to_jsonb(g.{})", known_by)
            ),
            "columns": listed("{}", list(row)),
            "sets": listed("{0} = g.{0}", others),
            "old": listed("to_jsonb(t.{})", others),
            "new": listed("to_jsonb(g.{})", others),
        }

        def count_of(query: str) -> int:
            return self._own.execute(SQL(query).format(**parts)).rowcount

        if is_removed:
            count_of("DELETE FROM {table} t USING {given} WHERE {same}")
        elif not count_of("SELECT FROM {table} t, {given} WHERE {same}"):
            count_of(
                "INSERT INTO {table} ({columns}) OVERRIDING SYSTEM VALUE "
                "SELECT {columns} FROM {given}"
            )
            self._move_counter_past(table, row)
        elif others:
            # Writing a row that is there already would set off the table's triggers.
            count_of(
                "UPDATE {table} t SET {sets} FROM {given} "
                "WHERE {same} AND ROW({old}) IS DISTINCT FROM ROW({new})"
            )

    def _move_counter_past(self, table: _Table, row: Record) -> None:
        """Keep the next generated key from being one that was just written."""
        for column in (name for name in table.key if str(row.get(name)).isdecimal()):
            self._own.execute(
                "SELECT setval(s, %(key)s) FROM pg_get_serial_sequence(%(table)s, %(column)s) s "
                "WHERE coalesce(pg_sequence_last_value(s::regclass), 0) < %(key)s",
                {"table": table.path.as_string(), "column": column, "key": int(row[column])},
            )

    def _tables(self) -> dict[str, _Table]:
        return {
            name if schema == "public" else f"{schema}.{name}": _Table(
                Identifier(schema, name), columns, key
            )
            for schema, name, columns, key in self._own.execute(_TABLES)
        }

    def _connect(self, **settings: str) -> _Connection:
        given = {"connect_timeout": "10", "application_name": self._name} | settings
        return psycopg.connect(make_conninfo(self._url, **given), autocommit=True)

    def _connect_to_server(self, variable: str) -> _Connection:
        try:
            mode = str(conninfo_to_dict(self._url).get("sslmode"))
        except psycopg.Error:  # Its message may quote the password.
            raise AfterrunError(
                f"{variable} is not a PostgreSQL URL. Write it like postgresql://USER@HOST/postgres."
            ) from None
        if mode.startswith(("require", "verify")):
            raise AfterrunError(
                f"{variable} asks for TLS, and trials reach their copies without it. Use a server "
                "for tests, on this machine or on a network that you trust."
            )
        try:
            return self._connect()
        except psycopg.Error as error:
            raise AfterrunError(
                f"cannot reach the PostgreSQL server in {variable}: {_cause(error)}. Start it, or "
                "correct the URL."
            ) from None

    def _create(self, admin: _Connection, template: str) -> None:
        for (name,) in admin.execute(_ABANDONED).fetchall():
            with suppress(psycopg.Error):  # It may be another user's.
                _drop(admin, name)
        size = admin.execute("SELECT pg_database_size(%s::name)", [template]).fetchall()[0][0]
        if size > MAX_BYTES:
            raise AfterrunError(
                f"the template database {template} is too large to copy for each trial: it has "
                f"more than {MAX_BYTES >> 20} MB. Keep only the rows that the tasks need."
            )
        own = Identifier(self._name)
        for statement in (
            "CREATE ROLE {0} LOGIN PASSWORD {2} ROLE CURRENT_USER",
            "CREATE DATABASE {0} TEMPLATE {1}",
            "REVOKE ALL ON DATABASE {0} FROM PUBLIC",
            "GRANT ALL ON DATABASE {0} TO {0}",
        ):
            admin.execute(SQL(statement).format(own, Identifier(template), Literal(self._password)))
        # REASSIGN OWNED would also hand over the owner's other databases, and so the template.
        with self._connect(dbname=self._name) as inside, inside.transaction():
            schemas = inside.execute(f"SELECT nspname FROM pg_namespace WHERE {_OWN_SCHEMA}")
            for (schema,) in schemas.fetchall():
                for what in ("", "ALL TABLES IN", "ALL SEQUENCES IN", "ALL ROUTINES IN"):
                    query = SQL("GRANT ALL ON {} SCHEMA {} TO {}")
                    inside.execute(query.format(SQL(what), Identifier(schema), own))
            owned = f"SELECT nspname, relname {_RELATIONS} AND relkind IN ('r', 'p', 'v', 'm')"
            for path in inside.execute(owned).fetchall():
                inside.execute(SQL("ALTER TABLE {} OWNER TO {}").format(Identifier(*path), own))

    def _drop(self) -> None:
        try:
            with self._connect() as admin:
                _drop(admin, self._name)
        except psycopg.Error as error:
            log.warning("the database %s is left for the next run: %s", self._name, _cause(error))


def _drop(admin: _Connection, name: str) -> None:
    admin.execute(SQL("DROP DATABASE IF EXISTS {} WITH (FORCE)").format(Identifier(name)))
    admin.execute(SQL("DROP ROLE IF EXISTS {}").format(Identifier(name)))


def _cause(error: psycopg.Error) -> str:
    return str(error).partition("\n")[0].rstrip(".")
