// The copy of the page that offline.js opens when the host cannot be reached. The module keeps the model itself.

export const FOLDER = new URL("../", import.meta.url);
const WORKER = new URL("offline.js", FOLDER);
const PREFIX = `latentsmith page ${FOLDER} `; // offline.js finds the copies by this.
const PATIENCE_MILLISECONDS = 15_000;

/** @param {string} name */
async function fetchFresh(name) {
  const timeout = new AbortController();
  const timer = setTimeout(() => timeout.abort(), PATIENCE_MILLISECONDS);
  try {
    const response = await fetch(new URL(name, FOLDER), { cache: "no-cache", signal: timeout.signal });
    if (!response.ok) throw new Error(`${name} is missing.`);
    return { text: await response.text(), headers: response.headers };
  } finally {
    clearTimeout(timer);
  }
}

const fetchManifest = () => fetchFresh("manifest.json").catch(() => undefined);
const opened = fetchManifest();

/** Whether this page came from the copy. */
export const isCopy = async () => Boolean((await opened)?.headers.has("X-Kept-Copy"));

/** Whether the host now has another export than the one that this page's scripts are from. */
export async function isOutdated() {
  const [then, now] = await Promise.all([opened, fetchManifest()]);
  return Boolean(then && now && then.text !== now.text);
}

/** @param {string} text */
async function digestOf(text) {
  const bytes = await crypto.subtle.digest("SHA-256", new TextEncoder().encode(text.replaceAll("\r\n", "\n")));
  return Array.from(new Uint8Array(bytes), (byte) => byte.toString(16).padStart(2, "0")).join("");
}

const copies = async () => (await caches.keys()).filter((name) => name.startsWith(PREFIX));

/** That of this very folder, which may be another program's. */
async function registration() {
  const found = await navigator.serviceWorker?.getRegistration(FOLDER);
  const worker = found?.scope === FOLDER.href && (found.installing ?? found.waiting ?? found.active);
  return worker ? { found, isOurs: worker.scriptURL === WORKER.href } : undefined;
}

/** A copy counts once it has its manifest, which goes in last. So it is whole and of one version, or it is not used. */
async function makeCopy() {
  const manifest = await opened;
  if (!manifest || (await registration())?.isOurs === false) return false;
  /** @type {Record<string, string>} */
  const digests = JSON.parse(manifest.text).files;
  const names = Object.keys(digests).filter((name) => /\.(html|css|js)$/.test(name));
  const files = await Promise.all(names.map(async (name) => ({ name, ...(await fetchFresh(name)) })));
  for (const { name, text } of files) {
    const isModule = name === "latentsmith.js" || name.startsWith("runtime/"); // The page itself may have been edited.
    if (isModule && (await digestOf(text)) !== digests[name]) return false;
  }
  if (await isOutdated()) return false;
  const own = PREFIX + crypto.randomUUID();
  const cache = await caches.open(own);
  for (const { name, text, headers } of [...files, { name: "manifest.json", ...manifest }]) {
    const kept = { "Content-Type": headers.get("Content-Type") ?? "", "X-Kept-Copy": "1" };
    await cache.put(new URL(name, FOLDER), new Response(text, { headers: kept }));
  }
  const all = await copies();
  for (const earlier of all.slice(0, Math.max(all.indexOf(own), 0))) await caches.delete(earlier);
  const { installing } = await navigator.serviceWorker.register(WORKER);
  if (installing) await new Promise((resolve) => installing.addEventListener("statechange", resolve));
  return installing?.state !== "redundant";
}

/** @type {Promise<boolean> | undefined} */
let keeping;

/** Whether the page will open offline. It is copied once a visit, so that an edit to it is picked up. */
export async function keepPage() {
  if (await isCopy()) return true;
  keeping ??= makeCopy().catch(() => false); // No service workers, no room, or no connection.
  if (await keeping) return true;
  keeping = undefined;
  return false;
}

/** The copies, the worker and the model. The history stays. */
export async function forget() {
  await keeping;
  keeping = undefined;
  for (const name of [...(await copies()), `latentsmith ${FOLDER}`]) await caches.delete(name);
  const own = await registration();
  if (own?.isOurs) await own.found?.unregister();
}
