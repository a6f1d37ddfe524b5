from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.prebuilt import create_react_agent
from openinference.instrumentation.langchain import LangChainInstrumentor

from shop import PROMPT, get_order, update_address

LangChainInstrumentor().instrument()
model = ChatOpenAI(model="scripted", streaming=True)
tools = [get_order, update_address]
graph = create_react_agent(model, tools, prompt=PROMPT, checkpointer=InMemorySaver())


def answer(message):
    state = graph.invoke({"messages": [("user", message)]}, {"configurable": {"thread_id": "s-1"}})
    return state["messages"][-1].text
