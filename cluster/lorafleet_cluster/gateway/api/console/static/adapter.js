// One adapter's aliases and versions, and rolling an alias back.

import { follow, get, send } from "./api.js";
import { empty, fill, h, heading, problem, table } from "./dom.js";
import { bytes, date, short, span } from "./format.js";

const ORIGINS = { upload: "An upload", memory: "Memory", uri: "An address", merge: "A merge" };

export function shares({ weights }) {
  const pairs = Object.entries(weights);
  if (pairs.length === 1) return `version ${pairs[0][0]}`;
  return pairs.map(([number, share]) => `version ${number} (${short(100 * share)}%)`).join(", ");
}

export function adapter({ key, name, signal }) {
  const [body, outcome] = [h("div.stack"), h("div", { role: "status" })];
  const mayRollBack = key.scopes.includes("manage");
  const read = (live) => get(`adapters/${encodeURIComponent(name)}`, {}, live);

  async function rollBack(alias) {
    if (!(await confirmed(alias, signal))) return;
    try {
      // The page may be old, or an earlier click still on its way.
      const query = new URLSearchParams({ expected: JSON.stringify(alias) });
      const path = `/console/api/rollback/${encodeURIComponent(alias.name)}?${query}`;
      const moved = await (await send(path, { method: "POST" })).json();
      fill(outcome, h("p.done", {}, `${moved.name} now serves ${shares(moved)}.`));
    } catch (error) {
      fill(outcome, problem(error));
    }
    refresh();
  }

  function rollback(alias) {
    if (!alias.previous) return h("span.muted", {}, "No earlier version");
    const about = { "aria-label": `Roll back ${alias.name}`, disabled: !mayRollBack };
    return h("button", { ...about, onclick: () => rollBack(alias) }, `Roll back to version ${alias.previous}`);
  }

  function draw({ aliases, versions, retention }) {
    const pointing = ({ number }) =>
      aliases.map((alias) => number in alias.weights && h("span.tag.good", {}, alias.name));
    fill(body,
      heading("h2", "Aliases", !mayRollBack && "Rolling back needs a key with the scope manage."),
      aliases.length
        ? table("Aliases", [
          ["Alias", (alias) => h("strong", {}, alias.name)],
          ["Serves", shares],
          ["Rollback", rollback, "number"],
        ], aliases)
        : empty("No version has been promoted", "Until one is, call a version by its number."),
      heading("h2", "Versions", retention && rule(retention)),
      table("Versions", [
        ["Version", (version) => [h("strong", {}, version.number), " ", pointing(version), labels(version), warnings(version)]],
        ["Digest", ({ digest }) => h("code", { title: digest }, digest.slice(0, 12))],
        ["From", origin, "minor"],
        ["Base", (version) => version.base, "minor"],
        ["Rank", (version) => version.rank, "number minor"],
        ["Size", (version) => bytes(version.size_bytes), "number minor"],
        ["Pushed", (version) => date(version.create_time), "number"],
      ], versions.toReversed()));
  }

  const refresh = follow({ read, draw, signal, once: true, fail: (e) => fill(body, problem(e)) });
  const play = key.scopes.includes("infer") && h("a.button", { href: `#playground/${name}` }, "Try it");
  return [heading("h1", name, h("a", { href: "#adapters" }, "← All adapters"), play), outcome, body];
}

function rule({ keep_last, keep_every, keep_for }) {
  const kept = [
    `the newest ${keep_last ?? 1}`,
    keep_every && `multiples of ${keep_every}`,
    keep_for && `those younger than ${span(keep_for)}`,
  ];
  return `Each push deletes all but ${kept.filter(Boolean).join(", ")}, and any in use.`;
}

function labels({ labels }) {
  const tags = Object.entries(labels).map(([key, value]) => h("span.tag", {}, `${key}=${value}`));
  return tags.length > 0 && h("div.labels", {}, tags);
}

function origin({ origin: { kind, uri, recipe, actor } }) {
  return h("div.origin", {}, uri || recipe || ORIGINS[kind], actor && h("p.muted", {}, `by ${actor}`));
}

function warnings({ warnings, other_base }) {
  const accepted = other_base ? [`It was trained on another base: ${other_base}.`] : [];
  return [...accepted, ...warnings].map((text) => h("p.warning", {}, text));
}

function confirmed(alias, signal) {
  return new Promise((resolve) => {
    const onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    };
    const dialog = h("dialog.card", { "aria-labelledby": "question", onclose },
      h("h2", { id: "question" }, `Roll back ${alias.name}?`),
      h("p", {},
        `It serves ${shares(alias)}. Within 2 s, all its new requests will go to version `,
        `${alias.previous}. Those that are running will finish as they are.`),
      h("div.controls", {},
        h("button", { autofocus: true, onclick: () => dialog.close() }, "Cancel"),
        h("button.primary", { onclick: () => dialog.close("yes") }, "Roll back")));
    signal.addEventListener("abort", () => dialog.close());
    document.body.append(dialog);
    dialog.showModal();
  });
}
