"""Inside the trials' parent: loads every library that is safe to share, and none that is not.

An import cannot be undone, so each attempt is made in a fork. One that fails is thrown away. One
that succeeds goes on as the parent, while the process that it came from only waits for it.
"""

import json
import os
import sys
from collections.abc import Iterable
from itertools import accumulate
from typing import NoReturn

from afterrun.replay.sandbox.import_watch import ImportWatch
from afterrun.sdk.trial import current

_LOADING = "it ended the process"  # the reason that stands if no other follows
_FOR_EVERY_TRIAL = [
    *("afterrun.sdk.calls", "pydantic.type_adapter", "urllib.request", "encodings.idna"),
    "concurrent.futures.thread",
]
# What is imported only once the agent runs, so that the check of the agent cannot see it.
_ON_FIRST_USE = {
    "opentelemetry.trace": [
        "opentelemetry.sdk.trace.export",
        "opentelemetry.exporter.otlp.proto.http.trace_exporter",
        *("urllib3", "requests", "netrc"),
    ],
    "anyio": ["anyio._backends._asyncio"],
    "httpx": ["httpcore"],
    "httpx2": ["httpcore2", "truststore"],
    "openai": ["openai.resources.chat", "openai.resources.responses"],
}


def preload(seen: Iterable[str], watch: ImportWatch) -> dict[str, str]:
    """Returns the modules that were left out, with the reasons. It returns in a new process."""
    names = list(seen)
    names += [later for name in names for later in _ON_FIRST_USE.get(name, ())]
    # Each package before its modules, so that a failure is put down to the one that caused it.
    waiting = list(dict.fromkeys(step for name in names + _FOR_EVERY_TRIAL for step in _path(name)))
    left_out: dict[str, str] = {}
    batch = waiting
    while waiting:
        if not (failure := _attempt(batch, watch)):
            batch = waiting = waiting[len(batch) :]
            continue
        name, reason = failure
        left_out[name] = reason
        watch.leave_out(name)
        # What came before it is loaded by itself, so that no later failure has to repeat it.
        at = batch.index(name)
        rest = [other for other in waiting[at:] if name not in _path(other)]
        batch, waiting = waiting[:at] or rest, waiting[:at] + rest
    return left_out


def _path(name: str) -> list[str]:
    return list(accumulate(name.split("."), "{}.{}".format))


def _attempt(names: list[str], watch: ImportWatch) -> tuple[str, str] | None:
    """The module that could not be loaded, and why."""
    reading, writing = os.pipe()
    if child := os.fork():
        os.close(writing)
        with open(reading) as news:
            name, reason = names[0], _LOADING
            for line in news:
                name, reason = json.loads(line)
                if reason != _LOADING:
                    break
        os.waitpid(child, 0)
        if not name:
            os._exit(0)
        return name, reason
    os.close(reading)
    name = names[0]

    def tell(name: str, reason: str) -> None:
        os.write(writing, json.dumps([name, reason]).encode() + b"\n")

    def refuse(reason: str) -> NoReturn:
        tell(name, reason)
        os._exit(1)

    current.give_up = refuse
    with watch.watching(refuse):
        for name in names:
            if name not in sys.modules:
                tell(name, _LOADING)
                watch.load(name)
    tell("", "")
    os.close(writing)
    return None
