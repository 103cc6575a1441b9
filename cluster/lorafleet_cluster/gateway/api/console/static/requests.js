// The last requests, and where their time went.

import { follow, get } from "./api.js";
import { empty, facts, fill, h, heading, problem } from "./dom.js";
import { TIERS, clock, duration, whole } from "./format.js";

const STAGES = {
  queued: "Queued",
  slot_wait: "Slot wait",
  fetch: "Fetch",
  load: "Load",
  prefill: "Prefill",
  decode: "Decode",
  unanswered: "No token yet",
  other: "Other",
};
const TITLES = ["Began", "Model", "Outcome", "Tokens in, out", "First token", "Total", "Breakdown"];

export function requests({ key, signal }) {
  const [body, rows, state] = [h("div"), h("div"), h("span.muted", { role: "status" }, "Live")];
  const list = h("div.card.scrolls", {},
    h("div.requests", {}, h("div.row.titles", {}, TITLES.map((title) => h("span", {}, title))), rows));
  let latest = [];

  // Rows that stay are left alone, so that the keyboard's focus stays too.
  function draw() {
    const isHeld = rows.querySelector("[open]");
    fill(state, isHeld ? "Paused while a request is open" : "Live");
    if (!latest.length) return fill(body, empty("No requests in the last hour", "Send one from the playground."));
    if (!list.isConnected) fill(body, list);
    if (isHeld) return;
    for (const old of [...rows.children]) {
      if (!latest.some(({ id }) => id === old.dataset.id)) old.remove();
    }
    latest.forEach((request, index) => {
      const there = rows.children[index];
      if (there?.dataset.id !== request.id) rows.insertBefore(row(request, key, draw), there ?? null);
    });
  }

  follow({
    signal,
    read: (live) => get("requests", {}, live),
    fail: (error) => fill(body, problem(error)),
    draw: (data) => {
      latest = data.requests;
      draw();
    },
  });
  const legend = Object.entries(STAGES).map(([stage, label]) => h(`span.swatched.${stage}`, {}, label));
  const note = `The last 50 to end${key.is_operator ? ", of all tenants" : ""}. Prompts and answers are not kept.`;
  return [heading("h1", "Requests", note, state), h("div.stages", {}, legend), body];
}

function row(request, key, ontoggle) {
  const { outcome, total_s } = request;
  const counted = Object.values(request.seconds).reduce((a, b) => a + b, 0);
  const rest = Math.max(0, total_s - counted);
  const isUnanswered = request.model && request.first_token_s === null;
  const seconds = { ...request.seconds, [isUnanswered ? "unanswered" : "other"]: rest };
  const stages = Object.keys(STAGES).filter((stage) => seconds[stage] > 0);
  const look = { ok: ".good", cancelled: "" }[outcome] ?? ".bad";
  return h("details", { "data-id": request.id, ontoggle },
    h("summary.row", {},
      h("span.muted", {}, clock(request.started)),
      h("span.model", {},
        key.is_operator && h("span.muted", {}, `${request.tenant} / `),
        request.model || h("span.muted", {}, "–")),
      h("span", {}, h(`span.tag${look}`, {}, outcome.replaceAll("_", " "))),
      h("span", {}, `${whole(request.prompt_tokens)}, ${whole(request.output_tokens)}`),
      h("span", {}, duration(request.first_token_s)),
      h("span", {}, duration(total_s)),
      h("span.breakdown", {}, stages.map((stage) =>
        h(`i.${stage}`, {
          title: `${STAGES[stage]}: ${duration(seconds[stage])}`,
          style: { width: `${(100 * seconds[stage]) / (counted + rest)}%` },
        })))),
    facts(Object.fromEntries(stages.map((stage) => [STAGES[stage], duration(seconds[stage])]))),
    facts({
      "Request id": h("code", {}, request.id),
      Model: request.model,
      Base: request.base,
      Pool: request.pool,
      Replica: request.replica && h("code", {}, request.replica),
      "Found in": TIERS[request.tier],
      Resumes: request.resumes || null,
    }));
}
