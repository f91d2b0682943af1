// Where a conversation's next message is written, with the choices that go with it.
import { direction, fill, h } from "./dom.js";
import { icon } from "./icons.js";
import { patch } from "./live.js";

export class Composer {
  #text = h("textarea", { rows: 1, placeholder: "Write a message", "aria-label": "Message" });
  #model = h("select", { "aria-label": "Model", title: "Model" });
  #preset = h("select", { "aria-label": "Preset", title: "Preset" });
  #agent = h("input", { type: "checkbox" });
  #button = h("button", { type: "button", class: "primary" });
  #choices = { models: [], presets: [] };
  #conversation;

  constructor() {
    this.#text.oninput = () => this.write(this.#text.value);
    this.#text.onkeydown = (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      this.#send();
    };
    this.#button.onclick = () => {
      if (this.#conversation.busy) this.#conversation.stop();
      else this.#send();
      this.focus();
    };
    const onchange = () =>
      this.#conversation.pick({ model: this.#model.value || null, preset: this.#preset.value || null, agent: this.#agent.checked });
    const mode = h("label", { class: "mode", title: "Plan the work and share it among specialists" }, this.#agent, "Agent");
    const controls = h("div", { class: "row", onchange }, this.#model, this.#preset, mode, this.#button);
    this.element = h("div", { class: "composer" }, this.#text, controls);
  }

  /** It holds nothing of its own, so call this whenever the conversation changes. */
  show(conversation) {
    const { draft, picks, busy, canSend } = (this.#conversation = conversation);
    const { models, presets, default_model, default_preset } = this.#choices;
    if (this.#text.value !== draft.text) this.#text.value = draft.text;
    this.#text.dir = direction(draft.text) ?? "auto";
    // The default is sent as no pick, which leaves the file's failover free to use another model.
    list(this.#model, models, picks?.model, default_model ? `Default: ${default_model}` : "Default model");
    list(this.#preset, presets, picks?.preset, default_preset ? `Default: ${default_preset}` : "No preset");
    this.#agent.checked = Boolean(picks?.agent);
    for (const control of [this.#model, this.#preset, this.#agent]) control.disabled = !picks;

    const label = busy ? "Stop" : "Send";
    if (this.#button.ariaLabel !== label) fill(this.#button, icon(busy ? "stop" : "send")).ariaLabel = label;
    this.#button.title = busy ? "Stop (Esc)" : "Send (Enter)";
    this.#button.disabled = !busy && !(canSend && draft.text.trim());
  }

  offer(choices) {
    this.#choices = choices;
    this.show(this.#conversation);
  }

  write(text) {
    this.#conversation.draft.text = text;
    this.#conversation.refuse(null);
    this.focus();
  }

  focus() {
    this.#text.focus();
  }

  #send() {
    const { draft, canSend } = this.#conversation;
    const content = draft.text;
    if (!canSend || !content.trim()) return;
    draft.text = "";
    this.#conversation.send(content);
  }
}

/** A chat's own choice stays on offer when the server no longer lists it, so that nothing else answers unasked. */
function list(select, names, chosen, blank) {
  const options = [...new Set(chosen ? [...names, chosen] : names)].map((value) => h("option", { value }, value));
  patch(select, h("option", { value: "" }, blank), options);
  if (select.value !== (chosen ?? "")) select.value = chosen ?? "";
}
