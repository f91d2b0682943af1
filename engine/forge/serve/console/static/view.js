// `forge view`: the Runs page, with no other.
import { useKey } from "./api.js";
import { mount } from "./runs.js";

// The key stays in the address, so that a link opened in a new tab has it too.
useKey(new URLSearchParams(location.search).get("key"));
mount(document.querySelector(".page"));
