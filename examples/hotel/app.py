"""A hotel's chat service. It keeps each conversation in memory, under an id that it makes."""

import uuid

from agents import Agent, Runner, TResponseInputItem
from fastapi import FastAPI, HTTPException
from openinference.instrumentation import using_session
from openinference.instrumentation.openai_agents import OpenAIAgentsInstrumentor
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from pydantic import BaseModel

from desks import reception

tracing = TracerProvider(resource=Resource.create({"service.name": "hotel"}))
tracing.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
OpenAIAgentsInstrumentor().instrument(tracer_provider=tracing)

app = FastAPI()
conversations: dict[str, tuple[Agent, list[TResponseInputItem]]] = {}


class ChatRequest(BaseModel):
    message: str
    conversation_id: str | None = None


class ChatReply(BaseModel):
    conversation_id: str
    agent: str
    reply: str


@app.post("/chat")
async def chat(request: ChatRequest) -> ChatReply:
    if request.conversation_id and request.conversation_id not in conversations:
        raise HTTPException(404, "no such conversation")
    conversation_id = request.conversation_id or uuid.uuid4().hex
    agent, items = conversations.get(conversation_id, (reception, []))
    with using_session(conversation_id):
        result = await Runner.run(agent, [*items, {"role": "user", "content": request.message}])
    conversations[conversation_id] = result.last_agent, result.to_input_list()
    return ChatReply(
        conversation_id=conversation_id, agent=result.last_agent.name, reply=result.final_output
    )
