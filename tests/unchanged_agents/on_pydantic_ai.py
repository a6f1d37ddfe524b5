from pydantic import BaseModel
from pydantic_ai import Agent

from shop import PROMPT, get_order, update_address


class Reply(BaseModel):
    text: str


TOOLS = [get_order, update_address]
Agent.instrument_all()
said = []


def typed(message):
    agent = Agent("openai-responses:scripted", instructions=PROMPT, tools=TOOLS, output_type=Reply)
    result = agent.run_sync(message, message_history=said)
    said.extend(result.new_messages())
    return result.output.text


async def streamed(message):
    agent = Agent("anthropic:scripted", instructions=PROMPT, tools=TOOLS)
    async with agent.run_stream(message, message_history=said) as result:
        answer = await result.get_output()
    said.extend(result.new_messages())
    return answer
