from agents import Agent, Runner, SQLiteSession, function_tool

from shop import PROMPT, get_order, update_address

clerk = Agent(
    "Clerk", instructions="Clerk.", model="scripted", tools=[function_tool(update_address)]
)
orders = Agent(
    "Orders", instructions="Orders.", model="scripted", tools=[clerk.as_tool("ask_clerk", "Ask.")]
)
triage = Agent(
    "Triage",
    instructions=PROMPT,
    model="scripted",
    tools=[function_tool(get_order)],
    handoffs=[orders],
)
session = SQLiteSession("s-1")


async def answer(message):
    result = Runner.run_streamed(triage, message, session=session)
    async for _ in result.stream_events():
        pass
    return result.final_output
