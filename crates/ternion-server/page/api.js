// Calls to the server. Its URLs are relative, so that the page works under a proxy's path.

/** A call that failed, with a message for the reader, and what the server said of the cause. */
export class Failure extends Error {
  constructor(message, { status, code } = {}) {
    super(message);
    Object.assign(this, { status, code });
  }
}

/** Of those that can chat. */
export async function modelNames(key) {
  const response = await call("v1/models", key);
  return (await response.json()).data.filter(({ task }) => (task ?? "generate") === "generate").map(({ id }) => id);
}

/**
 * The chunks of an answer, as they come. Aborting the signal closes the connection, which cancels the work.
 * `onSign` is called for whatever arrives, even the comments that only keep the stream alive.
 */
export async function* chat(fields, key, { signal, onSign }) {
  const body = JSON.stringify({ ...fields, stream: true, stream_options: { include_usage: true } });
  const response = await call("v1/chat/completions", key, { method: "POST", body, signal });
  let isWhole = false;
  for await (const data of events(response.body, onSign)) {
    // Reading on to the end keeps the connection for the next request.
    isWhole ||= data === "[DONE]";
    if (isWhole) continue;
    const chunk = JSON.parse(data);
    if (chunk.error) throw new Failure(`The server failed: ${chunk.error.message}`, chunk.error);
    yield chunk;
  }
  if (!isWhole) throw new Failure("The connection was lost before the answer ended.");
}

async function call(url, key, options) {
  if (/[^ -~]/.test(key)) throw new Failure("A key has only ASCII characters.", { status: 401 });
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(url, { ...options, headers }).catch(() => {
    throw new Failure("The server cannot be reached. Check that it is running.");
  });
  if (response.ok) return response;
  // A proxy's error need not be JSON.
  const error = (await response.json().catch(() => null))?.error;
  const cause = { ...error, status: response.status };
  throw new Failure(explain(cause, key), cause);
}

function explain({ status, code, message }, key) {
  if (status === 401) return key ? "The server refused this key." : "This server needs an API key.";
  if (status === 429) return "The server is busy. Try again in a moment.";
  // The reader never saw the request, so the name of its field would not help.
  const cause = message?.replace(/^`[\w.[\]]+`: /, "");
  if (code === "context_length_exceeded") return cause;
  return cause ? `The server answered ${status}: ${cause}` : `The server answered ${status}.`;
}

/** The data of server-sent events, until the stream ends or breaks. Ternion gives each event one line of it. */
async function* events(body, onSign) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    onSign();
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) if (line.startsWith("data:")) yield line.slice("data:".length).trim();
  }
}
