"""Reads LiteLLM's `otel` callback, from the span that holds a provider's request and response.

Its GenAI attributes are of little use: it writes them onto the application's span, where each call
overwrites the last.
"""

from afterrun.collector.attributes import under
from afterrun.collector.messages import decode_nested, read_request, read_response
from afterrun.collector.steps import Dialect, Step, merge_calls
from afterrun.model.spans import Span

_REPLY_KEYS = ("choices", "candidates", "content", "output")


def read(span: Span) -> Step | None:
    if span.name != "raw_gen_ai_request":
        return None
    # The keys are `llm.PROVIDER.FIELD`, and the values are Python's reprs.
    fields = under(span.attributes, "llm.")
    body = {key.partition(".")[2]: decode_nested(value) for key, value in fields.items()}
    if not any(isinstance(body.get(key), dict | list) for key in _REPLY_KEYS):
        return None
    # Anthropic's response has a role, with which the request would be taken for one message.
    request = {key: value for key, value in body.items() if key != "role"}
    return merge_calls(read_response(body), read_request(request))


DIALECT = Dialect(
    "litellm",
    read,
    "leave litellm.turn_off_message_logging unset",
    prefixes=("litellm.", "hidden_params", "user_api_key_", "usage_object", "applied_guardrails"),
    signs=("raw_gen_ai_request",),
)
