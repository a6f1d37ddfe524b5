// Connects a Node agent to Afterrun's trials. It needs Node 18 and no packages.
// afterrun.mjs is compiled from afterrun/sdk/typescript/afterrun.ts, and may be copied as it is.

const TRIAL_URL = globalThis.process?.env?.AFTERRUN_TRIAL_URL; // an edge runtime has no `process`

/** Whether this process is a trial, so that code which must not run in one can skip. */
export const inTrial: boolean = Boolean(TRIAL_URL);

/** The environment refused a call, or could not answer it. */
export class ToolError extends Error {}

/** What a task tells the agent, besides the user's message. */
export interface Turn {
  /** The earlier turns, as OpenAI chat messages. */
  history: { role: string; content: string | null; [key: string]: unknown }[];
  /** Who is asking. */
  context: Record<string, unknown>;
  /** The time then, in ISO 8601. */
  now: string | null;
  /** The two ways for an MCP client to reach the trial's tools. */
  mcp: {
    http: { url: string };
    stdio: { command: string; args: string[]; env: Record<string, string> };
  };
}

type Run = (...parameters: any[]) => unknown;
type Call = { name: string; arguments: unknown; unmarked?: boolean };
type Answer = { run?: true; result: unknown; error: string | null };
type AiTool = { execute?: Run; outputSchema?: unknown };

const MARKED = Symbol.for("afterrun.marked");

/**
 * Marks a tool, whose first parameter is the model's arguments. In production it runs as written.
 * In a trial the environment answers, so await the result even if the tool is not async.
 */
export function tool<F extends (...parameters: any[]) => Promise<unknown>>(name: string, run: F): F;
export function tool<P extends unknown[], R>(
  name: string,
  run: (...parameters: P) => R,
): (...parameters: P) => R | Promise<R>;
export function tool(name: string, run: Run): Run {
  return inTrial ? answered({ name }, run) : run;
}

/**
 * Marks all the tools of the AI SDK, given as the object that `generateText` takes or as an agent.
 * It returns its argument, which in production it leaves untouched.
 */
export function markTools<T extends object>(tools: T): T {
  if (!inTrial) return tools;
  if ("generate" in tools && typeof tools.generate === "function") {
    if ("tools" in tools && tools.tools) markTools(tools.tools);
    return tools;
  }
  if (Array.isArray(tools) || tools instanceof Promise || "inputSchema" in tools) {
    throw new TypeError("markTools takes an agent or an object, as in markTools({ getOrder })");
  }
  // The object itself is changed, so that no other reference to it reaches production.
  for (const [name, one] of Object.entries(tools)) {
    const copy = marked(name, one);
    // A frozen object, such as a module's exports, may still hold tools that can be changed.
    if (copy !== one && !Reflect.set(tools, name, copy)) one.execute = copy.execute;
  }
  return tools;
}

/** Answers the task on standard input with `agent(input, { history, context, now })`, and exits. */
export async function trial(agent: (input: string, turn: Turn) => unknown): Promise<void> {
  let text = "";
  for await (const piece of process.stdin.setEncoding("utf8")) text += piece;
  const { input, ...turn } = JSON.parse(text);
  console.log = console.info = console.debug = console.error; // standard output is the answer
  try {
    const answer = (await agent(input, turn)) ?? "";
    exit(process.stdout, asText(answer), 0);
  } catch (error) {
    exit(process.stderr, `\n${described(error).replaceAll("\n", " ")}`, 1);
  }
}

function marked(name: string, one: AiTool): AiTool {
  // A tool with no `execute` is the provider's or the application's to answer.
  if (typeof one?.execute !== "function" || MARKED in one.execute) return one;
  // The AI SDK's MCP client gives its tools `_meta`, and expects MCP's form of a result from them.
  const convert = "_meta" in one && !one.outputSchema ? asMcpResult : undefined;
  return { ...one, execute: answered({ name, unmarked: true }, one.execute.bind(one), convert) };
}

function answered(about: Omit<Call, "arguments">, run: Run, convert?: Run): Run {
  const ask = async (args: unknown = {}, ...rest: unknown[]) => {
    const call = { ...about, arguments: args };
    const answer = await post({ ...call, can_run: true });
    if (answer.run) return runForReal(call, () => run(args, ...rest));
    if (answer.error !== null) throw new ToolError(answer.error);
    return convert ? convert(answer.result) : answer.result;
  };
  return Object.assign(ask, { [MARKED]: true });
}

// Only for a tool whose rule says `real: true`, or that afterrun.yaml lists under `unwrapped`.
async function runForReal(call: Call, run: () => any): Promise<unknown> {
  const ran: { result?: unknown; error?: string } = {};
  try {
    const result = await run();
    if (!result?.[Symbol.asyncIterator]) return (ran.result = result);
    for await (ran.result of result); // the last of a stream's values is its result
    return ran.result;
  } catch (error) {
    ran.error = (error as Error)?.message || String(error);
    throw error;
  } finally {
    await post({ ...call, ran });
  }
}

async function post(body: object): Promise<Answer> {
  const text = JSON.stringify(body, (_, one) => (typeof one === "bigint" ? Number(one) : one));
  const reply = await fetch(`${TRIAL_URL}/call`, { method: "POST", body: text });
  if (!reply.ok) throw new Error(`Afterrun answered ${reply.status}: ${await reply.text()}`);
  return (await reply.json()) as Answer;
}

function asMcpResult(result: any): unknown {
  if (Array.isArray(result?.content)) return result;
  return { content: [{ type: "text", text: asText(result) }] };
}

function asText(value: unknown): string {
  return typeof value === "string" ? value : JSON.stringify(value);
}

// An open pool or timer would otherwise keep the process alive until the trial timed out.
function exit(stream: NodeJS.WriteStream, text: string, status: number): void {
  stream.write(text, () => process.exit(status));
}

// Afterrun reads this line to tell a provider's outage, or a bad key, from the agent's own bug.
function described(error: any, depth = 0): string {
  if (Object(error) !== error) return String(error);
  const name = error.name === "Error" ? error.constructor.name : error.name;
  const facts = { status: error.status ?? error.statusCode, code: error.code, url: error.url };
  const cause = error.cause ?? error.lastError ?? error.errors?.[0];
  return [
    [name, String(error.message ?? "").slice(0, 2000)].filter(Boolean).join(": "),
    ...Object.entries(facts).flatMap(([key, value]) => (value ? `${key}: ${value}` : [])),
    ...(cause && depth < 5 ? [`[cause]: ${described(cause, depth + 1)}`] : []),
  ].filter(Boolean).join(", ");
}
