/** Asking the server: for an action, and for the page again, which is how it stays up to date. */

import { morphChildren, one, toast } from "./dom.js";

/** @typedef {{ error?: string, message?: string, go?: string, anew?: boolean } & Record<string, any>} Reply */

const RETRY_SECONDS = 2;
const { dataset: page } = document.body;
let timer = 0;
let latest = 0;
let shownQuery = location.search;

/** @param {string} address @param {RequestInit} [options] */
const ask = (address, options) => fetch(address, { ...options, headers: { "X-Visit": page.visit ?? "" } });

/** Never throws: a failure is the reply's `error`. @param {string} address @param {RequestInit} options */
export async function send(address, options) {
  try {
    const response = await ask(address, options);
    const isJson = response.headers.get("Content-Type") === "application/json";
    if (isJson) return /** @type {Reply} */ (await response.json());
    if (response.status === 401) return { error: "The token has changed. Open the link that the server printed." };
    return { error: response.status === 500 ? "That failed. The server's terminal says why." : await response.text() };
  } catch {
    schedule(RETRY_SECONDS);
    return { error: "The server is not answering. Start latentsmith ui again, and repeat this." };
  }
}

/** An action is told the page's own query too. @param {string} path @param {any} fields @returns {Promise<Reply>} */
export const post = (path, fields) =>
  send(path + location.search, { method: "POST", body: new URLSearchParams(fields) });

/** @param {string} address */
export async function fetchPage(address) {
  const response = await ask(address);
  return { response, body: new DOMParser().parseFromString(await response.text(), "text/html") };
}

/** With `anew`, the server lists the files again. @param {boolean} [anew] @returns {Promise<void>} */
export async function refresh(anew = false) {
  const own = ++latest;
  clearTimeout(timer);
  if (anew) page.visit = "";
  const answer = await fetchPage(location.pathname + location.search).catch(() => null);
  if (own !== latest) return;
  if (answer?.response.status === 401) return location.reload();
  const main = answer && one("#main", answer.body);
  one("#offline").hidden = Boolean(main);
  if (!main) return schedule(RETRY_SECONDS);
  if (!answer.response.ok && location.search !== shownQuery) {
    // The page stays, with the form that has the mistake in it.
    toast(one(".refusal", main).textContent, "bad");
    history.replaceState(null, "", location.pathname + shownQuery);
    return refresh();
  }
  shownQuery = location.search;
  document.title = answer.body.title;
  Object.assign(page, answer.body.body.dataset);
  morphChildren(one("#nav"), one("#nav", answer.body));
  morphChildren(one("#main"), main);
  shown();
}

/** What is on its way was asked for an address that is about to change. */
export function forgetRefresh() {
  latest += 1;
  clearTimeout(timer);
}

export function shown() {
  document.dispatchEvent(new Event("shown"));
  schedule(Number(page.poll));
}

/** A page that nobody can see asks for nothing. @param {number} seconds */
function schedule(seconds) {
  clearTimeout(timer);
  if (seconds) timer = setTimeout(() => document.hidden || refresh(), 1000 * seconds);
}

document.addEventListener("visibilitychange", () => document.hidden || refresh());
