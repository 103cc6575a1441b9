// A tenant's adapters, a page at a time.

import { adapter, shares } from "./adapter.js";
import { follow, get } from "./api.js";
import { empty, fill, h, heading, problem, searchBox, table } from "./dom.js";
import { bytes, date } from "./format.js";

const ofCurrent = (cell) => ({ current }) => (current ? cell(current) : "–");
const COLUMNS = [
  ["Name", ({ name }) => h("a", { href: `#adapters/${name}` }, name)],
  ["Serves", ({ name, aliases }) => (aliases[0]?.name === name ? shares(aliases[0]) : "Not promoted")],
  ["Aliases", ({ name, aliases }) =>
    aliases.map((alias) => alias.name !== name && h("span.tag", {}, alias.name.slice(name.length)))],
  ["Base", ofCurrent((version) => version.base), "minor"],
  ["Rank", ofCurrent((version) => version.rank), "number minor"],
  ["Size", ofCurrent((version) => bytes(version.size_bytes)), "number minor"],
  ["Pushed", ofCurrent((version) => date(version.create_time)), "number minor"],
];

export function adapters({ key, subject, signal }) {
  if (subject) return adapter({ key, name: subject, signal });
  const list = h("div");
  let starts = []; // the last name of each page before this one
  let last = "";

  const refresh = follow({
    signal,
    read: (live) => get("adapters", { search: search.value.trim(), after: starts.at(-1) ?? "" }, live),
    fail: (error) => fill(list, problem(error)),
    once: true,
    draw: (page) => {
      last = page.adapters.at(-1)?.name;
      previous.disabled = !starts.length;
      next.disabled = !page.has_more;
      pager.hidden = previous.disabled && next.disabled;
      fill(number, `Page ${starts.length + 1}`);
      fill(list, last ? table("Adapters", COLUMNS, page.adapters) : search.value
        ? empty("No adapter matches", "Search for any part of a name.")
        : empty("No adapters yet", ["Push one with ", h("code", {}, "lorafleet push NAME FOLDER"), "."]));
    },
  });
  const turnTo = (pages) => {
    starts = pages;
    refresh();
  };
  const search = searchBox("Search by name", () => turnTo([]));
  const previous = h("button", { onclick: () => turnTo(starts.slice(0, -1)) }, "Previous");
  const next = h("button", { onclick: () => turnTo([...new Set([...starts, last])]) }, "Next");
  const number = h("span.muted");
  const pager = h("div.controls.pager", { hidden: true }, number, previous, next);
  return [heading("h1", "Adapters", `Those of the tenant ${key.tenant}.`, search), list, pager];
}
