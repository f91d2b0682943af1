// Talks to the server, and asks for its key when it wants one.
import { ask, field, h, notice } from "./dom.js";

const KEY = "forge-key";
const NO_KEY = "This server needs a key. Choose “Enter key” at the top of the page.";
let asking = null;
let declined = false;
let givenKey;

/** Sends this key, or none if it is null, and never asks for another. */
export function useKey(key) {
  givenKey = key ?? "";
}

/** Gives the Response, or throws an Error with the server's own message and `status`. */
export async function request(path, { method, body, signal } = {}) {
  method ??= body === undefined ? "GET" : "POST";
  for (;;) {
    const key = givenKey ?? sessionStorage.getItem(KEY);
    const headers = key ? { Authorization: `Bearer ${key}` } : {};
    if (method !== "GET") headers["Content-Type"] = "application/json";
    const response = await fetch(path, { method, headers, signal, body: JSON.stringify(body) }).catch(lost);
    if (response.ok) return response;
    if (response.status !== 401 || givenKey !== undefined) throw await failure(response);
    if (!(await newKey(key))) throw Object.assign(new Error(NO_KEY), { status: 401 });
  }
}

/** The JSON answer: api("/api/x"), api("/api/x", { body }), api("/api/x", { method: "DELETE" }). */
export async function api(path, options) {
  const text = await (await request(path, options)).text().catch(lost);
  return text ? JSON.parse(text) : null;
}

/** The events of an NDJSON answer, as they arrive. */
export async function* events(path, options) {
  const reader = (await request(path, options)).body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch(lost);
    if (done) return;
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines) if (line) yield JSON.parse(line);
  }
}

/** For the `catch` of a deletion: what another window has deleted is as it should be. */
export function unlessGone(error) {
  if (error.status !== 404) throw error;
}

function lost(error) {
  throw error.name === "AbortError" ? error : new Error("No connection to the server. Is forge still running?");
}

async function failure(response) {
  let message = await response.text();
  if (response.headers.get("Content-Type")?.includes("json")) {
    const { error } = JSON.parse(message);
    message = error?.message ?? error ?? message;
  }
  return Object.assign(new Error(message || response.statusText), { status: response.status });
}

/** Whether there is another key to try. Requests refused together share one question. */
async function newKey(refused) {
  if (sessionStorage.getItem(KEY) !== refused) return true;
  if (declined) return false;
  asking ??= askForKey(refused).finally(() => (asking = null));
  return asking;
}

async function askForKey(refused) {
  const input = h("input", { type: "password", autocomplete: "off" });
  const wrong = refused && notice("The server refused that key.");
  input.oninput = () => wrong?.remove();
  const submit = () => {
    if (!input.value.trim()) throw new Error("The key cannot be blank.");
    // A header can carry only Latin-1.
    if (/[^ -~]/.test(input.value)) throw new Error("A key has only English letters, digits and punctuation.");
  };
  const hint = h("p", { class: "muted" }, "Enter the value of FORGE_API_KEY. It is kept until this tab closes.");
  declined = !(await ask("This server needs a key", [hint, wrong, field("Key", input)], { action: "Unlock", submit }));
  if (declined) {
    const unlock = h("button", { class: "primary", onclick: () => location.reload() }, "Enter key");
    document.querySelector(".bar").append(unlock);
  } else sessionStorage.setItem(KEY, input.value.trim());
  return !declined;
}
