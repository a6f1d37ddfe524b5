// Connects a Node agent to Afterrun's trials. Copy this file; it needs Node 18 and no packages.

import { json } from "node:stream/consumers";

const TRIAL_URL = process.env.AFTERRUN_TRIAL_URL;

export const inTrial = Boolean(TRIAL_URL);

/** The environment refused a call, or could not answer it. */
export class ToolError extends Error {}

/** In production the tool runs as written. In a trial the environment answers. */
export function tool(name, run) {
  if (!inTrial) return run;
  return async (args = {}) => {
    const call = { name, arguments: args };
    const answer = await post({ ...call, can_run: true });
    if (answer.run) return runForReal(call, run);
    if (answer.error !== null) throw new ToolError(answer.error);
    return answer.result;
  };
}

/** Answers the task on standard input with `agent(input, { history, context, now })`. */
export async function trial(agent) {
  const { input, ...rest } = await json(process.stdin);
  console.log = console.info = console.debug = console.error; // standard output is the answer
  try {
    const answer = (await agent(input, rest)) ?? "";
    exit(process.stdout, typeof answer === "string" ? answer : JSON.stringify(answer), 0);
  } catch (error) {
    exit(process.stderr, `\n${described(error).replaceAll("\n", " ")}`, 1);
  }
}

// An open pool or timer would otherwise keep the process alive until the trial timed out.
function exit(stream, text, status) {
  stream.write(text, () => process.exit(status));
}

// Only for a tool whose rule says `real: true`.
async function runForReal(call, run) {
  const ran = {};
  try {
    return (ran.result = await run(call.arguments));
  } catch (error) {
    ran.error = error?.message || String(error);
    throw error;
  } finally {
    await post({ ...call, ran });
  }
}

async function post(body) {
  const reply = await fetch(`${TRIAL_URL}/call`, { method: "POST", body: JSON.stringify(body) });
  if (!reply.ok) throw new Error(`Afterrun answered ${reply.status}: ${await reply.text()}`);
  return reply.json();
}

// Afterrun reads this line to tell a provider's outage, or a bad key, from the agent's own bug.
function described(error, depth = 0) {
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
