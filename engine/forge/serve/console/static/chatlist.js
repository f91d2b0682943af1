// The kept chats, with renaming and deletion.
import { api, unlessGone } from "./api.js";
import { Conversation } from "./conversation.js";
import { ask, direction, field, fill, h } from "./dom.js";
import { Draft } from "./draft.js";
import { iconButton } from "./icons.js";

const titleOf = (chat) => chat.title || "New chat";

export class ChatList {
  element = h("nav", { "aria-label": "Chats" });
  #chats = null;
  #current = null;
  #on;

  /** `on` has `listed()`, `deleted(id)` and `failed(error)`. */
  constructor(on) {
    this.#on = on;
  }

  get title() {
    return titleOf(this.find(this.#current) ?? {});
  }

  select(id) {
    this.#current = id;
    for (const link of this.element.querySelectorAll("a")) {
      link.ariaCurrent = link.hash === `#/chat/${id}` ? "true" : null;
    }
    this.#on.listed();
  }

  find(id) {
    return this.#chats?.find((chat) => chat.id === id);
  }

  async refresh() {
    const chats = await api("/api/chats");
    const look = (all) => JSON.stringify(all?.map(({ id, title }) => [id, title]));
    const isSame = look(chats) === look(this.#chats);
    this.#chats = chats;
    if (isSame) return; // Rebuilding would drop the keyboard's place.
    const none = h("p", { class: "empty small" }, "Your chats will be kept here.");
    fill(this.element, chats.length ? h("ul", {}, chats.map((chat) => this.#item(chat))) : none);
    this.select(this.#current);
  }

  #item(chat) {
    const title = titleOf(chat);
    return h(
      "li",
      {},
      h("a", { href: `#/chat/${chat.id}`, title, dir: direction(title) }, title),
      iconButton("edit", `Rename ${title}`, () => this.#rename(chat).catch(this.#on.failed)),
      iconButton("trash", `Delete ${title}`, () => this.#delete(chat).catch(this.#on.failed)),
    );
  }

  async #rename(chat) {
    const input = h("input", { value: chat.title, dir: "auto", onfocus: () => input.select() });
    const submit = () => api(`/api/chats/${chat.id}`, { method: "PATCH", body: { title: input.value } });
    if (!(await ask("Rename chat", field("Title", input), { action: "Rename", submit }))) return;
    await this.refresh();
    this.element.querySelector(`a[href="#/chat/${chat.id}"]`)?.focus();
  }

  async #delete(chat) {
    const warning = h("p", { class: "muted" }, `“${titleOf(chat)}” and its messages will be gone for good.`);
    if (!(await ask("Delete this chat?", warning, { action: "Delete", danger: true }))) return;
    Conversation.stop(chat.id);
    await api(`/api/chats/${chat.id}`, { method: "DELETE" }).catch(unlessGone);
    new Draft(chat.id).text = "";
    this.#on.deleted(chat.id);
    await this.refresh();
  }
}
