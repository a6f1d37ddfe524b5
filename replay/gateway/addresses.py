"""Finds where an agent's model requests would go, and points its variables at the gateway."""

from collections.abc import Mapping
from urllib.parse import SplitResult, urlsplit

from afterrun.errors import AfterrunError

_OPENAI = ("OPENAI_BASE_URL", "OPENAI_API_BASE")
_ANTHROPIC = ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_URL", "ANTHROPIC_API_BASE")
_ANTHROPIC_ORIGIN = "https://api.anthropic.com"
_AZURE = ("AZURE_OPENAI_ENDPOINT", "AZURE_API_BASE")
# These providers serve one of the gateway's APIs. Each is in use if its key is set.
_BY_KEY = {
    "DEEPSEEK_API_KEY": {"DEEPSEEK_API_BASE": "https://api.deepseek.com/v1"},
    "GROQ_API_KEY": {"GROQ_BASE_URL": "https://api.groq.com"},
    "OPENROUTER_API_KEY": {"OPENROUTER_API_BASE": "https://openrouter.ai/api/v1"},
    "XAI_API_KEY": {"XAI_API_BASE": "https://api.x.ai/v1"},
}
_WITHOUT_DEFAULT = (
    *("ANTHROPIC_FOUNDRY_BASE_URL", "GROQ_API_BASE", "MISTRAL_BASE_URL", "MISTRAL_API_BASE"),
    *("OLLAMA_BASE_URL", "OLLAMA_API_BASE", *_AZURE),
)


class Providers:
    """The providers that the runner's variables name, or else the default ones.

    The gateway serves each provider's origin under a number, and keeps the rest of its address,
    since clients decide by its end what to add.
    """

    def __init__(self, variables: Mapping[str, str]) -> None:
        self._addresses = {
            name: _checked(name, value) for name, value in _addresses(variables).items()
        }
        self.origins = list(dict.fromkeys(map(_origin, self._addresses.values())))
        # A project may pass the same address to its client in a variable of its own.
        self._addresses |= {
            name: urlsplit(value)
            for name, value in variables.items()
            if any(f"{value}/".startswith(f"{origin}/") for origin in self.origins)
        }

    def variables(self, gateway_url: str) -> dict[str, str]:
        """Return the variables that send an agent's model requests to the gateway."""
        return {
            name: f"{gateway_url}/{self.origins.index(_origin(url))}{url.path}"
            + f"?{url.query}" * bool(url.query)
            for name, url in self._addresses.items()
        }

    def plain_addresses(self) -> dict[str, int]:
        """Return the number of each HOST:PORT that uses no TLS, so that the gateway can be it."""
        urls = enumerate(map(urlsplit, self.origins))
        return {
            url.netloc.rpartition("@")[2] + ":80" * (url.port is None): number
            for number, url in urls
            if url.scheme == "http"
        }

    def url(self, target: str) -> str | None:
        """Return the provider's URL for NUMBER/PATH, or None if there is no such provider."""
        number, _, path = target.partition("/")
        origin = {str(at): one for at, one in enumerate(self.origins)}.get(number)
        # The AI SDK adds /v1 only to an address that it knows for Anthropic's.
        if origin == _ANTHROPIC_ORIGIN and path.startswith("messages"):
            path = f"v1/{path}"
        return origin and f"{origin}/{path}"


def _addresses(variables: Mapping[str, str]) -> dict[str, str]:
    """Return the address that each variable has, or that its readers take if it is not set."""
    given = {name: value.strip() for name, value in variables.items() if value.strip()}
    defaults: dict[str, str] = {}
    for names, default in (_OPENAI, "https://api.openai.com/v1"), (_ANTHROPIC, _ANTHROPIC_ORIGIN):
        defaults |= dict.fromkeys(names, next((given[n] for n in names if n in given), default))
    # Azure's clients read these too, and then ignore their endpoint or refuse to start.
    if given.keys() & _AZURE:
        unwanted = ["OPENAI_API_BASE"] if "OPENAI_API_KEY" in given else _OPENAI
        defaults = {name: value for name, value in defaults.items() if name not in unwanted}
    for key in filter(given.get, _BY_KEY):
        defaults |= _BY_KEY[key]
    known = [*defaults, *_OPENAI, *_WITHOUT_DEFAULT]
    own = {name: given[name] for name in known if name in given}
    return own | {name: value for name, value in defaults.items() if name not in own}


def _checked(name: str, value: str) -> SplitResult:
    try:
        url = urlsplit(value)
        if url.scheme in ("http", "https") and url.hostname and url.port != 0:
            return url
    except ValueError:
        pass
    raise AfterrunError(
        f"{name} is not a URL, so `intercept: model` cannot forward to it. "
        "Start it with http:// or https://, or unset it."
    )


def _origin(url: SplitResult) -> str:
    return f"{url.scheme}://{url.netloc}"
