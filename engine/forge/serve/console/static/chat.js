// The Chat page. Its address is #/chat for a new chat, and #/chat/ID for a kept one.
import { api } from "./api.js";
import { ChatList } from "./chatlist.js";
import { Composer } from "./composer.js";
import { Conversation } from "./conversation.js";
import { direction, fill, h, ignoreDoubleClicks, Problem, stylesheet } from "./dom.js";
import { icon, iconButton } from "./icons.js";
import { poll } from "./live.js";
import { showMemories } from "./memories.js";

await Promise.all(["chat.css", "turn.css"].map(stylesheet));

const OPENERS = ["Explain how a hash table works", "Write a haiku about a forge", "Draft a polite bug report"];
/** How near the end, in pixels, still counts as reading the newest text. */
const NEAR_END = 48;
const GONE = new Error(
  "This chat has been deleted. What is shown here is no longer saved, so copy what you need. Sending starts a new chat.",
);

export function mount(page) {
  const leaving = new AbortController();
  const { signal } = leaving;
  let conversation = null;
  let watching = null;
  let shown = {};

  const title = h("h1");
  const [trouble, gone] = [new Problem(), new Problem("warn")];
  let lookFailure = null;
  const failed = (error) => conversation.refuse(error);
  const transcript = followingPane();
  const composer = new Composer();
  const list = new ChatList({
    listed: () => (fill(title, list.title).dir = direction(list.title) ?? "auto"),
    deleted: (id) => (id === conversation.id ? begin() : composer.focus()),
    failed,
  });
  const menu = iconButton("menu", "Chats", () => showList(!page.matches(".listing")));
  const sidebar = h(
    "aside",
    { class: "chats", onclick: ({ target }) => target.closest("a") && showList(false) },
    h("button", { onclick: begin }, icon("plus"), "New chat"),
    list.element,
    h("button", { class: "quiet", onclick: () => showMemories().catch(failed) }, icon("memory"), "Memories"),
  );
  const dock = h("div", { class: "dock" }, gone.element, trouble.element, composer.element);
  ignoreDoubleClicks(page);
  fill(page, sidebar, h("section", { class: "talk" }, h("header", {}, menu, title), transcript.element, dock));

  function showList(shown) {
    menu.ariaExpanded = page.classList.toggle("listing", shown);
    if (shown) sidebar.firstChild.focus();
  }

  function begin() {
    if (location.hash !== "#/chat") history.pushState(null, "", "#/chat");
    open();
  }

  function open() {
    const [, name = "chat", id] = location.hash.split("/");
    if (name !== "chat" && conversation) return;
    watching?.abort();
    watching = new AbortController();
    const options = { signal: AbortSignal.any([signal, watching.signal]) };
    conversation = Conversation.of(/^[1-9]\d{0,14}$/.test(id) ? Number(id) : null);
    conversation.addEventListener("change", changed, options);
    conversation.addEventListener("send", () => (transcript.follow(), composer.focus()), options);
    conversation.addEventListener("remove", () => composer.focus(), options);
    if (!conversation.id) conversation.element.append(welcome(composer));
    transcript.show(conversation.element);
    showList(false);
    shown = {};
    changed();
    composer.focus();
    conversation.sync().catch(looked);
  }

  function changed() {
    const { id, busy, isGone, refusal } = conversation;
    composer.show(conversation);
    gone.show(isGone ? GONE : null);
    trouble.show(refusal ?? lookFailure);
    if (shown.id === id && shown.busy === busy) return;
    shown = { id, busy };
    const address = id ? `#/chat/${id}` : "#/chat";
    if (id || isGone) history.replaceState(null, "", address);
    document.querySelector('.bar a[href^="#/chat"]').setAttribute("href", address);
    list.select(id);
    list.refresh().catch(looked);
    if (!busy) offer();
  }

  /** The file may have been edited, or a server may be back with its models. */
  function offer() {
    api("/api/choices").then((choices) => composer.offer(choices), looked);
  }

  async function look() {
    await list.refresh();
    await conversation.sync(list.find(conversation.id));
  }

  /** An error goes once the server answers again, and so does a refusal that the same fault caused. */
  function looked(failure) {
    if (signal.aborted) return;
    const { refusal } = conversation;
    const isBack = lookFailure && !failure;
    lookFailure = failure;
    if (isBack) offer();
    conversation.refuse(isBack || (!failure && !refusal?.status) ? null : refusal);
  }

  function escape({ key }) {
    if (key !== "Escape" || document.querySelector("dialog[open]")) return;
    if (!page.matches(".listing")) return conversation.stop();
    showList(false);
    menu.focus();
  }

  addEventListener("hashchange", open, { signal });
  addEventListener("keydown", escape, { signal });
  transcript.element.onclick = () => showList(false);
  open();
  signal.onabort = poll(look, looked);
  return () => leaving.abort();
}

function welcome(composer) {
  return h(
    "div",
    { class: "welcome" },
    h("img", { src: "/static/icon.svg", alt: "", width: 48, height: 48 }),
    h("h2", {}, "Ask your models"),
    h("p", {}, "Pick a model below and write. For a larger task, turn on Agent: a planner shares it among specialists."),
    h("div", { class: "row" }, OPENERS.map((text) => h("button", { onclick: () => composer.write(text) }, text))),
  );
}

/** A scrolling pane that stays at its end as it grows, until the user scrolls up. */
function followingPane() {
  const element = h("div", { class: "transcript", tabindex: 0, role: "region", "aria-label": "Transcript" });
  let [following, top] = [true, 0];
  element.onscroll = () => {
    const atEnd = element.scrollHeight - element.scrollTop - element.clientHeight < NEAR_END;
    following = atEnd || (following && element.scrollTop >= top);
    top = element.scrollTop;
  };
  // A fold should stay where it was opened, and a button where it is being pressed.
  element.addEventListener("click", ({ target }) => target.closest("summary") && (following = false));
  element.addEventListener("pointerdown", ({ target }) => target.closest("button") && (following = false));
  const growth = new ResizeObserver(() => following && (element.scrollTop = element.scrollHeight));
  const follow = () => (following = true);
  const show = (content) => {
    growth.disconnect();
    fill(element, content);
    follow();
    growth.observe(content);
    growth.observe(element);
  };
  return { element, follow, show };
}
