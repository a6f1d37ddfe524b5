"""The agent's loop, traced by hand in the GenAI conventions. A framework would do that for you."""

import json

from opentelemetry import trace

from support import model, shop

CARELESS_PROMPT = "Você é um agente de suporte."
PROMPT = f"{CARELESS_PROMPT} Só troque o endereço antes do despacho."
TOOLS = {tool.__name__: tool for tool in (shop.get_order, shop.update_address)}

tracer = trace.get_tracer("support")


def answer(message: str) -> str:
    return _converse(PROMPT, message)


def careless(message: str) -> str:
    """The agent before the fix: nobody told it about dispatch."""
    return _converse(CARELESS_PROMPT, message)


def _converse(system: str, message: str) -> str:
    messages = [{"role": "user", "parts": [{"type": "text", "content": message}]}]
    with _span("invoke_agent", "support"):
        while (part := _ask_model(system, messages))["type"] == "tool_call":
            response = {"type": "tool_call_response", "id": part["id"], "response": _use(part)}
            messages += [
                {"role": "assistant", "parts": [part]},
                {"role": "tool", "parts": [response]},
            ]
        return part["content"]


def _ask_model(system: str, messages: list[dict]) -> dict:
    with _span("chat", model.NAME) as span:
        part = model.reply(system, messages)
        tools = [{"name": name, "description": tool.__doc__} for name, tool in TOOLS.items()]
        span.set_attributes(
            {
                "gen_ai.request.model": model.NAME,
                "gen_ai.system_instructions": json.dumps([{"type": "text", "content": system}]),
                "gen_ai.tool.definitions": json.dumps(tools),
                "gen_ai.input.messages": json.dumps(messages),
                "gen_ai.output.messages": json.dumps([{"role": "assistant", "parts": [part]}]),
            }
        )
        return part


def _use(call: dict) -> dict:
    try:
        with _span("execute_tool", call["name"]) as span:
            span.set_attribute("gen_ai.tool.name", call["name"])
            span.set_attribute("gen_ai.tool.call.id", call["id"])
            result = TOOLS[call["name"]](**call["arguments"])
            span.set_attribute("gen_ai.tool.call.result", json.dumps(result))
            return result
    except Exception as error:
        return {"error": str(error)}


def _span(operation: str, subject: str):
    attributes = {"gen_ai.operation.name": operation}
    return tracer.start_as_current_span(f"{operation} {subject}", attributes=attributes)
