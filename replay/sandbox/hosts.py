"""Which addresses a trial may connect to."""

import os
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from ipaddress import ip_address
from typing import NamedTuple
from urllib.parse import urlsplit

from afterrun.errors import AfterrunError

PROVIDER_VARIABLES = [
    *("OPENAI_*", "AZURE_OPENAI_*", "ANTHROPIC_*", "GEMINI_*", "GOOGLE_API_KEY", "MISTRAL_*"),
    *("GROQ_*", "COHERE_*", "CO_API_KEY", "DEEPSEEK_*", "OPENROUTER_*", "XAI_*", "OLLAMA_*"),
]
_PROVIDER_HOSTS = [
    *("api.openai.com", "*.openai.azure.com", "api.anthropic.com", "api.mistral.ai"),
    *("generativelanguage.googleapis.com", "*aiplatform.googleapis.com", "api.groq.com"),
    *("bedrock-runtime.*.amazonaws.com", "api.cohere.com", "api.deepseek.com", "openrouter.ai"),
    *("api.x.ai", "localhost:11434"),
    "openaipublic.blob.core.windows.net",  # where tiktoken gets its vocabularies
]
_ADDRESS_VARIABLES = ("_BASE_URL", "_API_BASE", "_ENDPOINT", "_HOST")
_USUAL_PORTS = {"http": 80, "https": 443}
LOOPBACK = "localhost"


class Host(NamedTuple):
    name: str
    """It may hold `*`. A Unix socket's is its path, or @ and its abstract name."""
    port: int | None = None

    @classmethod
    def parse(cls, text: str) -> "Host":
        """From NAME, NAME:PORT, a URL or a path. Raises ValueError."""
        if text.startswith(("/", "@")) or is_ip(text):
            return cls(canonical(text))
        url = urlsplit(text if "://" in text else f"//{text}")
        if not url.hostname or any(mark in url.hostname for mark in " ,"):
            raise ValueError(text)
        return cls(canonical(url.hostname), url.port or _USUAL_PORTS.get(url.scheme))

    def covers(self, other: "Host") -> bool:
        same_port = None in (self.port, other.port) or self.port == other.port
        return same_port and fnmatchcase(other.name, self.name)

    def __str__(self) -> str:
        name = f"[{self.name}]" if ":" in self.name and self.port else self.name
        return f"{name}:{self.port}" if self.port else name


def check_hosts(entries: list[str]) -> None:
    for entry in entries:
        try:
            Host.parse(entry)
        except ValueError:
            raise AfterrunError(
                f"{entry!r} under `hosts` in afterrun.yaml is not a host. "
                "Write it like api.example.com, *.example.com or localhost:8080."
            ) from None


def provider_hosts() -> Iterator[Host]:
    """Read afresh each time, since an agent may load its settings after it starts."""
    yield from map(Host.parse, _PROVIDER_HOSTS)
    yield from _named_in(PROVIDER_VARIABLES, _ADDRESS_VARIABLES)


def proxies() -> Iterator[Host]:
    return _named_in(["HTTP*", "ALL_*"], ("_PROXY",))


def _named_in(patterns: list[str], endings: tuple[str, ...]) -> Iterator[Host]:
    for variable, value in list(os.environ.items()):
        name = variable.upper()
        if name.endswith(endings) and any(fnmatchcase(name, pattern) for pattern in patterns):
            with suppress(ValueError):
                # OLLAMA_HOST=0.0.0.0 must not open every port of this machine.
                if (host := Host.parse(value)) != Host(LOOPBACK):
                    yield host


def is_ip(name: str) -> bool:
    with suppress(ValueError):
        return bool(ip_address(name))
    return False


def canonical(name: str) -> str:
    if name.startswith(("/", "@")):
        return name
    if name in ("", "0.0.0.0", "127.0.0.1", "::", "::1"):
        return LOOPBACK
    return name.lower().removesuffix(".")
