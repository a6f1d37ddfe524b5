"""Agents that sign in to Bedrock, Vertex AI and Azure with the real SDKs.

The token services and the scripted models are stand-ins on loopback, each on a port of its own.
"""

import json
import os
import sys
from urllib.parse import parse_qs

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from helpers import Workspace, listening
from scripted_model import says

AGENT = """
    import os, sys

    def stay_on_loopback(event, args):
        if event in ("socket.connect", "socket.getaddrinfo"):
            address = args[1] if event == "socket.connect" else args
            if isinstance(address, tuple) and address[0] not in ("127.0.0.1", "localhost"):
                raise SystemExit(f"the SDK tried {address[0]}")

    def bedrock():
        from botocore.session import get_session

        reply = get_session().create_client("bedrock-runtime").converse(
            modelId="scripted", messages=[{"role": "user", "content": [{"text": "Hi"}]}]
        )
        return reply["output"]["message"]["content"][0]["text"]

    def vertex():
        from google import genai

        project, location = (os.environ[f"GOOGLE_CLOUD_{n}"] for n in ("PROJECT", "LOCATION"))
        with genai.Client(vertexai=True, project=project, location=location) as client:
            return client.models.generate_content(model="scripted", contents="Hi").text

    def azure():
        from azure.identity import DefaultAzureCredential, get_bearer_token_provider
        from openai import AzureOpenAI

        scope = "https://cognitiveservices.azure.com/.default"
        tokens = get_bearer_token_provider(DefaultAzureCredential(), scope)
        reply = AzureOpenAI(azure_ad_token_provider=tokens).chat.completions.create(
            model="scripted", messages=[{"role": "user", "content": "Hi"}]
        )
        return reply.choices[0].message.content

    def answer(message):
        sys.addaudithook(stay_on_loopback)
        return globals()[message]()
    """
ROLE = """<{0}Response><{0}Result><Credentials><AccessKeyId>GRANTED</AccessKeyId>
<SecretAccessKey>s</SecretAccessKey><SessionToken>t</SessionToken>
<Expiration>2999-01-01T00:00:00Z</Expiration></Credentials></{0}Result></{0}Response>"""
AZ = f"""#!{sys.executable}
import json, os
with open(os.path.expanduser("~/.azure/token")) as file:
    print(json.dumps({{"accessToken": file.read(), "expires_on": 2**33}}))
"""


def grant(post):
    if action := parse_qs(post.body.decode()).get("Action"):
        return 200, ROLE.format(*action), {}
    return 200, {"access_token": "GRANTED", "expires_in": 3600}, {}


def reply(post):
    if post.path.endswith("/converse"):
        return 200, {"output": {"message": {"role": "assistant", "content": [{"text": "Hi."}]}}}, {}
    if post.path.endswith(":generateContent"):
        return 200, {"candidates": [{"content": {"parts": [{"text": "Hi."}]}}]}, {}
    return says("Hi.")


class Cloud:
    def __init__(self, project, home, tokens, model):
        self.project, self.home, self.tokens, self.model = project, home, tokens, model

    def run(self, cloud, status=0, **variables):
        self.project.write(
            "evals/tasks/hi.yaml", {"input": cloud, "graders": [{"contains": "Hi."}]}
        )
        addresses = {
            "bedrock": {
                "AWS_ENDPOINT_URL_BEDROCK_RUNTIME": self.model.url,
                "AWS_ENDPOINT_URL_STS": self.tokens.url,
            },
            "vertex": {
                "GOOGLE_VERTEX_BASE_URL": self.model.url,
                "GOOGLE_GENAI_USE_VERTEXAI": "true",
                "GOOGLE_CLOUD_PROJECT": "shop",
                "GOOGLE_CLOUD_LOCATION": "global",
            },
            "azure": {"AZURE_OPENAI_ENDPOINT": self.model.url, "OPENAI_API_VERSION": "2024-10-21"},
        }
        env = {"HOME": str(self.home.root), **addresses[cloud], **variables}
        return self.project.run("run", "-k", 1, status=status, env=env)

    @property
    def used_a_granted_token(self):
        [post] = self.model.posts
        return "GRANTED" in post.headers["Authorization"]


@pytest.fixture
def cloud(project, tmp_path_factory, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("AWS_", "GOOGLE_", "AZURE_", "CLOUDSDK_")):
            monkeypatch.delenv(name)
    project.write("agent.py", AGENT)
    project.write("afterrun.yaml", {"agent": "agent:answer"})
    with listening(grant) as tokens, listening(reply) as model:
        yield Cloud(project, Workspace(tmp_path_factory.mktemp("home")), tokens, model)


def test_bedrock_with_a_profile_that_assumes_a_role(cloud):
    role = "role_arn = arn:aws:iam::123456789012:role/models\nsource_profile = base"
    cloud.home.write(".aws/config", f"[profile models]\nregion = eu-west-1\n{role}")
    cloud.home.write(".aws/credentials", "[base]\naws_access_key_id=a\naws_secret_access_key=b")
    cloud.run("bedrock", AWS_PROFILE="models")
    assert cloud.used_a_granted_token


def test_bedrock_with_a_web_identity_named_in_the_env_file(cloud):
    token = cloud.home.write(".aws/token", "a web identity")
    role = "AWS_ROLE_ARN=arn:aws:iam::123456789012:role/models"
    cloud.project.write(".env", f"{role}\nAWS_WEB_IDENTITY_TOKEN_FILE={token}\n")
    cloud.run("bedrock", AWS_DEFAULT_REGION="us-east-1")
    assert cloud.used_a_granted_token


def test_vertex_with_a_service_account(cloud):
    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    account = {"type": "service_account", "client_email": "agent@shop.example.com"}
    account |= {"private_key": key.decode(), "token_uri": cloud.tokens.url, "project_id": "shop"}
    file = cloud.home.write(".config/gcloud/key.json", json.dumps(account))
    cloud.run("vertex", GOOGLE_APPLICATION_CREDENTIALS=str(file))
    assert cloud.used_a_granted_token


def test_azure_with_the_login_of_az(cloud):
    cloud.home.write(".azure/token", "GRANTED")
    cloud.project.write("bin/az", AZ).chmod(0o755)
    cloud.run("azure", PATH=f"{cloud.project.root / 'bin'}:/usr/bin:/bin")
    assert cloud.used_a_granted_token


@pytest.mark.parametrize(
    ("name", "hint"),
    [("bedrock", "AWS_PROFILE"), ("vertex", "GOOGLE_CLOUD_LOCATION"), ("azure", "~/.azure")],
)
def test_without_credentials_no_sdk_probes_and_the_agent_is_not_blamed(cloud, name, hint):
    ended = cloud.run(name, status=2, AWS_DEFAULT_REGION="us-east-1")
    assert hint in ended.stderr and "the SDK tried" not in ended.stdout + ended.stderr
