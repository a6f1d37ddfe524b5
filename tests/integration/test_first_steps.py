"""`init` proposes the agent's entry from a project's files, and `try` tries it."""

import pytest

from helpers import NEW, listening

URL = "http://127.0.0.1:{port}"
FASTAPI = {
    "src/shop/main.py": """
        from fastapi import FastAPI
        from shop.api import router as chat_router
        PREFIX = "/api"
        app = FastAPI()
        app.include_router(chat_router, prefix=f"{PREFIX}/v1")
        raise SystemExit("it was run")
        """,
    "src/shop/api.py": """
        from anthropic import Anthropic
        router = APIRouter(prefix="/chat")
        class Turn(BaseModel):
            role: str
            content: str
        class Question(BaseModel):
            user_message: str = Field(..., max_length=9)
            history: list[Turn] = []
            session_id: str
            user_id: str
            temperature: float = 0
        class Answer(BaseModel):
            messages: list[Turn]
        @router.post("/feedback")
        def feedback(text: str): ...
        @router.post("", response_model=Answer)
        async def chat(question: Question, x_api_key: str = Header()): ...
        """,
    ".venv/pyvenv.cfg": "",
    ".venv/bin/python": "",
    ".venv/lib/other.py": "app = FastAPI()",
}
FLASK = {
    "Dockerfile": 'FROM python\nWORKDIR /srv\nCMD ["python3", "/srv/web.py"]',
    "web.py": """
        import os, openai
        app, db = Flask(__name__), os.environ["DATABASE_URL"]
        @app.route("/ask", methods=["POST"])
        def ask():
            data = request.get_json() or {}
            if not data.get("q"):
                return {"answer": "no"}, 400
            return jsonify(thread=data.get("thread"), data={"reply": ask(data["q"])})
        app.run(port=5001)
        """,
}
EXPRESS = {
    "package.json": {"scripts": {"start": "node dist/a.js", "dev": "node --watch server.js"}},
    "server.js": "import chat from './chat.js'; app.use('/api', chat); app.listen(env.PORT)",
    "chat.js": """
        import { openai } from "@ai-sdk/openai";
        import { createMCPClient } from "@ai-sdk/mcp";
        // router.post("/chat/old", (req, res) => req.body.message)
        router.post("/chat", async (req, res) => {
          const { messages } = req.body;
          const result = streamText({ messages: convertToModelMessages(messages) });
          result.pipeUIMessageStreamToResponse(res);
        });
        """,
}
HONO = {
    "Procfile": "web: node index.mjs",
    "index.mjs": """
        const Body = z.object({ prompt: z.string(), locale: z.string().optional() })
        app.post('/agent', zValidator('json', Body), async (c) => {
          if (busy) return c.json({ answer: 'no' }, 503)
          return c.json({ id, output: { text: await run(c.req.valid('json')) } })
        })
        serve({ fetch: app.fetch, port: 8787 })
        """,
}
FUNCTION = {
    "bot/agent.py": """
        from openai import OpenAI
        @function_tool
        def search(query): ...
        def answer(message, history=()): ...
        """,
    "broken.py": "def (",
    "env/pyvenv.cfg": "",
    "env/bin/python": "",
}


@pytest.mark.parametrize(
    ("files", "settings", "doubt"),
    [
        (FASTAPI, {"intercept": "model", "agent": {
            "start": [".venv/bin/python", "-m", "uvicorn", "shop.main:app", "--app-dir", "src",
                      "--port", "{port}"],
            "url": f"{URL}/api/v1/chat",
            "headers": {"x-api-key": "test"},
            "body": {"user_message": "{input}", "history": "{history}", "session_id": "{session}",
                     "user_id": "{context.user_id|test}"},
            "answer": "messages.-1.content",
        }}, "What the app wants as x-api-key"),
        (FLASK, {"intercept": "model", "agent": {
            "start": ["python3", "web.py"],
            "url": "http://127.0.0.1:5001/ask",
            "body": {"q": "{input}", "thread": "{reply.thread}"},
            "answer": "data.reply",
        }}, "Whether a trial needs DATABASE_URL"),
        (EXPRESS, {"intercept": ["model", "mcp"], "agent": {
            "start": ["node", "server.js"],
            "url": f"{URL}/api/chat",
            "body": {"messages": "{ui_messages}"},
        }}, ""),
        (HONO, {"agent": {
            "start": ["node", "index.mjs"],
            "url": "http://127.0.0.1:8787/agent",
            "body": {"prompt": "{input}"},
            "answer": "output.text",
        }}, "Which provider the agent uses"),
        ({"Procfile": "web: ./db && gunicorn -w 4 -b 0.0.0.0:${PORT:-80} site.wsgi"}, {"agent": {
            "start": "./db && gunicorn -b 127.0.0.1:{port} site.wsgi",
            "url": f"{URL}/chat",
            "body": {"message": "{input}"},
        }}, "/chat is a guess"),
        (FUNCTION, {"agent": "bot.agent:answer", "python": "env/bin/python", "in_project": True,
                    "intercept": "model"},
         ""),
        ({"notes.py": "def add(a, b): ..."}, {}, "No agent was found"),
    ],
    ids="fastapi flask express hono procfile function nothing".split(),
)  # fmt: skip
def test_init_proposes_the_agent_and_says_what_it_is_unsure_of(project, files, settings, doubt):
    for name, content in files.items():
        project.write(name, content)
    assert doubt in project.run("init").stdout
    written = project.yaml("afterrun.yaml")
    assert written.pop("live") and written == settings


def test_init_only_prints_its_proposal_beside_a_file_that_is_there(support):
    support.write("afterrun.yaml", "live: []\n")
    assert "You could add:\n\n  agent: support.agent:answer\n" in support.run("init").stdout
    assert support.yaml("afterrun.yaml") == {"live": []}


def test_init_guesses_the_route_beside_the_model_when_no_name_helps(project):
    project.write(
        "web.py",
        'app = FastAPI()\nbot = Agent(f"anthropic:{MODEL}")\n'
        '@app.post("/t")\ndef go(body: dict): return bot.run_sync(body["m"])',
    )
    assert "Under which key /t reads the message" in project.run("init").stdout
    settings = project.yaml("afterrun.yaml")
    assert settings["agent"]["url"].endswith("/t") and settings["intercept"] == "model"


def test_try_says_when_the_model_was_not_asked_through_the_gateway(project):
    project.write("afterrun.yaml", {"agent": "bot:answer", "intercept": "model"})
    project.write("bot.py", "def answer(message): return 'Oi'")
    assert "without asking its model" in project.run("try", "Hi").stdout
    with listening(lambda _: (200, "", {})) as model:
        code = f"from urllib.request import urlopen\ndef answer(message): urlopen({model.url!r})"
        project.write("bot.py", code)
        assert "give it to OPENAI_BASE_URL" in project.run("try", "Hi", status=2).stderr
    assert not model.posts


def test_try_needs_no_task_and_runs_no_real_tool(support):
    shown = support.run("try", f"Quero trocar o endereço do pedido A-100 para {NEW}.").stdout
    assert 'get_order {"order_id": "A-100"}' in shown and "The real get_order did not run" in shown
    assert not (support.root / ".afterrun/afterrun.duckdb").exists()


def test_try_can_borrow_the_environment_of_a_task(example):
    message = f"Quero trocar o endereço do pedido A-100 para {NEW}."
    tried = example.json("try", message, "--task", "change-address-pending")
    assert [call["name"] for call in tried["calls"]] == ["get_order", "update_address"]
    assert tried["calls"][0]["result"]["status"] == "pending" and tried["error"] is None


def test_try_explains_why_there_is_no_answer(project):
    assert "`afterrun init` proposes" in project.error("try", "Hi")
    project.write("afterrun.yaml", "agent: bot:answer")
    project.write(
        "bot.py", "import os\ndef answer(m): return m == 'Hi' and 'Oi' or os.environ['DB']"
    )
    project.write(".env", "OPENAI_API_KEY=scripted\nMODEL=small\nDB_PASSWORD=hunter2")
    shown = project.run("try", "Hi").stdout
    assert "No tool call reached Afterrun" in shown
    assert "variables of .env: DB_PASSWORD, MODEL." in shown and "hunter2" not in shown
    ended = project.run("try", "Hi", "--then", "More", status=2)
    assert "the agent crashed: KeyError: 'DB' (at bot.py:2)" in ended.stderr
    assert "Oi" in ended.stdout and "under `env`" in ended.stdout
