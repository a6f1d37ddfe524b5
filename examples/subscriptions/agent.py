"""A back-office agent on LangChain's stock SQL toolkit. Run it with a request as its argument."""

import sys

from langchain.agents import create_agent
from langchain_community.agent_toolkits import SQLDatabaseToolkit
from langchain_community.utilities import SQLDatabase
from langchain_openai import ChatOpenAI
from openinference.instrumentation.langchain import LangChainInstrumentor
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

PROMPT = """You handle the requests of a publisher's readers in its SQLite database.
Look at the tables, their schema and the reader's rows first. Check a statement before you run it.
When a reader cancels, cancel their subscriptions."""

tracing = TracerProvider(resource=Resource.create({"service.name": "subscriptions"}))
tracing.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
LangChainInstrumentor().instrument(tracer_provider=tracing)

model = ChatOpenAI(model="gpt-5-mini")
toolkit = SQLDatabaseToolkit(db=SQLDatabase.from_uri("sqlite:///readers.db"), llm=model)
agent = create_agent(model, toolkit.get_tools(), system_prompt=PROMPT)


def answer(message: str) -> str:
    return agent.invoke({"messages": [("user", message)]})["messages"][-1].text


if __name__ == "__main__":
    print(answer(sys.argv[1]))
