"""One module for each way of writing agent activity into spans. To add one, list it below."""

from afterrun.collector.dialects import (
    adk,
    any_agent,
    claude_code,
    genai,
    genai_events,
    langfuse,
    langgraph,
    langsmith,
    litellm,
    mcp,
    mlflow,
    openinference,
    openllmetry,
    vercel,
)

# Where several read the same span, the earliest wins and the others fill in what it lacks.
DIALECTS = [
    module.DIALECT
    for module in (
        *(claude_code, openinference, langsmith, langfuse, mlflow, vercel, adk, any_agent, mcp),
        *(litellm, openllmetry, genai_events, genai, langgraph),
    )
]
