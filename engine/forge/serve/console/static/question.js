// One message of the user's, and the questions asked before it is changed.
import { ask, direction, field, h } from "./dom.js";
import { iconButton } from "./icons.js";

export class QuestionView {
  isSettled = true;

  /** `on` has `edit(view)` and `remove(view)`. */
  constructor({ id, content }, on) {
    Object.assign(this, { id, content });
    const actions = h(
      "div",
      { class: "actions" },
      iconButton("edit", "Edit message", () => on.edit(this)),
      iconButton("trash", "Remove message", () => on.remove(this)),
    );
    const text = h("p", { dir: direction(content) }, content);
    this.element = h("article", { class: "turn user", "aria-label": "You" }, actions, text);
  }

  /** The new text, or null. `later` is how many of the user's messages follow this one. */
  async edited(later) {
    const input = h("textarea", { class: "editing", required: true, dir: direction(this.content) }, this.content);
    input.oninput = () => (input.dir = direction(input.value) ?? "auto");
    const submit = () => {
      if (!input.value.trim()) throw new Error("A message cannot be blank.");
    };
    const body = [field("Your message", input), warning(later)];
    return (await ask("Edit message", body, { action: "Send again", submit })) ? input.value : null;
  }

  async mayRetry(later) {
    return !later || ask("Ask this again?", warning(later), { action: "Ask again", danger: true });
  }

  mayRemove() {
    const body = h("p", { class: "muted" }, "It and its reply will be gone for good.");
    return ask("Remove this message?", body, { action: "Remove", danger: true });
  }
}

function warning(later) {
  const rest = later === 1 ? "your later message and its reply" : `your ${later} later messages and their replies`;
  return h("p", { class: "muted" }, `Its reply will be replaced${later ? `, and ${rest} removed` : ""}.`);
}
