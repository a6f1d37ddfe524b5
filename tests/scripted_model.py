"""Makes the replies of a scripted model, as an OpenAI-compatible server would send them."""

import json

PRICES = {"scripted": {"input": 10, "output": 10}}
DOWN = (503, {"error": {"message": "overloaded"}}, {"retry-after-ms": "1"})


def says(text, usage=True):
    """Return a reply with this text, which costs one cent at PRICES."""
    return _completion({"content": text}, usage)


def calls(name, arguments):
    arguments = arguments if isinstance(arguments, str) else json.dumps(arguments)
    call = {"id": "c", "type": "function", "function": {"name": name, "arguments": arguments}}
    return _completion({"content": None, "tool_calls": [call]}, True)


def ending(reply, reason):
    """Set a reply's finish reason, and return the reply."""
    reply[1]["choices"][0]["finish_reason"] = reason
    return reply


def sent(post):
    return json.loads(post.body)


def _completion(message, usage):
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant"} | message}
    body = {"id": "r", "object": "chat.completion", "created": 1, "model": "scripted"}
    used = {"prompt_tokens": 900, "completion_tokens": 100, "total_tokens": 1000}
    return 200, body | {"choices": [choice]} | ({"usage": used} if usage else {}), {}
