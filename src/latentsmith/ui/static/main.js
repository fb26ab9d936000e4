/** The server writes every page. These scripts keep one up to date, and send it what the user does. */

import "./captions.js";
import { every, on, one, toast } from "./dom.js";
import "./forms.js";
import { refresh, shown } from "./server.js";
import "./uploads.js";

const zoom = /** @type {HTMLDialogElement} */ (one("#zoom"));
/** @type {HTMLElement | undefined} */
let enlarged;

/** @param {MouseEvent} event */
const isPlain = (event) => !(event.ctrlKey || event.metaKey || event.shiftKey);

/** @param {HTMLElement} link */
function enlarge(link) {
  enlarged = link;
  Object.assign(one("img", zoom), { src: link.getAttribute("href"), alt: link.dataset.zoom });
  one("p", zoom).textContent = link.dataset.zoom ?? "";
  zoom.showModal();
}

on("click", "a[data-zoom]", (link, event) => {
  if (!isPlain(event)) return;
  event.preventDefault();
  enlarge(link);
});

on("keydown", "#zoom", (_, { key }) => {
  const links = every("a[data-zoom]");
  const next = links[links.indexOf(enlarged ?? links[0]) + (key === "ArrowRight" ? 1 : key === "ArrowLeft" ? -1 : 0)];
  if (next && next !== enlarged) enlarge(next);
});

on("click", "a[data-in-place]", (link, event) => {
  if (!isPlain(event)) return;
  event.preventDefault();
  history.replaceState(null, "", link.href);
  refresh();
});

on("click", "[data-opens]", ({ dataset }) => /** @type {HTMLDialogElement} */ (one(`#${dataset.opens}`)).showModal());
on("click", "[data-closes]", (button) => button.closest("dialog").close());

on("click", "[data-copy]", async ({ previousElementSibling: text }) => {
  getSelection()?.selectAllChildren(text);
  if (!navigator.clipboard) return toast("It is selected. A browser lets a page copy only over HTTPS.");
  await navigator.clipboard.writeText(text.textContent);
  toast("Copied.");
});

// The Back button may bring a page back as it was left.
addEventListener("pageshow", ({ persisted }) => persisted && location.reload());
shown();
