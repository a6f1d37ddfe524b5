// Connects a Node agent to Afterrun's trials. It needs Node 18 and no packages.
// afterrun.mjs is compiled from afterrun/sdk/typescript/afterrun.ts, and may be copied as it is.
const TRIAL_URL = globalThis.process?.env?.AFTERRUN_TRIAL_URL; // an edge runtime has no `process`
/** Whether this process is a trial, so that code which must not run in one can skip. */
export const inTrial = Boolean(TRIAL_URL);
/** The environment refused a call, or could not answer it. */
export class ToolError extends Error {
}
const MARKED = Symbol.for("afterrun.marked");
export function tool(name, run) {
    return inTrial ? answered({ name }, run) : run;
}
/**
 * Marks all the tools of the AI SDK, given as the object that `generateText` takes or as an agent.
 * It returns its argument, which in production it leaves untouched.
 */
export function markTools(tools) {
    if (!inTrial)
        return tools;
    if ("generate" in tools && typeof tools.generate === "function") {
        if ("tools" in tools && tools.tools)
            markTools(tools.tools);
        return tools;
    }
    if (Array.isArray(tools) || tools instanceof Promise || "inputSchema" in tools) {
        throw new TypeError("markTools takes an agent or an object, as in markTools({ getOrder })");
    }
    // The object itself is changed, so that no other reference to it reaches production.
    for (const [name, one] of Object.entries(tools)) {
        const copy = marked(name, one);
        // A frozen object, such as a module's exports, may still hold tools that can be changed.
        if (copy !== one && !Reflect.set(tools, name, copy))
            one.execute = copy.execute;
    }
    return tools;
}
/** Answers the task on standard input with `agent(input, { history, context, now })`, and exits. */
export async function trial(agent) {
    let text = "";
    for await (const piece of process.stdin.setEncoding("utf8"))
        text += piece;
    const { input, ...turn } = JSON.parse(text);
    console.log = console.info = console.debug = console.error; // standard output is the answer
    try {
        const answer = (await agent(input, turn)) ?? "";
        exit(process.stdout, asText(answer), 0);
    }
    catch (error) {
        exit(process.stderr, `\n${described(error).replaceAll("\n", " ")}`, 1);
    }
}
function marked(name, one) {
    // A tool with no `execute` is the provider's or the application's to answer.
    if (typeof one?.execute !== "function" || MARKED in one.execute)
        return one;
    // The AI SDK's MCP client gives its tools `_meta`, and expects MCP's form of a result from them.
    const convert = "_meta" in one && !one.outputSchema ? asMcpResult : undefined;
    return { ...one, execute: answered({ name, unmarked: true }, one.execute.bind(one), convert) };
}
function answered(about, run, convert) {
    const ask = async (args = {}, ...rest) => {
        const call = { ...about, arguments: args };
        const answer = await post({ ...call, can_run: true });
        if (answer.run)
            return runForReal(call, () => run(args, ...rest));
        if (answer.error !== null)
            throw new ToolError(answer.error);
        return convert ? convert(answer.result) : answer.result;
    };
    return Object.assign(ask, { [MARKED]: true });
}
// Only for a tool whose rule says `real: true`, or that afterrun.yaml lists under `unwrapped`.
async function runForReal(call, run) {
    const ran = {};
    try {
        const result = await run();
        if (!result?.[Symbol.asyncIterator])
            return (ran.result = result);
        for await (ran.result of result)
            ; // the last of a stream's values is its result
        return ran.result;
    }
    catch (error) {
        ran.error = error?.message || String(error);
        throw error;
    }
    finally {
        await post({ ...call, ran });
    }
}
async function post(body) {
    const text = JSON.stringify(body, (_, one) => (typeof one === "bigint" ? Number(one) : one));
    const reply = await fetch(`${TRIAL_URL}/call`, { method: "POST", body: text });
    if (!reply.ok)
        throw new Error(`Afterrun answered ${reply.status}: ${await reply.text()}`);
    return (await reply.json());
}
function asMcpResult(result) {
    if (Array.isArray(result?.content))
        return result;
    return { content: [{ type: "text", text: asText(result) }] };
}
function asText(value) {
    return typeof value === "string" ? value : JSON.stringify(value);
}
// An open pool or timer would otherwise keep the process alive until the trial timed out.
function exit(stream, text, status) {
    stream.write(text, () => process.exit(status));
}
// Afterrun reads this line to tell a provider's outage, or a bad key, from the agent's own bug.
function described(error, depth = 0) {
    if (Object(error) !== error)
        return String(error);
    const name = error.name === "Error" ? error.constructor.name : error.name;
    const facts = { status: error.status ?? error.statusCode, code: error.code, url: error.url };
    const cause = error.cause ?? error.lastError ?? error.errors?.[0];
    return [
        [name, String(error.message ?? "").slice(0, 2000)].filter(Boolean).join(": "),
        ...Object.entries(facts).flatMap(([key, value]) => (value ? `${key}: ${value}` : [])),
        ...(cause && depth < 5 ? [`[cause]: ${described(cause, depth + 1)}`] : []),
    ].filter(Boolean).join(", ");
}
