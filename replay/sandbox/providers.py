"""What an agent needs to reach its model's provider: variables, hosts and files of credentials."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase

PROVIDER_VARIABLES = [
    *("OPENAI_*", "AZURE_OPENAI_*", "ANTHROPIC_*", "GEMINI_*", "GOOGLE_API_KEY", "MISTRAL_*"),
    *("GROQ_*", "COHERE_*", "CO_API_KEY", "DEEPSEEK_*", "OPENROUTER_*", "XAI_*", "OLLAMA_*"),
]
_ADDRESS_VARIABLES = ("_BASE_URL", "_API_BASE", "_ENDPOINT", "_HOST")
_MODEL_HOSTS = [
    *("api.openai.com", "*.openai.azure.com", "api.anthropic.com", "api.mistral.ai"),
    *("generativelanguage.googleapis.com", "*aiplatform.googleapis.com", "api.groq.com"),
    *("bedrock-runtime.*.amazonaws.com", "api.cohere.com", "api.deepseek.com", "openrouter.ai"),
    *("api.x.ai", "localhost:11434"),
]


def provider_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """Return those of the runner's variables that a trial needs for its model."""
    return {
        name: value
        for name, value in variables.items()
        if any(fnmatchcase(name, pattern) for pattern in PROVIDER_VARIABLES)
    }


def model_hosts(variables: Mapping[str, str]) -> Iterator[str]:
    """Yield the hosts of the usual providers, and the addresses in a trial's variables."""
    yield from _MODEL_HOSTS
    for name, value in provider_variables(variables).items():
        if name.endswith(_ADDRESS_VARIABLES):
            yield value


def supporting_hosts(variables: Mapping[str, str]) -> Iterator[str]:
    """Yield the hosts that a provider's SDK needs, but that serve no model."""
    yield "openaipublic.blob.core.windows.net"  # tiktoken gets its vocabularies here.


def provider_files(variables: Mapping[str, str]) -> list[str]:
    """Return the files and folders of credentials that a trial with these variables may read."""
    return []
