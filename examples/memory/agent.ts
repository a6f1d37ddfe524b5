// An assistant that keeps notes on its user's contacts, as a web app. Its tools come from the
// reference MCP memory server, which stores a knowledge graph in memory.jsonl.
import { createServer } from "node:http";
import { resolve } from "node:path";
import { json } from "node:stream/consumers";
import { createMCPClient } from "@ai-sdk/mcp";
import { openai } from "@ai-sdk/openai";
import { StdioClientTransport } from "@modelcontextprotocol/sdk/client/stdio.js";
import { OTLPTraceExporter } from "@opentelemetry/exporter-trace-otlp-http";
import { BatchSpanProcessor, NodeTracerProvider } from "@opentelemetry/sdk-trace-node";
import { generateText, stepCountIs, type ToolSet } from "ai";

const INSTRUCTIONS = `You keep notes on the user's contacts in a knowledge graph.
Look a person up before you note anything.`;

const tracing = new NodeTracerProvider({
  spanProcessors: [new BatchSpanProcessor(new OTLPTraceExporter())],
});
tracing.register();

const memory = await createMCPClient({
  transport: new StdioClientTransport({
    command: process.execPath,
    args: ["node_modules/@modelcontextprotocol/server-memory/dist/index.js"],
    env: { MEMORY_FILE_PATH: resolve("memory.jsonl") },
  }),
});
const tools = (await memory.tools()) as ToolSet;

async function answer(message: string): Promise<string> {
  const { text } = await generateText({
    model: openai.chat(process.env.OPENAI_MODEL ?? "gpt-4.1-mini"),
    system: INSTRUCTIONS,
    prompt: message,
    tools,
    stopWhen: stepCountIs(8),
    experimental_telemetry: { isEnabled: true },
  });
  return text;
}

createServer(async (request, response) => {
  if (request.method !== "POST" || request.url !== "/chat") return response.writeHead(404).end();
  try {
    const { message } = (await json(request)) as { message: string };
    const reply = await answer(message);
    response.writeHead(200, { "Content-Type": "application/json" }).end(JSON.stringify({ reply }));
  } catch (error) {
    console.error(error);
    response.writeHead(500).end(String(error));
  }
}).listen(Number(process.env.PORT ?? 4000), "127.0.0.1", () => console.log("listening"));

process.on("SIGTERM", async () => {
  await Promise.allSettled([tracing.shutdown(), memory.close()]);
  process.exit();
});
