// Calls the gateway. The key lives in this tab's sessionStorage, and travels only in a header.

const PERIOD_MS = 2000;
const PATIENCE_MS = 30_000;

/** Says "reached", "away" or "refused". The last two have the error as `detail`. */
export const gateway = new EventTarget();

export const secret = {
  get: () => sessionStorage.getItem("key"),
  set: (key) => sessionStorage.setItem("key", key),
  forget: () => sessionStorage.removeItem("key"),
};

export async function send(path, { signal, method = "GET", body } = {}) {
  const headers = { authorization: `Bearer ${secret.get()}`, "content-type": "application/json" };
  let response;
  try {
    response = await fetch(path, { method, headers, signal, body: JSON.stringify(body) });
  } catch (error) {
    if (error.name === "AbortError") throw error;
    const isSlow = error.name === "TimeoutError";
    const message = isSlow ? "The gateway took too long to answer." : "The gateway cannot be reached.";
    throw Object.assign(new Error(message), { isPassing: true, isSlow });
  }
  if (response.ok) return response;
  const said = (await response.json().catch(() => null))?.error;
  signal?.throwIfAborted(); // the view was left, perhaps with the reason unread
  const error = new Error(said?.message ?? `The gateway answered with HTTP ${response.status}.`);
  if (response.status === 401 || said?.code === "tenant_suspended") tell("refused", error);
  throw Object.assign(error, { isPassing: response.status > 500 });
}

export async function get(route, query = {}, signal = new AbortController().signal) {
  const patient = AbortSignal.any([signal, AbortSignal.timeout(PATIENCE_MS)]);
  const response = await send(`/console/api/${route}?${new URLSearchParams(query)}`, { signal: patient });
  tell("reached");
  return response.json();
}

/**
 * Reads until `signal` aborts, and draws what has changed. While the gateway is away, what was
 * drawn stays. With `once`, it stops at the first answer. Returns a function that starts afresh.
 */
export function follow({ read, draw, fail, signal, once = false }) {
  let turn;
  async function start() {
    turn?.abort();
    turn = new AbortController();
    const live = AbortSignal.any([signal, turn.signal]);
    let drawn;
    while (!live.aborted) {
      try {
        if (!document.hidden || drawn === undefined) {
          const data = await read(live);
          live.throwIfAborted();
          if (drawn !== (drawn = JSON.stringify(data))) draw(data);
          if (once) return;
        }
      } catch (error) {
        if (live.aborted) return;
        // A read that took too long would only take too long again.
        if (error.isPassing && !(once && error.isSlow)) tell("away", error);
        else {
          drawn = null;
          fail(error);
          if (once) return;
        }
      }
      await new Promise((resume) => setTimeout(resume, PERIOD_MS));
    }
  }
  queueMicrotask(start);
  return start;
}

function tell(kind, detail) {
  gateway.dispatchEvent(new CustomEvent(kind, { detail }));
}
