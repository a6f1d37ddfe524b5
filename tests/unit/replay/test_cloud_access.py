"""Which variables, hosts and files a trial gets for Bedrock, Vertex AI and Azure."""

import json
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st

from afterrun.model.provider_errors import classify_error_text, failure_advice
from afterrun.replay.sandbox.providers import (
    model_hosts,
    provider_files,
    provider_variables,
    supporting_hosts,
)

KEYS = {"AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "secret", "AWS_REGION": "eu-west-1"}
PROFILE = {"AWS_PROFILE": "models"}
VERTEX = {"GOOGLE_GENAI_USE_VERTEXAI": "true", "GOOGLE_CLOUD_PROJECT": "shop"}
AZURE = {"AZURE_OPENAI_ENDPOINT": "https://shop.openai.azure.com/"}
PRINCIPAL = {"AZURE_TENANT_ID": "t", "AZURE_CLIENT_ID": "c", "AZURE_CLIENT_SECRET": "s"}
LOGIN = ".config/gcloud/application_default_credentials.json"
AWS_FILES = [".aws/config", ".aws/credentials", ".aws/sso/cache"]


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in (*AWS_FILES[:2], ".aws/sso/cache/a.json", ".azure/msal_token_cache.json", LOGIN):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    return tmp_path


def reaches(variables, host):
    passed = provider_variables(variables)
    entries = [*model_hosts(passed), *supporting_hosts(passed)]
    names = [urlsplit(entry if "://" in entry else f"//{entry}").hostname for entry in entries]
    return any(fnmatchcase(host, name) for name in names)


@pytest.mark.parametrize(
    "variables",
    [
        KEYS | {"AWS_SESSION_TOKEN": "token"},
        PROFILE | {"AWS_DEFAULT_REGION": "us-east-1"},
        {"AWS_BEARER_TOKEN_BEDROCK": "token", "AWS_REGION": "us-east-1"},
        {"AWS_ROLE_ARN": "arn", "AWS_WEB_IDENTITY_TOKEN_FILE": "/token"},
        VERTEX | {"GOOGLE_APPLICATION_CREDENTIALS": "/key.json", "GOOGLE_CLOUD_LOCATION": "eu"},
        {"ANTHROPIC_VERTEX_PROJECT_ID": "shop", "CLOUD_ML_REGION": "us-east5"},
        {"VERTEXAI_PROJECT": "shop", "VERTEXAI_LOCATION": "global", "GOOGLE_VERTEX_PROJECT": "a"},
        AZURE | PRINCIPAL | {"OPENAI_API_VERSION": "1", "AZURE_AUTHORITY_HOST": "login.example"},
        {"AZURE_API_KEY": "key", "AZURE_API_BASE": "https://a", "AZURE_RESOURCE_NAME": "shop"},
    ],
)
def test_a_trial_gets_the_variables_that_the_sdks_read(variables):
    assert provider_variables(variables).items() >= variables.items()


@pytest.mark.parametrize(
    "variables",
    [
        {"AWS_SECRET_ACCESS_KEY": "half of a pair"},
        KEYS | {"AWS_ENDPOINT_URL": "http://minio:9000"},
        {"AWS_CONTAINER_CREDENTIALS_RELATIVE_URI": "/v2", "IDENTITY_HEADER": "secret"},
        {"AZURE_STORAGE_CONNECTION_STRING": "a", "AZURE_AI_SEARCH_API_KEY": "b"},
        {"BEDROCK_DB_PASSWORD": "a", "GOOGLE_CLIENT_SECRET": "b", "VERTEX_DB_HOST": "c"},
    ],
)
def test_it_gets_none_that_are_for_other_services(variables):
    assert provider_variables(variables).keys() & variables.keys() == set()


@pytest.mark.parametrize(
    ("variables", "host"),
    [
        (KEYS, "sts.eu-west-1.amazonaws.com"),
        (KEYS | {"AWS_REGION": "xx-new-9"}, "bedrock-runtime.xx-new-9.amazonaws.com"),
        (KEYS | {"AWS_USE_FIPS_ENDPOINT": "true"}, "bedrock-runtime-fips.us-east-1.amazonaws.com"),
        (PROFILE, "portal.sso.us-east-1.amazonaws.com"),
        (PROFILE, "oidc.eu-north-1.amazonaws.com"),
        (VERTEX, "oauth2.googleapis.com"),
        (VERTEX, "sts.googleapis.com"),
        (VERTEX, "iamcredentials.googleapis.com"),
        (AZURE, "login.microsoftonline.com"),
        ({"ANTHROPIC_FOUNDRY_RESOURCE": "shop"}, "shop.services.ai.azure.com"),
        (AZURE | {"AZURE_AUTHORITY_HOST": "login.microsoftonline.us"}, "login.microsoftonline.us"),
    ],
)
def test_a_host_opens_only_for_an_agent_of_that_cloud(variables, host):
    assert reaches(variables, host) and not reaches({"OPENAI_API_KEY": "key"}, host)


def test_bedrock_is_open_wherever_botocore_would_look_for_it():
    from botocore.session import get_session

    for region in ("us-east-1", "us-gov-west-1", "eu-central-2", "ap-southeast-7", "sa-east-1"):
        client = get_session().create_client(
            "bedrock-runtime", region, aws_access_key_id="a", aws_secret_access_key="b"
        )
        assert reaches({}, urlsplit(client.meta.endpoint_url).hostname)


@pytest.mark.parametrize(
    "host",
    """
    s3.amazonaws.com sts.s3.amazonaws.com bedrock-runtime.s3.amazonaws.com iam.amazonaws.com
    bedrock-runtime.s3.eu-west-1.amazonaws.com sts.c1.eu-west-1.rds.amazonaws.com
    oidc.execute-api.eu-west-1.amazonaws.com dynamodb.eu-west-1.amazonaws.com
    bedrock.eu-west-1.amazonaws.com bedrock-agent-runtime.eu-west-1.amazonaws.com
    storage.googleapis.com www.googleapis.com aiplatform.storage.googleapis.com
    bigquery.googleapis.com cloudresourcemanager.googleapis.com management.azure.com
    shop.blob.core.windows.net shop.vault.azure.net shop.search.windows.net graph.microsoft.com
    169.254.169.254 169.254.170.2 metadata.google.internal minio
    """.split(),
)
def test_storage_databases_management_and_metadata_stay_shut(home, host):
    key = {"token_uri": "https://www.googleapis.com/oauth2/v4/token"}
    key["credential_source"] = {"url": "http://169.254.169.254/metadata/identity"}
    (home / LOGIN).write_text(json.dumps(key))
    everything = KEYS | PROFILE | VERTEX | AZURE | PRINCIPAL
    everything |= {
        "BEDROCK_MODEL_ID": "model",
        "BEDROCK_REGION": "s3",
        "AWS_USE_DUALSTACK_ENDPOINT": "true",
        "AWS_ENDPOINT_URL": "http://minio:9000",
        "AWS_ENDPOINT_URL_STS": "http://169.254.170.2",
        "AZURE_AI_SEARCH_ENDPOINT": "https://shop.search.windows.net",
        "AZURE_ENDPOINT": "https://shop.blob.core.windows.net",
        "AZURE_AUTHORITY_HOST": "metadata.google.internal.",
        "OPENAI_BASE_URL": "https://*",
    }
    assert not reaches(everything, host)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"OPENAI_API_KEY": "key", "AWS_REGION": "us-east-1", "GOOGLE_CLOUD_PROJECT": "shop"}, []),
        (KEYS | PRINCIPAL, []),
        ({"AWS_BEARER_TOKEN_BEDROCK": "token"}, []),
        (PROFILE, AWS_FILES),
        ({"BEDROCK_MODEL_ID": "model"}, AWS_FILES),
        (KEYS | {"BEDROCK_MODEL_ID": "model"}, []),
        (VERTEX, [LOGIN]),
        ({"GOOGLE_GENAI_USE_VERTEXAI": "FALSE"}, []),
        (VERTEX | {"GOOGLE_APPLICATION_CREDENTIALS": "~"}, []),
        (AZURE, [".azure"]),
        ({"AZURE_ENDPOINT": "https://shop.openai.azure.com"}, [".azure"]),
        ({"AZURE_ENDPOINT": "https://shop.documents.azure.com"}, []),
        (AZURE | {"AZURE_OPENAI_API_KEY": "key"}, []),
        (AZURE | PRINCIPAL, []),
    ],
)
def test_a_login_is_opened_only_if_the_agent_signs_in_with_it(home, variables, expected):
    assert provider_files(provider_variables(variables)) == [str(home / one) for one in expected]


def test_federated_credentials_lead_to_their_token_and_its_hosts(home, monkeypatch):
    monkeypatch.chdir(home)
    (home / "token").write_text("a token")
    source = {"file": str(home / "token"), "url": "https://tokens.example.com/next"}
    (home / "key.json").write_text(json.dumps({"credential_source": source}))
    variables = {"GOOGLE_APPLICATION_CREDENTIALS": "key.json"}
    passed = provider_variables(variables)
    assert passed["GOOGLE_APPLICATION_CREDENTIALS"] == str(home / "key.json")
    assert provider_files(passed) == [str(home / "key.json"), str(home / "token")]
    assert reaches(variables, "tokens.example.com")


def test_probes_are_off_unless_the_user_says_otherwise():
    assert provider_variables({})["AWS_EC2_METADATA_DISABLED"] == "true"
    own = {"AWS_EC2_METADATA_DISABLED": "false", "AZURE_TOKEN_CREDENTIALS": "prod"}
    assert provider_variables(own).items() >= own.items()
    assert "AZURE_TOKEN_CREDENTIALS" not in provider_variables(PRINCIPAL)


FIELDS = st.sampled_from(["token_uri", "credential_source", "source_credentials", "url", "file"])
DAMAGED = st.recursive(
    st.none() | st.integers() | st.text("[]:/*a\0"),
    lambda inner: st.lists(inner) | st.dictionaries(FIELDS, inner),
)


@given(DAMAGED.map(json.dumps) | st.text())
def test_damaged_credentials_open_nothing_and_are_left_to_the_sdk(text):
    variables = {"VERTEXAI_CREDENTIALS": text}
    assert provider_files(provider_variables(variables)) == []
    assert not reaches(variables, "storage.googleapis.com")


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("botocore.exceptions.NoRegionError: You must specify a region.", "AWS_PROFILE"),
        ("CredentialsProviderError: Could not load credentials from any providers", "AWS_PROFILE"),
        ("Error: Could not load the default credentials. Browse to", "GOOGLE_CLOUD_LOCATION"),
        ("AggregateAuthenticationError: ChainedTokenCredential authentication failed.", "~/.azure"),
    ],
)
def test_a_failure_to_sign_in_is_not_the_agents(text, hint):
    assert classify_error_text(text) == "key" and hint in failure_advice("key", text)
