// The facts that go into every chat's system prompt.
import { api, unlessGone } from "./api.js";
import { ask, field, fill, h, ignoreDoubleClicks, Problem } from "./dom.js";
import { iconButton } from "./icons.js";

export async function showMemories() {
  const problem = new Problem();
  const rows = h("div", { class: "stack", oninput: () => problem.show(null) });
  /** By form: saves it if it was edited, and says whether it is now as the server has it. */
  const savers = new WeakMap();
  let queue = Promise.resolve();
  /** One action at a time, so that none acts on a row that another is still changing. */
  const attempt = (action) => (event) => {
    event.preventDefault();
    queue = queue.then(() => (problem.show(null), action())).catch((error) => problem.show(error));
  };

  async function saveAndClose() {
    for (const form of [...rows.children]) {
      try {
        if (!(await savers.get(form)())) return;
      } catch (error) {
        const reason = new Problem().show(error).element;
        if (!(await ask("This edit cannot be saved", reason, { action: "Discard it", danger: true }))) throw error;
      }
    }
    dialog.close();
  }

  const close = attempt(saveAndClose);
  const dialog = h(
    "dialog",
    {
      class: "memories",
      "aria-label": "Memories",
      onclose: () => dialog.remove(),
      oncancel: close,
      onkeydown: (event) => event.key === "Escape" && close(event), // A second Esc would not let `cancel` be refused.
    },
    h(
      "div",
      { class: "stack" },
      h("div", { class: "row spread" }, h("h2", {}, "Memories"), iconButton("close", "Close", close)),
      h("p", { class: "muted" }, "The model is told these facts in every chat. Confidence is from 0 to 1."),
      rows,
      problem.element,
    ),
  );

  /** A kept memory, or with none, the row that adds one. */
  function row(memory) {
    const path = `/api/memories/${memory?.id}`;
    const input = (name, more) => h("input", { name, value: memory?.[name], dir: "auto", autocomplete: "off", ...more });
    const key = input("key", { placeholder: "such as: city" });
    const value = input("value", { placeholder: "such as: I live in Oslo" });
    const confidence = input("confidence", { type: "number", min: 0, max: 1, step: "any", value: memory?.confidence ?? 1 });
    const button = h("button", { class: "primary", disabled: true }, memory ? "Save" : "Add");

    const save = async () => {
      if (button.disabled || !form.isConnected) return true;
      if (!confidence.value) throw new Error("A confidence is a number from 0 to 1.");
      const body = { key: key.value, value: value.value, confidence: confidence.valueAsNumber };
      if (memory) {
        await api(path, { method: "PUT", body });
        button.disabled = key.value === body.key && value.value === body.value && confidence.valueAsNumber === body.confidence;
        if (form.contains(document.activeElement)) value.focus();
        return true;
      }
      const kept = await add(body);
      if (!kept) return false;
      rows.querySelector(`[data-id="${kept.id}"]`)?.remove();
      form.replaceWith(row(kept), row());
      focusNew();
      return true;
    };
    const forget = async () => {
      await api(path, { method: "DELETE" }).catch(unlessGone);
      form.remove();
      focusNew();
    };
    const oninput = () => (button.disabled = !(memory || key.value || value.value));
    const form = h(
      "form",
      { class: "memory", "data-id": memory?.id, novalidate: true, onsubmit: attempt(save), oninput },
      [field("Key", key), field("Value", value), field("Confidence", confidence)],
      h("div", { class: "row" }, button, memory && iconButton("trash", "Forget", attempt(forget))),
    );
    savers.set(form, save);
    return form;
  }
  const focusNew = () => rows.lastChild.querySelector("input").focus();

  fill(rows, (await api("/api/memories")).map(row), row());
  document.body.append(ignoreDoubleClicks(dialog));
  dialog.showModal();
  focusNew();
}

/** The memory as it is kept, or null if its key is in use and the user keeps the old one. */
async function add(body) {
  try {
    return await api("/api/memories?replace=false", { body });
  } catch (error) {
    if (error.status !== 409) throw error;
    const held = new Problem("warn").show(error).element;
    return (await ask("Replace this memory?", held, { action: "Replace", danger: true })) ? api("/api/memories", { body }) : null;
  }
}
