// The Models page's panel for the runtime: its status, controls and settings.
import { api } from "./api.js";
import { badge, field, h, notice } from "./dom.js";
import { Draft } from "./draft.js";
import { bytes, counted, dot } from "./figures.js";
import { patch } from "./live.js";

export const STATUS_TONES = { starting: "accent", loading: "accent", stopping: "accent", ready: "good", degraded: "warn", error: "bad" };

const KINDS = { chat: "Chat", embed: "Embedding", rerank: "Reranking" };

export const kindBadge = (kind) => kind && h("span", { class: "kind small" }, KINDS[kind]);

/** A model's name and kind, over a line of facts. */
export const described = (title, kind, facts) =>
  h(
    "div",
    { class: "wrap" },
    h("div", { class: "row named" }, h("h3", { class: "wrap" }, title), kindBadge(kind)),
    h("p", { class: "muted small" }, facts.filter(Boolean).join(" · ")),
  );

export const isOn = ({ status }) => !["stopped", "stopping", "error"].includes(status);

export function runtimePanel(state, change) {
  const status = h("div", { class: "stack status" });
  const refusal = h("div", { class: "slot" });
  const settings = settingsForm(state, change);

  function toggle() {
    change("runtime", isOn(state.runtime) ? "stop" : "start", {}, refusal);
  }

  function draw() {
    const { runtime } = state;
    const tone = STATUS_TONES[runtime.status] ?? "";
    const local = runtime.settings.mode === "local";
    const facts = [local ? "llama.cpp on this machine" : "On another server"];
    if (runtime.restarts) facts.push(counted(runtime.restarts, "restart"));
    const on = isOn(runtime);
    patch(
      status,
      h(
        "div",
        { class: "title" },
        dot(tone),
        described(runtime.name ?? "No model chosen", runtime.kind, facts),
        h("span", { role: "status" }, badge(runtime.status, tone)),
        local && h("button", { class: on ? null : "primary", disabled: !runtime.name, onclick: toggle }, on ? "Stop" : "Start"),
      ),
      runtime.last_error && h("p", { class: "notice bad small log", tabindex: 0 }, runtime.last_error),
      runtime.status === "ready" && nextStep(runtime),
      runtime.last_crash && runtime.last_crash !== runtime.last_error && crashLog(runtime.last_crash),
    );
    settings.draw();
  }

  const card = h("div", { class: "card stack runtime" }, status, refusal, settings.element);
  return { element: h("section", { class: "stack" }, h("h2", {}, "Runtime"), card), draw };
}

function nextStep({ name, kind }) {
  const step = { embed: "an embed step", rerank: "a retrieve step's rerank" }[kind];
  function pick() {
    const draft = new Draft();
    draft.picks = { preset: null, agent: false, ...draft.picks, model: name };
  }
  const words = step
    ? ["It cannot chat. Name ", h("code", {}, name), ` in ${step}.`]
    : h("a", { class: "button primary", href: "#/chat", onclick: pick }, "Chat with it");
  return h("p", { class: "muted small wrap", "data-key": `next ${name}` }, words);
}

const crashLog = (text) =>
  h("div", { "data-key": "crash" }, h("p", { class: "muted small" }, "Its last crash:"), h("p", { class: "notice small log past", tabindex: 0 }, text));

function settingsForm(state, change) {
  const count = (attributes) => h("input", { type: "number", placeholder: "Automatic", ...attributes });
  const text = (attributes) => h("input", { autocomplete: "off", spellcheck: "false", maxlength: 1000, ...attributes });
  const inputs = {
    mode: h("select", {}, h("option", { value: "local" }, "This machine"), h("option", { value: "remote" }, "Another server")),
    local: text({ list: "local-models", placeholder: "A local model, or hf:owner/repo", onchange: advise }),
    remote: text({ placeholder: "Its name on that server" }),
    address: text({ type: "url", placeholder: "http://host:8080" }),
    ctx_size: count({ min: 64, max: 2 ** 24 }),
    gpu_layers: count({ min: 0, max: 9999 }),
  };
  // A field that the user has touched is theirs until it is saved or reverted.
  const edited = new Set();
  let advised;
  for (const [name, input] of Object.entries(inputs)) input.addEventListener("input", () => edit(name));

  const choices = h("datalist", { id: "local-models" });
  const advice = h("div", { class: "row spread advice small slot" });
  const remote = h("div", { class: "stack" }, field("Address", inputs.address), field("Model on that server", inputs.remote));
  const sizes = h("div", { class: "halves" }, field("Context size", inputs.ctx_size), field("GPU layers", inputs.gpu_layers));
  const local = h("div", { class: "stack" }, field("Model", inputs.local), choices, sizes, advice);
  const refusal = h("div", { class: "slot" });
  const note = h("span", { class: "muted small", role: "status" });
  const revert = h("button", { type: "button", class: "quiet", onclick: () => settle("") }, "Revert");
  const saver = h("button", {}, "Save settings");
  const element = h(
    "form",
    { class: "stack settings", "aria-label": "Runtime settings", hidden: true, onsubmit: save },
    field("Runs on", inputs.mode),
    remote,
    local,
    refusal,
    h("div", { class: "row end" }, note, revert, saver),
  );

  function edit(name) {
    edited.add(name);
    patch(note, "Not saved");
    draw();
  }

  function settle(word) {
    if (document.activeElement === revert) saver.focus();
    edited.clear();
    patch(note, word);
    patch(refusal);
    draw();
  }

  function valueOf(name) {
    const { type, value } = inputs[name];
    return value.trim() === "" ? null : type === "number" ? Number(value) : value.trim();
  }

  async function save(event) {
    event.preventDefault();
    const sent = [...edited].filter((name) => !inputs[name].disabled);
    const values = new Map(sent.map((name) => [name, valueOf(name)]));
    // The mode always goes too: it says whose `model` this is.
    const body = { mode: inputs.mode.value };
    for (const [name, value] of values) body[name === body.mode ? "model" : name] = value;
    if (!(await change("runtime", "settings", { method: "PUT", body }, refusal))) return;
    if ([...edited].every((name) => inputs[name].disabled || valueOf(name) === values.get(name))) settle("Saved");
  }

  async function advise() {
    const model = (advised = inputs.local.value);
    const known = state.library.models.some(({ id }) => id === model);
    try {
      const { gpus, suggested_layers } = await api(`/api/runtime/gpu${known ? `?${new URLSearchParams({ model })}` : ""}`);
      if (model === advised) showAdvice(gpus, known || !edited.has("local") ? suggested_layers : null);
    } catch (error) {
      advised = undefined; // The next drawing asks again.
      patch(advice, notice(error.message, "warn"));
    }
  }

  function showAdvice(gpus, layers) {
    const lines = gpus.map((gpu) => h("p", {}, h("b", {}, gpu.name), ` · ${bytes(gpu.free_bytes)} of ${bytes(gpu.total_bytes)} free`));
    const take = () => {
      inputs.gpu_layers.value = layers;
      edit("gpu_layers");
    };
    patch(
      advice,
      h("div", { class: "wrap" }, gpus.length ? lines : "No NVIDIA GPU was found, so there are no layers to suggest."),
      layers !== null && h("button", { type: "button", "data-key": layers, onclick: take }, `Use ${counted(layers, "layer")}`),
    );
  }

  function draw() {
    const { settings, models } = state.runtime;
    for (const [name, input] of Object.entries(inputs)) {
      const saved = String(settings[name] ?? models[name] ?? "");
      if (!edited.has(name) && input.value !== saved) input.value = saved;
    }
    element.hidden = false;
    for (const [mode, fields] of Object.entries({ local, remote })) {
      fields.hidden = mode !== inputs.mode.value;
      for (const input of fields.querySelectorAll("input")) input.disabled = fields.hidden;
    }
    revert.hidden = !edited.size;
    saver.classList.toggle("primary", edited.size > 0);
    patch(choices, state.library.models.filter(({ kind }) => kind).map(({ id }) => h("option", { value: id })));
    if (!edited.has("local") && advised !== inputs.local.value) advise();
  }

  return { element, draw };
}
