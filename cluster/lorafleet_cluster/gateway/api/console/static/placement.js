// The map of which replica holds which adapter in which tier.

import { follow, get } from "./api.js";
import { empty, fill, h, heading, problem, searchBox } from "./dom.js";
import { TIERS, count, whole } from "./format.js";

const FREE_SLOTS_SHOWN = 16;

export function placement({ key, signal }) {
  const pools = h("div.pools");
  const refresh = follow({
    signal,
    read: (live) => get("placement", { search: search.value.trim() }, live),
    fail: (error) => fill(pools, problem(error)),
    draw: (data) => fill(pools, data.pools.length
      ? data.pools.map(pool)
      : empty("No replica holds an adapter of yours", "Call one, and it appears here.")),
  });
  const search = searchBox("Find an adapter", refresh);
  const note = `Each ${key.is_operator ? "adapter" : "of your adapters"}, in the nearest tier that holds it. A solid one is serving requests now.`;
  return [heading("h2", "Placement", note, search), pools];
}

function pool({ name, base, hardware, engine, replicas }) {
  const ownName = name !== base.replaceAll("/", "-") && name; // by default it is the base's
  return h("section", {},
    h("h3", {}, base, [ownName, hardware, engine].map((word) => word && h("span.tag", {}, word))),
    replicas.length
      ? h("div.replicas", {}, replicas.map(replica))
      : empty("This pool has no replica now", "One may be starting, or the pool has scaled to zero."));
}

function replica({ id, tiers, slots, requests, is_cordoned }) {
  return h("article.card.replica", { "aria-label": `Replica ${id}` },
    h("div.title", {},
      h("code", {}, id),
      is_cordoned && h("span.tag.bad", {}, "cordoned"),
      requests !== undefined && h("span.muted", {}, requests ? count(requests, "request") : "idle")),
    Object.entries(tiers).map(([name, held]) => tier(name, held, name === "slot" && slots)));
}

function tier(name, { held, found, adapters }, slots) {
  const free = slots && found === held ? Math.max(0, Math.min(slots - held, FREE_SLOTS_SHOWN)) : 0;
  const more = found - adapters.length;
  return h(`div.tier.${name}`, {},
    h("div", {}, TIERS[name], h("span.muted", {}, slots ? `${held} of ${slots}` : whole(held))),
    h("ul", { "aria-label": TIERS[name] },
      adapters.map(chip),
      Array.from({ length: free }, () => h("li.chip.free", { "aria-hidden": true })),
      more > 0 && h("li.muted", {}, `and ${whole(more)} more`),
      held > 0 && !found && h("li.muted", {}, "No match")));
}

function chip({ name, requests }) {
  return h(requests ? "li.chip.busy" : "li.chip", {},
    name,
    requests > 0 && h("b", { title: count(requests, "request") }, requests));
}
