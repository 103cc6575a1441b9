// Signs in, and shows the view that the address's fragment names.

import { adapters } from "./adapters.js";
import { follow, gateway, get, secret } from "./api.js";
import { empty, field, fill, h, heading, problem } from "./dom.js";
import { overview } from "./overview.js";
import { playground } from "./playground.js";
import { requests } from "./requests.js";
import { usage } from "./usage.js";

// The gateway decides what a key may do. These only spare the user a refusal.
const RECORDS = { scopes: ["manage", "admin"], isOfTenant: true };
const VIEWS = [
  { name: "Overview", build: overview, ...RECORDS },
  { name: "Adapters", build: adapters, scopes: ["infer", "manage"] },
  { name: "Requests", build: requests, ...RECORDS },
  { name: "Usage", build: usage, ...RECORDS },
  { name: "Playground", build: playground, scopes: ["infer"] },
];
const [nav, who, away, main] = ["nav", "#who", "#away", "main"].map((s) => document.querySelector(s));

let key = null; // what the gateway says of it
let showing = new AbortController();

/** Ends the calls of whatever was shown, and gives a signal for what comes next. */
function leave() {
  showing.abort();
  away.hidden = true;
  showing = new AbortController();
  return showing.signal;
}

function whyNot(view) {
  if (!view.scopes.some((scope) => key.scopes.includes(scope))) {
    return `It needs a key with the scope ${view.scopes.join(" or ")}.`;
  }
  return view.isOfTenant && key.adapter && `This key is only for the adapter ${key.adapter}.`;
}

function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text; // it has a stray %
  }
}

function show() {
  if (!key) return;
  const [name, ...rest] = location.hash.slice(1).split("/");
  const subject = decoded(rest.join("/"));
  const view = VIEWS.find((v) => v.name.toLowerCase() === name) ?? VIEWS.find((v) => !whyNot(v));
  const signal = leave();
  document.title = `${view.name} · lorafleet`;
  fill(nav, VIEWS.map((each) =>
    h("a", { href: `#${each.name.toLowerCase()}`, "aria-current": each === view && "page" }, each.name)));
  fill(main, whyNot(view)
    ? [heading("h1", view.name), empty("This key cannot open this view", whyNot(view))]
    : view.build({ key, subject, signal }));
  main.focus({ preventScroll: true });
}

function enter() {
  const draw = (about) => {
    key = about;
    const role = key.is_operator ? "operator" : key.scopes.toSorted().join(", ");
    fill(who,
      h("span.identity", {}, h("strong", {}, key.tenant), h("span.muted", {}, key.label)),
      h("span.tag", {}, role),
      h("button.quiet", { onclick: () => signIn() }, "Sign out"));
    show();
  };
  follow({ read: (live) => get("key", {}, live), draw, fail: signIn, signal: leave(), once: true });
}

function signIn(error) {
  leave();
  secret.forget();
  key = null;
  document.title = "lorafleet";
  // It has no name, so that no submission could put it in an address.
  const input = h("input", { type: "password", required: true, autocomplete: "off" });
  const onsubmit = (event) => {
    event.preventDefault();
    if (!/^[ -~]+$/.test(input.value.trim())) {
      return signIn(new Error("That cannot be an API key. Paste the key alone."));
    }
    secret.set(input.value.trim());
    enter();
  };
  fill(nav);
  fill(who);
  fill(main,
    h("form.card.sign-in", { onsubmit },
      heading("h1", "Sign in", "The key stays in this tab until you close it or sign out."),
      field("API key", input),
      error && problem(error),
      h("button.primary", {}, "Sign in"),
      h("p.muted", {}, "A local fleet says where its first key is when it starts.")));
  input.focus();
}

gateway.addEventListener("refused", (event) => signIn(event.detail));
gateway.addEventListener("reached", () => (away.hidden = true));
gateway.addEventListener("away", (event) => {
  const message = `${event.detail.message} What you see may be old. Trying again…`;
  if (away.textContent !== message) fill(away, message);
  away.hidden = false;
});
addEventListener("hashchange", show);
if (secret.get()) enter();
else signIn();
