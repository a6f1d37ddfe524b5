"""What an agent needs to reach its model's provider: variables, hosts and files of credentials.

A cloud's credentials are good for far more than its models. So the hosts here serve only models
and tokens, and a file is opened only if a variable shows that the agent signs in with it.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from ipaddress import ip_address
from pathlib import Path
from urllib.parse import urlsplit

from afterrun.replay.sandbox.hosts import is_pattern

_MAKERS = [
    *("OPENAI_*", "AZURE_OPENAI_*", "ANTHROPIC_*", "GEMINI_*", "GOOGLE_API_KEY", "MISTRAL_*"),
    *("GROQ_*", "COHERE_*", "CO_API_KEY", "DEEPSEEK_*", "OPENROUTER_*", "XAI_*", "OLLAMA_*"),
    *("GOOGLE_GEMINI_BASE_URL", "GOOGLE_GENERATIVE_AI_API_KEY", "GOOGLE_GENAI_*"),
]
_ADDRESS_ENDINGS = ("_BASE_URL", "_API_BASE", "_API_URL", "_ENDPOINT", "_HOST")
_MODEL_HOSTS = [
    *("api.openai.com", "*.openai.azure.com", "api.anthropic.com", "api.mistral.ai"),
    *("api.groq.com", "api.cohere.com", "api.deepseek.com", "openrouter.ai", "api.x.ai"),
    *("localhost:11434", "generativelanguage.googleapis.com", "claude.googleapis.com"),
    *("aiplatform.googleapis.com", "*-aiplatform.googleapis.com"),
    *("aiplatform.us.rep.googleapis.com", "aiplatform.eu.rep.googleapis.com"),
]

# Only a variable that is about Bedrock shows that an agent uses it. The others serve all of AWS.
_BEDROCK_ADDRESSES = [
    *("AWS_ENDPOINT_URL_BEDROCK_RUNTIME", "AWS_BEDROCK_RUNTIME_ENDPOINT", "AWS_BEDROCK_BASE_URL"),
    "BEDROCK_MANTLE_API_BASE",
]
_BEDROCK = [
    *_BEDROCK_ADDRESSES,
    *("AWS_BEARER_TOKEN_BEDROCK", "BEDROCK_MODEL*", "BEDROCK_REGION", "BEDROCK_MANTLE_API_KEY"),
    *("ANTHROPIC_BEDROCK_*", "ANTHROPIC_AWS_*", "CLAUDE_CODE_*_BEDROCK*"),
]
_AWS_REGION = ["AWS_REGION", "AWS_DEFAULT_REGION", "AWS_REGION_NAME", "BEDROCK_REGION"]
_AWS_PROFILE = ["AWS_PROFILE", "AWS_DEFAULT_PROFILE", "AWS_PROFILE_NAME"]
_AWS_FILES = {"AWS_CONFIG_FILE": "config", "AWS_SHARED_CREDENTIALS_FILE": "credentials"}
_AWS_TOKEN_ADDRESSES = [f"AWS_ENDPOINT_URL_{name}" for name in ("STS", "SSO", "SSO_OIDC", "SIGNIN")]
_AWS = [
    *(*_AWS_REGION, *_AWS_PROFILE, *_AWS_FILES, *_AWS_TOKEN_ADDRESSES),
    *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_SECURITY_TOKEN"),
    *("AWS_CREDENTIAL_EXPIRATION", "AWS_ACCOUNT_ID", "AWS_ROLE_*", "AWS_WEB_IDENTITY_TOKEN_FILE"),
    *("AWS_STS_REGIONAL_ENDPOINTS", "AWS_USE_*_ENDPOINT", "AWS_ENDPOINT_URL", "AWS_CA_BUNDLE"),
    *("AWS_MAX_ATTEMPTS", "AWS_RETRY_MODE", "AWS_READ_TIMEOUT", "AWS_CONNECT_TIMEOUT"),
]
# These are spelled out since customers name hosts under amazonaws.com too. A pattern such as
# sts.*.amazonaws.com would cover the bucket sts.s3.amazonaws.com, and any database called sts.
_AWS_REGIONS = [
    f"{area}-{number}"
    for area, count in [
        *(("us-east", 2), ("us-west", 2), ("us-gov-east", 1), ("us-gov-west", 1), ("ca-west", 1)),
        *(("ca-central", 1), ("mx-central", 1), ("sa-east", 1), ("eu-central", 2), ("eu-north", 1)),
        *(("eu-south", 2), ("eu-west", 3), ("il-central", 1), ("me-central", 1), ("me-south", 1)),
        *(("af-south", 1), ("ap-east", 2), ("ap-south", 2), ("ap-southeast", 7)),
        ("ap-northeast", 3),
    ]
    for number in range(1, count + 1)
]

_VERTEX_ADDRESSES = ["GOOGLE_VERTEX_BASE_URL", "VERTEXAI_API_BASE", "VERTEX_API_BASE"]
_VERTEX = [
    *_VERTEX_ADDRESSES,
    *("GOOGLE_GENAI_USE_*", "GOOGLE_CLOUD_LOCATION", "GOOGLE_VERTEX_*", "CLOUD_ML_REGION"),
    *("VERTEX*_PROJECT", "VERTEX*_LOCATION", "VERTEX*_CREDENTIALS", "VERTEX_REGION_CLAUDE_*"),
    *("ANTHROPIC_VERTEX_*", "ANTHROPIC_GOOGLE_CLOUD_*", "CLAUDE_CODE_*_VERTEX*"),
]
_GOOGLE_KEYS = ["GOOGLE_APPLICATION_CREDENTIALS", "VERTEXAI_CREDENTIALS", "VERTEX_CREDENTIALS"]
_GOOGLE = [
    *("GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE_CLOUD_PROJECT", "GOOGLE_CLOUD_QUOTA_PROJECT"),
    *("GCLOUD_PROJECT", "CLOUDSDK_CONFIG", "GOOGLE_CLIENT_EMAIL", "GOOGLE_PRIVATE_KEY*"),
]
_GOOGLE_TOKEN_HOSTS = [f"{name}.googleapis.com" for name in ("oauth2", "sts", "iamcredentials")]

_AZURE_ADDRESSES = [
    *("AZURE_OPENAI_ENDPOINT", "AZURE_OPENAI_BASE_URL", "AZURE_API_BASE"),
    *("AZURE_AI_API_BASE", "AZURE_AI_ENDPOINT", "AZURE_AI_PROJECT_ENDPOINT"),
    *("AZURE_INFERENCE_ENDPOINT", "ANTHROPIC_FOUNDRY_BASE_URL"),
]
_AZURE_MODELS = [
    *_AZURE_ADDRESSES,
    *("AZURE_OPENAI_*", "AZURE_API_*", "AZURE_AI_API_*", "AZURE_AI_MODEL_*", "AZURE_INFERENCE_*"),
    *("AZURE_RESOURCE_NAME", "ANTHROPIC_FOUNDRY_*", "CLAUDE_CODE_*_FOUNDRY*"),
]
_AZURE_PRINCIPAL = [
    *("AZURE_CLIENT_SECRET", "AZURE_CLIENT_CERTIFICATE_PATH", "AZURE_FEDERATED_TOKEN_FILE"),
]
_AZURE_KEYS = [
    *("AZURE_*API_KEY", "AZURE_*AD_TOKEN", "AZURE_INFERENCE_CREDENTIAL"),
    "ANTHROPIC_FOUNDRY_API_KEY",
]
_AZURE = [
    *("AZURE_TENANT_ID", "AZURE_CLIENT_*", "AZURE_FEDERATED_TOKEN_FILE", "AZURE_AUTHORITY_HOST"),
    *("AZURE_TOKEN_CREDENTIALS", "AZURE_ADDITIONALLY_ALLOWED_TENANTS", "AZURE_CONFIG_DIR"),
    *("AZURE_AD_TOKEN", "AZURE_SCOPE", "AZURE_CREDENTIAL_SCOPES", "AZURE_ENDPOINT"),
]
_AZURE_MODEL_HOSTS = [
    *("*.services.ai.azure.com", "*.models.ai.azure.com", "*.cognitiveservices.azure.com"),
    "*.api.cognitive.microsoft.com",
]

_FILE_VARIABLES = [
    *(*_GOOGLE_KEYS, "AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
    *("AZURE_CLIENT_CERTIFICATE_PATH", "AZURE_FEDERATED_TOKEN_FILE"),
    "ANTHROPIC_IDENTITY_TOKEN_FILE",
]
# An SDK that finds no credentials asks the machine's metadata service, and the refusal would hide
# the real cause. The user's own values win.
_NO_PROBES = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",  # Google's Python SDKs
    "METADATA_SERVER_DETECTION": "none",  # and those for JavaScript
}
_QUIET_GCLOUD = {
    "CLOUDSDK_CORE_CHECK_GCE_METADATA": "false",
    "CLOUDSDK_CORE_DISABLE_USAGE_REPORTING": "true",
    "CLOUDSDK_COMPONENT_MANAGER_DISABLE_UPDATE_CHECK": "true",
}
# www.googleapis.com gives tokens to older SDKs, but serves Cloud Storage and much else as well.
_ONLY_IF_LISTED = ("metadata.google.internal", "metadata", "fd00:ec2::254", "www.googleapis.com")
_LARGEST_KEY_FILE = 2**16


def provider_variables(
    variables: Mapping[str, str], credentials_count: bool = True
) -> dict[str, str]:
    """Return those of the runner's variables that a trial needs for its model.

    Switches are added that keep the clouds' SDKs from looking for a metadata service. Without
    `credentials_count`, AWS credentials alone are no sign that the agent uses Bedrock.
    """
    patterns = [*_MAKERS, *_BEDROCK, *_VERTEX, *_GOOGLE, *_AZURE_MODELS, *_AZURE, *_NO_PROBES]
    if _may_use_bedrock(variables, credentials_count):
        patterns += _AWS
    passed = matching_variables(variables, patterns)
    for name in (*_FILE_VARIABLES, *_AWS_FILES):
        if file := _file_at(passed.get(name)):  # The trial may run in another folder.
            passed[name] = file
    added = dict(_NO_PROBES)
    if _any_set(passed, _VERTEX):  # google-auth runs gcloud to learn the project.
        added |= _QUIET_GCLOUD
    if not _any_set(passed, _AZURE_PRINCIPAL):
        # DefaultAzureCredential would try the machine's identity before the user's `az login`.
        added |= {"AZURE_TOKEN_CREDENTIALS": "dev", "AZURE_CORE_COLLECT_TELEMETRY": "false"}
    return added | passed


def model_hosts(variables: Mapping[str, str]) -> Iterator[str]:
    """Yield the hosts of the usual providers, and the addresses in a trial's variables."""
    yield from _MODEL_HOSTS
    yield from _aws_hosts(variables, "bedrock-runtime")
    yield from (f"bedrock-mantle.{region}.api.aws" for region in _aws_regions(variables))
    if _any_set(variables, ["ANTHROPIC_AWS_*"]):
        yield from (f"aws-external-anthropic.{one}.api.aws" for one in _aws_regions(variables))
    if _uses_azure_models(variables) or _any_set(variables, _AZURE_PRINCIPAL):
        yield from _AZURE_MODEL_HOSTS
    names = [
        name for name in matching_variables(variables, _MAKERS) if name.endswith(_ADDRESS_ENDINGS)
    ]
    names += _BEDROCK_ADDRESSES + _VERTEX_ADDRESSES + _AZURE_ADDRESSES
    yield from _safe_addresses(matching_variables(variables, names).values())


def supporting_hosts(variables: Mapping[str, str]) -> Iterator[str]:
    """Yield the hosts that a provider's SDK needs, but that serve no model."""
    yield "openaipublic.blob.core.windows.net"  # tiktoken gets its vocabularies here.
    has_profile = _uses_aws_profile(variables)
    if has_profile or _has_aws_credentials(variables):
        yield "sts.amazonaws.com"
        yield from _aws_hosts(variables, "sts")
        yield from _safe_addresses(matching_variables(variables, _AWS_TOKEN_ADDRESSES).values())
    if has_profile:  # It may stand for `aws sso login` or `aws login`.
        yield from _aws_hosts(variables, "portal.sso")
        yield from _aws_hosts(variables, "oidc")
        yield from (f"{region}.signin.aws.amazon.com" for region in _aws_regions(variables))
    if _any_set(variables, _VERTEX + _GOOGLE):
        yield from _GOOGLE_TOKEN_HOSTS
        fields = ("token_uri", "token_url", "service_account_impersonation_url", "url")
        yield from _safe_addresses(_in_google_credentials(variables, fields))
    if _uses_azure_models(variables) or _any_set(variables, _AZURE_PRINCIPAL):
        yield "login.microsoftonline.com"
        yield from _safe_addresses(matching_variables(variables, ["AZURE_AUTHORITY_HOST"]).values())


def provider_files(variables: Mapping[str, str]) -> list[str]:
    """Return the files and folders of credentials that a trial with these variables may read."""
    files = [variables.get(name) for name in _FILE_VARIABLES]
    files += [_gcloud_login(variables), *_in_google_credentials(variables, ["file"])]
    folders = []
    if _uses_aws_profile(variables):
        files += [variables.get(name) or f"~/.aws/{usual}" for name, usual in _AWS_FILES.items()]
        folders += ["~/.aws/sso/cache", "~/.aws/login/cache"]
    if _uses_azure_models(variables) and not _any_set(variables, _AZURE_KEYS + _AZURE_PRINCIPAL):
        folders.append(variables.get("AZURE_CONFIG_DIR") or "~/.azure")
    paths = [*map(_file_at, files), *filter(os.path.isdir, map(_absolute, folders))]
    return list(dict.fromkeys(filter(None, paths)))


def _may_use_bedrock(variables: Mapping[str, str], credentials_count: bool) -> bool:
    if _any_set(variables, _BEDROCK):
        return True
    # With this address, the credentials are those of a store that speaks S3, such as the lake's.
    if variables.get("AWS_ENDPOINT_URL"):
        return False
    return credentials_count and (_has_aws_credentials(variables) or _uses_aws_profile(variables))


def _has_aws_credentials(variables: Mapping[str, str]) -> bool:
    has_keys = variables.get("AWS_ACCESS_KEY_ID") and variables.get("AWS_SECRET_ACCESS_KEY")
    return bool(has_keys or variables.get("AWS_WEB_IDENTITY_TOKEN_FILE"))


def _uses_aws_profile(variables: Mapping[str, str]) -> bool:
    """Return whether a profile is named, or Bedrock is and only the default profile can serve."""
    if _any_set(variables, [*_AWS_PROFILE, *_AWS_FILES]):
        return True
    has_key = _any_set(matching_variables(variables, _BEDROCK), ["*_API_KEY", "*_TOKEN_*"])
    return _any_set(variables, _BEDROCK) and not has_key and not _has_aws_credentials(variables)


def _aws_regions(variables: Mapping[str, str]) -> list[str]:
    named = matching_variables(variables, _AWS_REGION).values()
    newer = [name for name in named if re.fullmatch(r"[a-z]{2}(-[a-z]+){1,2}-\d+", name)]
    return list(dict.fromkeys(_AWS_REGIONS + newer))


def _aws_hosts(variables: Mapping[str, str], service: str) -> list[str]:
    forms = ["{}.{}.amazonaws.com"]
    if _any_set(variables, ["AWS_USE_*_ENDPOINT"]):  # FIPS or dual stack
        forms += ["{}-fips.{}.amazonaws.com", "{}-fips.{}.api.aws", "{}.{}.api.aws"]
    return [form.format(service, region) for region in _aws_regions(variables) for form in forms]


def _uses_azure_models(variables: Mapping[str, str]) -> bool:
    # CrewAI reads AZURE_ENDPOINT, but other programs keep a database's address under that name.
    address = variables.get("AZURE_ENDPOINT", "")
    is_model = re.search(r"\.(openai|ai|cognitiveservices)\.azure\.com\b", address)
    return bool(is_model) or _any_set(variables, _AZURE_MODELS)


def _gcloud_login(variables: Mapping[str, str]) -> str | None:
    """Return the file of `gcloud auth application-default login`, if the agent needs it."""
    own_keys = [*_GOOGLE_KEYS, "GOOGLE_PRIVATE_KEY", "GOOGLE_VERTEX_API_KEY"]
    if not _any_set(variables, _VERTEX) or _any_set(variables, own_keys):
        return None
    folder = variables.get("CLOUDSDK_CONFIG") or "~/.config/gcloud"
    return f"{folder}/application_default_credentials.json"


def _in_google_credentials(variables: Mapping[str, str], fields: Iterable[str]) -> Iterator[str]:
    """Yield these fields of Google's credentials, which say where their tokens come from."""
    for source in filter(None, [*map(variables.get, _GOOGLE_KEYS), _gcloud_login(variables)]):
        # The SDK reports credentials that cannot be read, in its own words.
        with suppress(OSError, ValueError, AttributeError, RecursionError):
            if file := _file_at(source):  # LiteLLM also takes the JSON itself.
                with Path(file).open(encoding="utf-8") as opened:
                    source = opened.read(_LARGEST_KEY_FILE)
            whole = json.loads(source)
            parts = [whole, whole.get("credential_source"), whole.get("source_credentials")]
            values = [part.get(field) for part in parts if part for field in fields]
            yield from (value for value in values if isinstance(value, str))


def _safe_addresses(addresses: Iterable[str]) -> Iterator[str]:
    """Yield the addresses, but for patterns, metadata services and what is no address."""
    for address in addresses:
        try:
            name = urlsplit(address if "://" in address else f"//{address}").hostname or ""
        except ValueError:
            continue
        with suppress(ValueError):
            number = ip_address(name)
            if (getattr(number, "ipv4_mapped", None) or number).is_link_local:
                continue
        if name and "*" not in name and name.removesuffix(".") not in _ONLY_IF_LISTED:
            yield address


def matching_variables(variables: Mapping[str, str], patterns: list[str]) -> dict[str, str]:
    """Return the variables whose name is one of these, or matches one that has wildcards."""
    wild = list(filter(is_pattern, patterns))
    exact = set(patterns).difference(wild)
    return {
        name: value
        for name, value in variables.items()
        if name in exact or any(fnmatchcase(name, pattern) for pattern in wild)
    }


def _any_set(variables: Mapping[str, str], patterns: list[str]) -> bool:
    """Return whether one of these variables has a value, other than one that turns it off."""
    values = matching_variables(variables, patterns).values()
    return any(value.strip().lower() not in ("", "0", "false") for value in values)


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _file_at(path: str | None) -> str | None:
    return _absolute(path) if path and os.path.isfile(_absolute(path)) else None
