// Builds elements. Strings always become text, never markup.

const present = (value) => value !== null && value !== undefined && value !== false;

/** h("button", { class: "primary", onclick: save, disabled: false }, "Save"). Absent children are skipped. */
export function h(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (!present(value)) continue;
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, ...children);
}

/** Replaces the element's children. */
export function fill(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) if (present(child)) element.append(child);
  return element;
}

/** Loads a page's own stylesheet, once. */
export function stylesheet(name) {
  const href = `/static/${name}`;
  if (document.querySelector(`link[href="${href}"]`)) return Promise.resolve();
  return new Promise((done) => {
    document.head.append(h("link", { rel: "stylesheet", href, onload: done, onerror: done }));
  });
}

/** A tone is "good", "warn", "bad" or "accent". */
export const badge = (text, tone = "") => h("span", { class: `badge ${tone}` }, text);

export const notice = (text, tone = "bad") => h("p", { class: `notice ${tone}`, role: "alert" }, text);

export const empty = (title, ...hint) => h("div", { class: "empty" }, h("strong", {}, title), h("p", {}, hint));

export const field = (label, control) => h("label", { class: "field" }, h("span", {}, label), control);

/** A place for an error that goes when `show` is given null. */
export class Problem {
  element = h("div", { hidden: true });
  #tone;

  constructor(tone = "bad") {
    this.#tone = tone;
  }

  show(error) {
    const text = error?.message.replace(/^[a-z]+ /, (word) => word[0].toUpperCase() + word.slice(1)) ?? "";
    // An alert that is made again is read out again.
    if (text !== this.element.textContent) fill(this.element, text && notice(text, this.#tone)).hidden = !text;
    return this;
  }
}

const RIGHT_TO_LEFT = /[\p{sc=Arabic}\p{sc=Hebrew}\p{sc=Syriac}\p{sc=Thaana}\p{sc=Nko}\p{sc=Adlam}]/u;

/** That of most words, or null with none. dir="auto" goes by the first, which is often a Latin name. */
export function direction(text) {
  const words = text.slice(0, 2000).match(/\p{L}[\p{L}\p{M}]*/gu);
  if (!words) return null;
  const lead = 2 * words.filter((word) => RIGHT_TO_LEFT.test(word)).length - words.length;
  // Right-to-left text quotes Latin far more often than the reverse, so its first word is also enough.
  return lead >= 0 || RIGHT_TO_LEFT.test(words[0]) ? "rtl" : "ltr";
}

/** The first click may put another button under the pointer, which the second would then press. */
export function ignoreDoubleClicks(element) {
  const ignore = (event) => {
    if (event.detail < 2 || !event.target.closest("button")) return;
    event.preventDefault();
    event.stopPropagation();
  };
  element.addEventListener("click", ignore, { capture: true });
  return element;
}

/**
 * A modal question. Resolves to whether the user agreed; read any inputs of `body` afterwards.
 * If `submit` throws, the dialog stays open and shows why until its inputs change.
 */
export function ask(title, body, { action = "OK", danger = false, submit } = {}) {
  const problem = new Problem();
  const agree = async (event) => {
    event.preventDefault();
    try {
      await submit?.();
      dialog.close("yes");
    } catch (error) {
      problem.show(error);
    }
  };
  const buttons = h(
    "div",
    { class: "row end" },
    h("button", { type: "button", onclick: () => dialog.close() }, "Cancel"),
    h("button", { class: danger ? "danger" : "primary" }, action),
  );
  const form = h("form", { class: "stack", onsubmit: agree }, h("h2", {}, title), body, problem.element, buttons);
  form.oninput = () => problem.show(null);
  const dialog = h("dialog", { "aria-label": title }, form);
  document.body.append(ignoreDoubleClicks(dialog));
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    });
  });
}
