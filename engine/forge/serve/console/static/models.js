// The Models page: the endpoints, the runtime and the model library.
import { api } from "./api.js";
import { badge, empty, fill, h, notice, stylesheet } from "./dom.js";
import { counted, dot, figures, number } from "./figures.js";
import { libraryPanels } from "./library.js";
import { patch, poll } from "./live.js";
import { STATUS_TONES, kindBadge, runtimePanel } from "./runtime.js";

await Promise.all([stylesheet("figures.css"), stylesheet("models.css")]);

const TONES = { ...STATUS_TONES, up: "good", down: "bad", "key refused": "bad", failing: "bad", busy: "warn", unproven: "warn" };
const BREAKERS = {
  closed: ["Breaker closed", ""],
  "half-open": ["Half-open", "warn"],
  open: ["Breaker open", "bad"],
  out: ["Out of use", "bad"],
};

export function mount(element) {
  const state = { runtime: null, library: null };
  let changes = 0;
  let refused = null;

  /** Sends a change, and shows its answer as the new `part` of the state or its refusal in `slot`. */
  async function change(part, path, options, slot) {
    dropRefusal();
    try {
      state[part] = await api(`/api/${part}/${path}`, { method: "POST", body: {}, ...options });
      changes += 1;
      draw();
      return true;
    } catch (error) {
      dropRefusal();
      refused = { slot, during: error.status ? situation() : null };
      fill(slot, notice(error.message));
      return false;
    }
  }

  /** A refusal is shown until the next change, or until what it may have been about is different. */
  function situation() {
    const { runtime, library } = state;
    return JSON.stringify([runtime?.status, runtime?.name, library?.models, library?.downloads.map((each) => each.state)]);
  }

  function dropRefusal() {
    if (refused) fill(refused.slot);
    refused = null;
  }

  const badEdit = h("div", { class: "slot" });
  const fault = h("div", { class: "slot" });
  const endpoints = h("div", { class: "grid endpoints" });
  const runtime = runtimePanel(state, change);
  const library = libraryPanels(state, change);
  const body = h(
    "div",
    { class: "sections" },
    h("section", { class: "stack" }, h("h2", {}, "Endpoints"), endpoints),
    h("div", { class: "columns" }, runtime.element, library.element),
  );
  fill(element, h("h1", {}, "Models"), fault, badEdit, body);

  function draw() {
    if (!state.runtime || !state.library) return;
    if (refused && refused.during !== situation()) dropRefusal();
    runtime.draw();
    library.draw();
  }

  async function lookAtEndpoints() {
    const { endpoints: listed, reload_error } = await api("/api/endpoints");
    const lead = h("b", {}, "The last edit is not used, and the last good settings still serve.\n");
    patch(badEdit, reload_error && notice([lead, reload_error]));
    const cards = listed.map(endpointCard);
    const hint = "Name some under endpoints in the pipeline file, or start a local model below.";
    patch(endpoints, cards.length ? cards : h("div", { class: "card none" }, empty("No endpoints", hint)));
  }

  async function lookAtRuntime() {
    const before = changes;
    const [runtime, library] = await Promise.all([api("/api/runtime"), api("/api/library")]);
    if (before !== changes) return; // This is older than what is shown.
    Object.assign(state, { runtime, library });
    draw();
  }

  return poll(
    () => Promise.all([lookAtEndpoints(), lookAtRuntime()]),
    (error) => {
      patch(fault, error && notice(error.message));
      body.classList.toggle("outdated", Boolean(error));
    },
  );
}

function endpointCard(endpoint) {
  const { id, kind, fault, health, in_flight, max_concurrent, waiting, listed } = endpoint;
  const tone = TONES[health] ?? "";
  const facts = [endpoint.host, kind !== "generic" && kind, `priority ${endpoint.priority}`, listed !== null && counted(listed, "model")];
  return h(
    "article",
    { class: "card stack endpoint", "data-key": id },
    h(
      "header",
      {},
      h("div", { class: "title" }, dot(tone), h("h3", { class: "wrap" }, id), badge(health, tone)),
      h("p", { class: "muted small wrap" }, facts.filter(Boolean).join(" · ")),
    ),
    figures({
      "In flight": [number(in_flight), max_concurrent && h("span", { class: "muted small" }, ` of ${number(max_concurrent)}`)],
      Queued: waiting === null ? "–" : number(waiting),
      Served: number(endpoint.served),
    }),
    endpoint.models.length > 0 && h("ul", { class: "breakers" }, endpoint.models.map((model) => breakerRow(model, fault))),
    fault && h("p", { class: "notice bad small log", tabindex: 0 }, fault),
  );
}

function breakerRow({ name, kind, breaker, cause }, alreadyShown) {
  // Only a call closes a breaker, so one may stay open long after its fault has passed.
  const state = cause || breaker === "closed" ? BREAKERS[breaker] : ["Ready to retry"];
  return h(
    "li",
    { "data-key": name },
    h("div", { class: "row" }, h("code", { class: "wrap" }, name), kindBadge(kind)),
    badge(...state),
    cause !== alreadyShown && cause && h("p", { class: "muted small wrap" }, cause),
  );
}
