// One chat: its messages, its picks and its draft, kept in step with the server. It fires "change".
import { api, events } from "./api.js";
import { h } from "./dom.js";
import { Draft } from "./draft.js";
import { QuestionView } from "./question.js";
import { ReplyView } from "./reply.js";

/** By chat id. A reply goes on while the user looks at another chat or page. */
const replying = new Map();

const picksOf = ({ model = null, preset = null, agent = false }) => ({ model, preset, agent });

export class Conversation extends EventTarget {
  element = h("div", { class: "turns", role: "log", "aria-label": "Messages" });
  /** The chat was deleted in another window. Its messages stay on show, and the next begins a new chat. */
  isGone = false;
  /** Why the last action was not taken. */
  refusal = null;
  #views = [];
  /** When the chat last changed, as far as this page has seen. */
  #updated = null;
  #sends = 0;
  #stop = null;
  #picking = Promise.resolve();

  /** A new chat has a null id until its first message. */
  constructor(id) {
    super();
    this.id = id;
    this.draft = new Draft(id);
    /** Null until they are known. */
    this.picks = this.draft.picks ?? (id ? null : picksOf({}));
  }

  static of(id) {
    return replying.get(id) ?? new Conversation(id);
  }

  static stop(id) {
    replying.get(id)?.stop();
  }

  get busy() {
    return this.#stop !== null;
  }

  get canSend() {
    return !this.busy && (!this.id || (this.#updated !== null && !this.#views.at(-1)?.busy));
  }

  stop() {
    this.#stop?.();
  }

  /** Takes in what other windows did. `listed` is the chat as the list has it, if it does. */
  async sync(listed) {
    const isCurrent = listed?.updated === this.#updated && this.#views.every((view) => view.isSettled);
    if (!this.id || isCurrent || (listed && this.busy)) return;
    const [sends, wasBusy] = [this.#sends, this.busy];
    let kept;
    try {
      kept = await api(`/api/chats/${this.id}`);
    } catch (error) {
      if (error.status !== 404) throw error;
      return sends === this.#sends && this.#lose();
    }
    if (wasBusy || sends !== this.#sends) return;
    if (this.#updated !== null && !this.canSend) this.refusal = null;
    this.#updated = kept.chat.updated;
    this.picks ??= picksOf(kept.chat);
    this.#show(kept.messages.map((message) => this.#viewOf(message)));
  }

  /** The draft holds the picks until the server does, so that a reload in between loses nothing. */
  pick(picks) {
    const { id, draft } = this;
    this.picks = draft.picks = picks;
    this.refuse(null);
    if (!id) return;
    this.#picking = this.#picking
      .then(() => api(`/api/chats/${id}`, { method: "PATCH", body: picks }))
      .then(() => draft.picks === picks && (draft.picks = null))
      .catch((error) => this.refuse(error));
  }

  refuse(error) {
    if (error?.status === 404) return this.#lose();
    this.refusal = error;
    this.#changed();
  }

  /** Sends in place of the question `replaced`, if any. New text that is not taken goes to the draft. */
  async send(content, replaced = null) {
    const aborter = new AbortController();
    const [asked, reply] = [new QuestionView({ content }, this.#on), new ReplyView(this.#on)];
    let [id, isStopping] = [null, false];
    // Until the server says that it has the message, closing the request could leave it both sent and unsent.
    this.#stop = () => (id || isStopping ? aborter.abort() : (isStopping = true));
    this.#sends++;
    this.refusal = null;
    this.#show([...this.#views, asked, reply]);
    this.dispatchEvent(new Event("send"));
    try {
      const body = { content, ...this.picks, replaces: replaced?.id };
      for await (const event of events(`/api/chats/${this.id ?? "new"}/messages`, { body, signal: aborter.signal })) {
        if (event.type !== "start") reply.take(event);
        else {
          replying.set((id = event.chat.id), this);
          [asked.id, reply.id] = [event.question.id, event.question.id + 1];
          this.#start(event.chat, replaced);
          if (isStopping) aborter.abort();
        }
      }
      if (reply.busy) throw new Error("The server ended the reply early.");
    } catch (error) {
      const isStopped = aborter.signal.aborted;
      if (!id) {
        if (content !== replaced?.content) this.draft.prepend(content);
        this.#show(this.#views.slice(0, -2));
        if (!isStopped) this.refuse(error);
      } else if (reply.busy) reply.end(isStopped ? { status: "stopped" } : { error: { message: error.message } });
    } finally {
      replying.delete(id);
      this.#stop = null;
      this.#changed();
    }
  }

  #on = {
    edit: async (question) => {
      const content = await question.edited(this.#countAfter(question));
      if (content !== null) this.send(content, this.isGone ? null : question);
    },
    retry: async (reply) => {
      const question = this.#views[this.#views.indexOf(reply) - 1];
      if (await question?.mayRetry?.(this.#countAfter(question))) this.send(question.content, this.isGone ? null : question);
    },
    remove: async (question) => {
      if (!(await question.mayRemove()) || this.isGone) return;
      try {
        await api(`/api/chats/${this.id}/messages/${question.id}`, { method: "DELETE" });
        this.refusal = null;
        await this.sync();
        this.dispatchEvent(new Event("remove"));
      } catch (error) {
        this.refuse(error);
      }
    },
  };

  #countAfter(question) {
    return this.#views.slice(this.#views.indexOf(question) + 1).filter((view) => view instanceof QuestionView).length;
  }

  #start(chat, replaced) {
    const end = this.id ? (replaced ? this.#views.indexOf(replaced) : -2) : 0;
    if (!this.id) this.draft = this.draft.moveTo(chat.id);
    // With no time of change, the next look brings in what another window sent just before.
    [this.id, this.isGone, this.#updated] = [chat.id, false, 0];
    this.#show([...this.#views.slice(0, end), ...this.#views.slice(-2)]);
  }

  #lose() {
    if (this.id) this.draft = this.draft.moveTo(null);
    [this.id, this.isGone, this.refusal] = [null, true, null];
    this.picks = this.draft.picks = this.picks ?? this.draft.picks ?? picksOf({});
    if (!this.busy && this.#views.at(-1)?.busy) this.#views.at(-1).end({});
    this.#changed();
  }

  #viewOf(message) {
    const known = this.#views.find((view) => view.id === message.id);
    if (known?.isSettled) return known;
    return message.role === "user" ? new QuestionView(message, this.#on) : (known ?? new ReplyView(this.#on)).show(message);
  }

  /** Those that stay are not moved, so that they keep the focus and a selection. */
  #show(views) {
    for (const view of this.#views) if (!views.includes(view)) view.element.remove();
    views.reduceRight((next, { element }) => (element.parentNode ? element : this.element.insertBefore(element, next)), null);
    this.#views = views;
    this.#changed();
  }

  #changed() {
    this.element.classList.toggle("fixed", !this.canSend || this.isGone);
    this.dispatchEvent(new Event("change"));
  }
}
