// The Models page's panels for local models, downloads and search.
import { ask, badge, empty, h } from "./dom.js";
import { bytes, counted } from "./figures.js";
import { patch } from "./live.js";
import { described, isOn } from "./runtime.js";
import { search } from "./search.js";

export function libraryPanels(state, change) {
  const heading = h("h2", { tabindex: -1 }, "Local models");
  const models = h("div", { class: "stack" });
  const refusal = h("div", { class: "slot" });
  const downloads = h("section", { class: "stack slot" });
  const pullRefusal = h("div", { class: "slot" });
  const pull = (model) => change("library", "pull", { body: { model } }, pullRefusal);

  async function remove(id) {
    const { size_bytes } = state.library.models.find((each) => each.id === id);
    const warning = h("p", {}, h("code", {}, id), ` (${bytes(size_bytes)}) will be deleted from the disk.`);
    if (!(await ask("Remove this model?", warning, { action: "Remove", danger: true }))) return;
    if (await change("library", "remove", { body: { model: id } }, refusal)) heading.focus();
  }

  async function use(id, slot) {
    if (!(await change("runtime", "swap", { body: { model: id } }, slot))) return;
    heading.focus({ preventScroll: true });
    document.querySelector(".runtime .status").scrollIntoView({ block: "nearest" });
  }

  const isInUse = (id) => state.runtime.model_id === id && isOn(state.runtime);

  function modelRow(model) {
    const { id, name, kind } = model;
    const start = h("button", { "data-key": "use", "aria-label": `Use ${name}`, onclick: () => use(id, refusal) }, "Use");
    return h(
      "li",
      { class: "entry", "data-key": id },
      described(name, kind, [bytes(model.size_bytes), model.reference ?? id]),
      h(
        "div",
        { class: "row" },
        isInUse(id) ? badge("In use", "accent") : kind ? start : badge("Broken file", "bad"),
        h("button", { class: "quiet", "data-key": "remove", "aria-label": `Remove ${name}`, onclick: () => remove(id) }, "Remove"),
      ),
    );
  }

  // One button cancels and resumes, so that it keeps the focus.
  function toggle(model) {
    const running = state.library.downloads.some((each) => each.model === model && each.state === "running");
    change("library", running ? "cancel" : "pull", { body: { model } }, pullRefusal);
  }

  async function discard(model) {
    const { state: stage, done_bytes } = state.library.downloads.find((each) => each.model === model);
    const warning = h("p", {}, `The ${bytes(done_bytes)} that arrived of `, h("code", {}, model), " will be deleted from the disk.");
    if (stage !== "done" && done_bytes && !(await ask("Delete this download?", warning, { action: "Delete", danger: true }))) return;
    if (await change("library", "discard", { body: { model } }, pullRefusal)) heading.focus();
  }

  function downloadRow(download) {
    const { model, state: stage, done_bytes, total_bytes, message, model_id } = download;
    const button = (key, label, onclick, look) => h("button", { class: look, "data-key": key, "aria-label": `${label} ${model}`, onclick }, label);
    const action = { running: "Cancel", cancelled: "Resume", error: "Retry" }[stage];
    const progress = { class: `meter ${stage}`, max: total_bytes, value: total_bytes ? done_bytes : null, "aria-label": model };
    const isUsable = state.library.models.some(({ id, kind }) => id === model_id && kind) && !isInUse(model_id);
    return h(
      "li",
      { class: "entry", "data-key": model },
      described(model.replace(/^hf:/, ""), null, progressFacts(download)),
      h(
        "div",
        { class: "row" },
        action && button("toggle", action, () => toggle(model)),
        isUsable && button(model_id, "Start", () => use(model_id, pullRefusal), "primary"),
        stage !== "running" && button("discard", stage !== "done" && done_bytes ? "Delete" : "Dismiss", () => discard(model), "quiet"),
      ),
      (stage === "running" || (stage === "cancelled" && total_bytes > 0)) && h("progress", progress),
      stage === "error" && h("p", { class: "notice bad small" }, message),
    );
  }

  function draw() {
    const { library } = state;
    const taken = library.models.reduce((sum, each) => sum + each.size_bytes, 0);
    const total = library.models.length ? `${counted(library.models.length, "model")}, ${bytes(taken)}, in ` : "In ";
    patch(
      models,
      library.models.length
        ? h("ul", { class: "card list" }, library.models.map(modelRow))
        : h("div", { class: "card" }, empty("No local models", "Search below, or put GGUF files in the folder.")),
      h("p", { class: "muted small wrap" }, total, h("code", {}, library.folder), ". Choose another with ", h("code", {}, "forge models folder"), "."),
    );
    const rows = library.downloads.map(downloadRow);
    patch(downloads, rows.length > 0 && [h("h2", {}, "Downloads"), h("ul", { class: "card list" }, rows)]);
  }

  const { form, results } = search(async (model) => {
    await pull(model);
    (pullRefusal.firstChild ?? downloads).scrollIntoView({ block: "nearest" });
  });
  const element = h(
    "div",
    { class: "sections" },
    h("section", { class: "stack" }, heading, refusal, models),
    downloads,
    h("section", { class: "stack" }, h("h2", {}, "Get models"), form, pullRefusal, results),
  );
  return { element, draw };
}

function progressFacts({ state, file, done_bytes, total_bytes, message }) {
  if (state === "done") return ["Downloaded"];
  const share = total_bytes && `${Math.floor((100 * done_bytes) / total_bytes)}%`;
  const amount = total_bytes ? `${bytes(done_bytes)} of ${bytes(total_bytes)}` : done_bytes && bytes(done_bytes);
  if (state !== "running") return [state === "error" ? "Failed" : "Unfinished", share, amount];
  return [share, amount, done_bytes < total_bytes ? file : message || "Asking Hugging Face…"];
}
