"""Reads and matches the addresses under `hosts`, and words the refusal of any other."""

from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from ipaddress import IPv6Address, ip_address
from typing import NamedTuple
from urllib.parse import urlsplit

LOOPBACK = "localhost"
_USUAL_PORTS = {"http": 80, "https": 443}

TELEMETRY = [
    *("*:4317", "*:4318", "*:8125", "*:8126"),  # OTLP, StatsD and Datadog's agent
    *("*.ingest.sentry.io", "*.ingest.*.sentry.io", "*.i.posthog.com", "telemetry.crewai.com"),
    *("*intake*.datadoghq.*", "logfire-*.pydantic.dev", "otlp.*", "api.traceloop.com"),
]
"""Addresses that only receive telemetry. No answer depends on them, so a refusal ends no trial."""
SYSTEM_SOCKETS = [
    *("/dev/log", "/run/nscd/*", "/run/systemd/*", "/run/dbus/*", "/run/user/*/bus"),
    *("/run/avahi-daemon/*", "/var/lib/sss/*", "/tmp/.X11-unix/*", "@/tmp/.X11-unix/*"),
]
"""Sockets that the C library and others try by themselves, and can do without."""


class Host(NamedTuple):
    """An address, or a pattern for addresses. With no port it stands for every port."""

    name: str
    """It may hold `*`. For a Unix socket it is the path, or @ and the abstract name."""
    port: int | None = None

    @classmethod
    def parse(cls, text: str) -> "Host":
        """Read NAME, NAME:PORT, a URL or a socket's path, or raise ValueError."""
        if text.startswith(("/", "@")) or is_ip(text):
            return cls(canonical(text))
        url = urlsplit(text if "://" in text else f"//{text}")
        if not url.hostname or any(mark in url.hostname for mark in " ,"):
            raise ValueError(text)
        return cls(canonical(url.hostname), url.port or _USUAL_PORTS.get(url.scheme))

    @property
    def is_socket_file(self) -> bool:
        return self.name.startswith(("/", "@"))

    def covers(self, other: "Host") -> bool:
        return (
            self.is_socket_file == other.is_socket_file
            and (None in (self.port, other.port) or self.port == other.port)
            and (
                fnmatchcase(other.name, self.name)
                if is_pattern(self.name)
                else other.name == self.name
            )
        )

    def is_among(self, patterns: Iterable["Host"]) -> bool:
        return any(pattern.covers(self) for pattern in patterns)

    def __str__(self) -> str:
        name = f"[{self.name}]" if ":" in self.name and self.port else self.name
        return f"{name}:{self.port}" if self.port else name


def refusal_of(host: Host, place: str = "") -> str:
    """Return why a trial is an error that tried this address, with the line that allows it."""
    is_web = host.port in _USUAL_PORTS.values() and host.name != LOOPBACK
    return (
        f"a connection to {host} was refused{place}. If a tool made it, let the environment "
        "answer that tool, with @afterrun.tool or by interception. If it is safe in a trial, add "
        f'`hosts: ["{host.name if is_web else host}"]` to afterrun.yaml.'
    )


def bypass_of(host: Host, place: str = "") -> str:
    """Return why a trial is an error whose agent went straight to a provider under `intercept`."""
    return (
        f"a connection to {host} was refused{place}, since the agent's tools would run for real "
        "if it reached its model past the runner. With `intercept: model` it must take its base "
        "URL from OPENAI_BASE_URL or ANTHROPIC_BASE_URL: remove the address from its code, and "
        "set that variable to it where you start `afterrun run`."
    )


def is_pattern(name: str) -> bool:
    """Return whether a name has wildcards. Most have none, and need no compiling in each trial."""
    return "*" in name or "?" in name or "[" in name


def is_ip(name: str) -> bool:
    with suppress(ValueError):
        return bool(ip_address(name))
    return False


def canonical(name: str) -> str:
    """Return the one spelling of a name or an address. Loopback's is `localhost`."""
    if name.startswith(("/", "@")):
        return name
    with suppress(ValueError):
        address = ip_address(name)
        name = str((isinstance(address, IPv6Address) and address.ipv4_mapped) or address)
    if name in ("", "0.0.0.0", "127.0.0.1", "::", "::1"):
        return LOOPBACK
    return name.lower().removesuffix(".")
