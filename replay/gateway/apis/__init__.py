"""The model APIs that the gateway reads, with one module for each."""

from afterrun.replay.gateway.apis.chat import ChatCompletions
from afterrun.replay.gateway.apis.messages import AnthropicMessages
from afterrun.replay.gateway.apis.protocol import Api
from afterrun.replay.gateway.apis.responses import Responses

_APIS: list[Api] = [ChatCompletions(), Responses(), AnthropicMessages()]


def api_at(path: str) -> Api | None:
    """Return the API to which a POST to this path speaks, or None if it is another one."""
    return next((api for api in _APIS if path.rstrip("/").endswith(api.path)), None)
