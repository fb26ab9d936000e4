// The prompt and settings in the address. They are read from ?prompt=a+fox&seed=7 or from #prompt=a+fox&seed=7, and
// written in the second form, which a browser does not send to the host.

/** @import { Settings } from "./settings.js" */

import { write } from "./dom.js";
import { current, defaults, fill, NAMES, onChange } from "./settings.js";

const HUB = "https://huggingface.co"; // It shows a Space in a frame, and takes the frame's word for its own address.
const PAUSE_MILLISECONDS = 400; // Safari allows 100 changes of address in 30 seconds.

/**
 * What else the query has stays, since a host may need it.
 * @param {Settings} settings
 */
export function linkTo(settings) {
  const url = new URL(location.href);
  for (const name of NAMES) url.searchParams.delete(name);
  url.hash = String(new URLSearchParams(settings));
  return url;
}

export function rememberInLink() {
  const { prompt, ...rest } = current();
  const own = Object.entries(rest).filter(([name, value]) => value !== defaults[/** @type {keyof Settings} */ (name)]);
  const url = linkTo({ prompt, ...Object.fromEntries(own) });
  history.replaceState(null, "", url);
  if (parent !== window) parent.postMessage({ hash: url.hash }, HUB);
}

/** @param {Settings} [typed] Before the page was ready. */
function readLink(typed) {
  const hash = new URLSearchParams(location.hash.slice(1));
  const given = NAMES.some((name) => hash.has(name)) ? hash : new URLSearchParams(location.search);
  write("link-note", ...fill({ ...Object.fromEntries(given), ...typed }).map((each) => `The link's ${each}`));
}

export function followLink() {
  const { prompt } = current();
  readLink(prompt && !location.hash ? { prompt } : {});
  let timer = 0;
  onChange(() => {
    clearTimeout(timer);
    timer = setTimeout(rememberInLink, PAUSE_MILLISECONDS);
  });
  addEventListener("hashchange", () => readLink());
}
