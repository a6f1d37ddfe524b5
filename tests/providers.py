"""Makes providers' error replies, and calls a loopback server through the real SDKs."""

import json
import struct
import zlib

STREAM = {"Content-Type": "text/event-stream"}
HI = [{"role": "user", "content": "Hi"}]


def openai_error(status, code, message="No."):
    return status, {"error": {"message": message, "type": "error", "code": code}}, {}


def anthropic_error(status, kind, message="No."):
    return status, {"type": "error", "error": {"type": kind, "message": message}}, {}


def google_error(status, word, message="No.", *details):
    error = {"code": status, "status": word, "message": message, "details": details}
    return status, {"error": error}, {}


def aws_error(status, kind):
    return status, {"message": "No."}, {"x-amzn-ErrorType": kind}


def in_stream(reply):
    return 200, f"event: error\ndata: {json.dumps(reply[1])}\n\n", STREAM


def in_aws_stream(kind):
    """Return a reply that is one frame of an AWS event stream, with an exception of this kind."""
    fields = {":message-type": "exception", ":exception-type": kind}
    headers = b"".join(
        bytes([len(name)]) + name.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for name, value in fields.items()
    )
    payload = b'{"message": "No."}'
    frame = struct.pack(">II", len(headers) + len(payload) + 16, len(headers))
    frame += struct.pack(">I", zlib.crc32(frame)) + headers + payload
    return 200, frame + struct.pack(">I", zlib.crc32(frame)), {}


NO_CREDIT = openai_error(429, "insufficient_quota", "You exceeded your current quota.")
BAD_KEY = openai_error(401, "invalid_api_key", "Incorrect API key provided.")


def with_openai(url, stream=False, **options):
    import openai

    client = openai.OpenAI(base_url=f"{url}/v1", api_key="dummy", **{"max_retries": 0} | options)
    reply = client.chat.completions.create(model="m", messages=HI, stream=stream)
    return list(reply) if stream else reply.choices[0].message.content


def with_anthropic(url, stream=False):
    import anthropic

    client = anthropic.Anthropic(base_url=url, api_key="dummy", max_retries=0)
    return list(client.messages.create(model="m", max_tokens=9, messages=HI, stream=stream))


def with_google(url):
    from google import genai

    with genai.Client(vertexai=False, api_key="dummy", http_options={"base_url": url}) as client:
        return client.models.generate_content(model="m", contents="Hi")


def with_bedrock(url, stream=False):
    from botocore.config import Config
    from botocore.session import Session

    client = Session().create_client(
        "bedrock-runtime",
        "us-east-1",
        endpoint_url=url,
        aws_access_key_id="dummy",
        aws_secret_access_key="dummy",
        config=Config(retries={"total_max_attempts": 1}, defaults_mode="legacy"),
    )
    asked = {"modelId": "m", "messages": [{"role": "user", "content": [{"text": "Hi"}]}]}
    return list(client.converse_stream(**asked)["stream"]) if stream else client.converse(**asked)


def with_urllib(url):
    from urllib.request import urlopen

    with urlopen(f"{url}/v1/chat/completions", b"{}") as response:
        return response.read(amt=None)


def with_requests(url):
    import requests

    return list(requests.post(f"{url}/v1/chat/completions", stream=True).iter_lines())


async def with_aiohttp(url):
    import aiohttp

    async with aiohttp.request("POST", f"{url}/v1/chat/completions") as response:
        return await response.json()


async def with_async_openai(url):
    import openai

    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="dummy", max_retries=0) as client:
        reply = await client.chat.completions.create(model="m", messages=HI, stream=True)
        return [chunk async for chunk in reply]


def with_langchain(url):
    from langchain_openai import ChatOpenAI

    return ChatOpenAI(model="m", base_url=f"{url}/v1", api_key="dummy", max_retries=0).invoke("Hi")
