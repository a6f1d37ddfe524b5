// Connects a Node agent to Afterrun's trials. Copy this file; it needs Node 18 and no packages.

import { json } from "node:stream/consumers";

const TRIAL_URL = process.env.AFTERRUN_TRIAL_URL;
const OUTAGE_STATUS = 75;
const NO_CONNECTION = /^(ECONNREFUSED|ECONNRESET|ENOTFOUND|EAI_AGAIN|ETIMEDOUT|UND_ERR_CONNECT_TIMEOUT)$/;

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
    exit(process.stderr, `\n${String(error).replaceAll("\n", " ")}`, isOutage(error) ? OUTAGE_STATUS : 1);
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

// 429, 5xx or no connection, as fetch and the common model clients report them.
function isOutage(error) {
  if (!error) return false;
  const status = error.status ?? error.statusCode;
  return status === 429 || status >= 500 || NO_CONNECTION.test(error.code) || isOutage(error.cause);
}
