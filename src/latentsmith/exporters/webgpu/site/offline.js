// The service worker. It opens the copy of the page that page/copy.js made, and only if the host cannot be reached.
// A visit is then wholly from the copy, and otherwise wholly from the host. Weights never pass through here.

/**
 * @typedef {Event & { request: Request, clientId: string, resultingClientId: string,
 *   respondWith(response: Promise<Response>): void, waitUntil(work: Promise<unknown>): void }} FetchEvent
 */

const worker = /** @type {{ registration: ServiceWorkerRegistration, skipWaiting(): void }} */ (
  /** @type {unknown} */ (self)
);
const { scope } = worker.registration;
const MANIFEST = `${scope}manifest.json`;

/** Those that are whole, the newest first. */
async function wholeCopies() {
  const names = (await caches.keys()).filter((name) => name.startsWith(`latentsmith page ${scope} `)).reverse();
  const found = await Promise.all(names.map((cacheName) => caches.match(MANIFEST, { cacheName })));
  return names.filter((_, index) => found[index]);
}

/**
 * A copy lists the tabs that it was opened in, since a worker is stopped when idle, and forgets.
 * @param {string} client
 */
const markOf = (client) => `${scope}?client=${client}`;

/** @param {FetchEvent} event */
async function openPage({ request, resultingClientId }) {
  try {
    return await fetch(request, { cache: "no-cache" }); // The HTTP cache would answer for a host that is not there.
  } catch {
    const [cacheName] = await wholeCopies();
    const page = cacheName && (await caches.match(`${scope}index.html`, { cacheName }));
    if (!page) return Response.error();
    await (await caches.open(cacheName)).put(markOf(resultingClientId), new Response());
    return page;
  }
}

/**
 * @param {FetchEvent} event
 * @param {string} address
 */
async function fetchFile({ request, clientId }, address) {
  for (const cacheName of await wholeCopies()) {
    const kept = await caches.match(address, { cacheName });
    if (!kept) continue;
    return (await caches.match(markOf(clientId), { cacheName })) ? kept : fetch(request, { cache: "no-cache" });
  }
  return fetch(request);
}

/** Once the address has another export, or another program, the copy goes, and the worker with it. */
async function leaveIfReplaced() {
  const copies = await wholeCopies();
  const response = await fetch(MANIFEST, { cache: "no-cache", redirect: "manual" }).catch(() => undefined);
  if (!response || response.status >= 500) return;
  const served = await response.text();
  for (const cacheName of copies) {
    if ((await (await caches.match(MANIFEST, { cacheName }))?.text()) !== served) await caches.delete(cacheName);
  }
  if (!(await wholeCopies()).length) await worker.registration.unregister();
}

addEventListener("install", () => worker.skipWaiting());
addEventListener("fetch", (given) => {
  const event = /** @type {FetchEvent} */ (given);
  const [address] = event.request.url.split(/[?#]/);
  if (event.request.method !== "GET" || !address.startsWith(scope)) return;
  if (event.request.mode === "navigate") {
    event.waitUntil(leaveIfReplaced());
    if ([scope, `${scope}index.html`].includes(address)) event.respondWith(openPage(event));
  } else if (address === MANIFEST || /\.(css|js)$/.test(address)) {
    event.respondWith(fetchFile(event, address));
  }
});
