// `forge view`: the Runs page, with no other.
import { mount } from "./runs.js";

mount(document.querySelector(".page"));
