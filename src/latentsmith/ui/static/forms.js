/** Forms. One that posts asks for an action, and one with `data-address` keeps its values in the page's address. */

import { every, make, on, one, toast } from "./dom.js";
import { forgetRefresh, post, refresh } from "./server.js";

const TYPING_MILLISECONDS = 600;
let lastAsked = "";
let typing = 0;

/** Beside its fields if it has any. @param {HTMLFormElement} form @param {string} [error] */
export function refuse(form, error) {
  one(":scope > .refusal[data-local]", form)?.remove();
  if (!error) return;
  if (!one(".field", form) || form.dataset.stales) return void toast(error, "bad");
  const words = Object.assign(make("p", "refusal", error), { role: "alert" });
  words.dataset.local = "";
  form.append(words);
  words.scrollIntoView({ block: "nearest" });
}

on("submit", "form[method=post]", async (/** @type {HTMLFormElement} */ form, event) => {
  event.preventDefault();
  if (form.ariaBusy || (form.dataset.confirm && !confirm(form.dataset.confirm))) return;
  form.ariaBusy = "true";
  const reply = await post(form.getAttribute("action") ?? "", new FormData(form, event.submitter));
  if (reply.go) return location.assign(reply.go);
  refuse(form, reply.error);
  if (!reply.error) form.closest("dialog")?.close();
  if (reply.message) toast(reply.message);
  await refresh(reply.anew);
  form.ariaBusy = null;
});

/** @param {HTMLFormElement} form @param {HTMLElement} changed */
function toAddress(form, changed) {
  clearTimeout(typing);
  const query = new URLSearchParams(location.search);
  for (const field of every("[name]", form)) query.delete(field.getAttribute("name") ?? "");
  for (const [name, value] of new FormData(form)) if (value) query.append(name, String(value));
  if (changed.dataset.clears) query.delete(changed.dataset.clears);
  history.replaceState(null, "", `?${query}`);
  refresh();
}

on("change", "[data-picker] select", (/** @type {HTMLSelectElement} */ list) => {
  const text = /** @type {HTMLInputElement} */ (list.nextElementSibling);
  text.value = list.value;
  text.hidden = !list.selectedOptions[0].hasAttribute("data-other");
  if (!text.hidden) text.focus();
});

on("input", "form[data-address='']", (/** @type {HTMLFormElement} */ form, { target }) => {
  forgetRefresh();
  clearTimeout(typing);
  if (form.dataset.stales) one(`#${form.dataset.stales}`).classList.add("stale");
  typing = setTimeout(() => toAddress(form, /** @type {HTMLElement} */ (target)), TYPING_MILLISECONDS);
});
on("change", "form[data-address=change]", (form, { target }) => toAddress(form, /** @type {HTMLElement} */ (target)));
on("submit", "form[data-address]:not([method])", (form, event) => {
  event.preventDefault();
  toAddress(form, form);
});

on("input", ".folds details:has([data-given])", (fold) => {
  const fields = /** @type {HTMLInputElement[]} */ (every("[name]", fold));
  const given = fields.filter((field) => (field.type === "checkbox" ? field.checked : field.value));
  one("[data-given]", fold).textContent = given.map((field) => field.name.replaceAll("_", "-")).join(", ");
});

// A page that needs a job's answer has a form that asks for it.
document.addEventListener("shown", () => {
  const form = /** @type {HTMLFormElement} */ (one("form[data-auto]"));
  if (!form || form.id === lastAsked || document.hidden) return; // Not twice, if another page's job replaced its own.
  lastAsked = form.id;
  form.requestSubmit();
});
