// One reply, as it streams in or as it was kept.
import { badge, fill, h, notice } from "./dom.js";
import { iconButton } from "./icons.js";
import { patch } from "./live.js";
import { PlanView } from "./plan.js";
import { copyButton, prose } from "./prose.js";

const UNFINISHED = {
  replying: "Being written in another window",
  stopped: "Stopped",
  cut: "Cut at the length limit",
  interrupted: "Interrupted: forge ended mid-reply",
};

export class ReplyView {
  #summary = h("summary", {}, "Thinking…");
  #thoughts = h("div");
  #reasoning = h("details", { class: "reasoning", hidden: true }, this.#summary, this.#thoughts);
  #plan = new PlanView();
  #body = h("div", { class: "prose plain" });
  #problem = h("div");
  #footer = h("footer");
  #text = "";
  #retry;
  id = null;
  /** The server has nothing newer to say of it. */
  isSettled = false;
  element = h(
    "article",
    { class: "turn assistant stack", "aria-label": "Reply", "aria-busy": "true" },
    [this.#reasoning, this.#plan.element, this.#body, this.#problem, this.#footer],
  );

  /** `on` has `retry(view)`. */
  constructor(on) {
    this.#retry = h("span", { class: "actions" }, iconButton("retry", "Retry", () => on.retry(this)));
  }

  get busy() {
    return this.element.ariaBusy === "true";
  }

  take(event) {
    switch (event.type) {
      case "reasoning":
        this.#reasoning.hidden = false;
        return this.#thoughts.append(event.text);
      case "text":
        if (!this.#text) fill(this.#summary, "Reasoning");
        this.#text += event.text;
        return this.#body.matches(".plain") && this.#body.append(event.text);
      case "restart":
        this.#text = "";
        fill(this.#thoughts);
        return this.#render("");
      case "html":
        return this.#render(event.html);
      case "plan":
        return this.#plan.show(event.plan);
      case "specialist":
        return this.#plan.step(event.work.number)?.showWork(event.work);
      case "thinking":
        return this.#plan.step(event.number)?.think(event.text);
      case "done":
        return this.show(event.message);
    }
  }

  show(message) {
    [this.id, this.#text, this.isSettled] = [message.id, message.content, message.status !== "replying"];
    this.#render(message.html);
    fill(this.#thoughts, message.reasoning);
    this.#reasoning.hidden = !message.reasoning;
    if (message.plan) this.#plan.show(message.plan, this.isSettled);
    for (const work of message.work) this.#plan.step(work.number)?.showWork(work);
    this.end(message);
    return this;
  }

  end({ status, error, model, usage }) {
    this.element.ariaBusy = String(status === "replying");
    if (!this.busy) this.#plan.end();
    fill(this.#summary, "Reasoning");
    fill(this.#problem, error && notice([error.code && h("b", {}, `${error.code}: `), error.message]));
    fill(
      this.#footer,
      UNFINISHED[status] && badge(UNFINISHED[status], "warn"),
      [model, ...figures(usage ?? {})].filter(Boolean).map((text) => h("span", {}, text)),
      !this.busy && (status === "failed" || !this.#text.trim()) && h("span", {}, "Left out of what the model sees"),
      this.#text ? copyButton("Copy reply", () => this.#text) : null,
      this.#retry,
    );
  }

  #render(html) {
    this.#body.classList.remove("plain");
    patch(this.#body, prose(html)); // What is finished stays in place, to be selected or pressed.
  }
}

/** Only what the server counted. */
function figures({ input_tokens, output_tokens, tokens_per_second, seconds }) {
  const figure = (value, unit, maximumFractionDigits = 1) =>
    typeof value === "number" && `${value.toLocaleString("en", { maximumFractionDigits })} ${unit}`;
  return [
    figure(input_tokens, "tokens in"),
    figure(output_tokens, "tokens out"),
    figure(tokens_per_second, "tokens/s"),
    figure(seconds, "s", 2),
  ];
}
