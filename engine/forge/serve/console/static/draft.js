// What has been typed and picked for a chat, and is not yet on the server. It lasts as long as the tab.
const held = new Map();

export class Draft {
  #key;

  /** With no id, it is the draft of the next new chat. */
  constructor(id) {
    this.#key = `forge-draft-${id ?? "new"}`;
  }

  get text() {
    return this.#kept.text ?? "";
  }

  set text(text) {
    this.#keep({ text });
  }

  get picks() {
    return this.#kept.picks;
  }

  set picks(picks) {
    this.#keep({ picks });
  }

  /** Puts text before anything typed since. */
  prepend(text) {
    this.text = [text, this.text].filter(Boolean).join("\n");
  }

  /** Gives the draft of another chat, which now has this one's text. */
  moveTo(id) {
    const other = new Draft(id);
    other.prepend(this.text);
    this.text = "";
    return other;
  }

  get #kept() {
    if (!held.has(this.#key)) held.set(this.#key, JSON.parse(sessionStorage.getItem(this.#key)) ?? {});
    return held.get(this.#key);
  }

  #keep(change) {
    const kept = Object.assign(this.#kept, change);
    sessionStorage.removeItem(this.#key);
    try {
      sessionStorage.setItem(this.#key, JSON.stringify(kept));
    } catch {
      // The browser's storage is full, so this draft lasts only until a reload.
    }
  }
}
