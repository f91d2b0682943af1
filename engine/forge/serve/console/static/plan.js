// An agent's plan, with each specialist's work under its step. It is updated in place, so folds stay open.
import { badge, fill, h } from "./dom.js";
import { icon } from "./icons.js";
import { patch } from "./live.js";
import { prose } from "./prose.js";

const MARKS = { completed: "check", failed: "close", stopped: "stop" };
const TONES = { running: "accent", completed: "good", failed: "bad", stopped: "warn" };
const WORK = { thinking: "Working", reviewing: "Under review", completed: "Result", failed: "Failed", stopped: "Stopped" };

export class PlanView {
  element = h("section", { class: "plan", "aria-label": "Plan", hidden: true });
  #head = h("div", { class: "row spread" });
  #steps = new Map();
  #plan = null;

  /** In a reply that is `over`, what was still running was stopped. */
  show(plan, over = false) {
    const settle = (status) => (over && status === "running" ? "stopped" : status);
    if (!this.#plan) {
      for (const step of plan.steps) this.#steps.set(step.number, new StepView(step));
      const items = [...this.#steps.values()].map((step) => step.element);
      fill(this.element, this.#head, h("p", { class: "muted small" }, plan.overview), h("ol", {}, items));
      this.element.hidden = false;
    }
    this.#plan = plan;
    const done = plan.steps.filter((step) => step.status === "completed").length;
    const progress = badge(`${done} of ${plan.steps.length} done`, TONES[settle(plan.status)]);
    fill(this.#head, h("h3", {}, plan.title), progress);
    for (const step of plan.steps) this.step(step.number).mark(settle(step.status));
  }

  step(number) {
    return this.#steps.get(number);
  }

  end() {
    if (this.#plan) this.show(this.#plan, true);
  }
}

class StepView {
  #mark = h("span", { class: "mark", role: "img" });
  #summary = h("summary");
  #thinking = h("p", { class: "thinking" });
  #result = h("div", { class: "prose" });
  #fold = h("details", { hidden: true }, this.#summary, h("div", {}, this.#thinking, this.#result));

  constructor({ title, specialist, sub_steps }) {
    const parts = h("p", { class: "muted small" }, sub_steps.map((each) => each.title).join(" · "));
    this.element = h("li", {}, this.#mark, h("div", {}, h("b", {}, title), parts), badge(specialist), this.#fold);
  }

  mark(status) {
    if (this.element.className === status) return;
    this.element.className = this.#mark.ariaLabel = status;
    fill(this.#mark, MARKS[status] && icon(MARKS[status]));
    this.#fold.open = ["running", "failed", "stopped"].includes(status);
    if (status === "stopped") fill(this.#summary, "Stopped");
  }

  showWork({ status, thinking, content, html }) {
    this.#fold.hidden = false;
    if (this.element.className !== "stopped") fill(this.#summary, WORK[status]);
    // The thinking ends with the result, which is shown once.
    fill(this.#thinking, (content && thinking.endsWith(content) ? thinking.slice(0, -content.length) : thinking).trimEnd());
    patch(this.#result, html ? prose(html) : content);
  }

  think(text) {
    this.#thinking.append(text);
  }
}
