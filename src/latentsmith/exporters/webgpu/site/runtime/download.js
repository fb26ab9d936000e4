// Fetching files, with retries and a timeout, and keeping them in cache storage, from which a model loads offline.

/** @import { Manifest, Part } from "./types.js" */

import { LatentsmithError, noStorage } from "./errors.js";
import { sum } from "./numbers.js";

const RETRY_MILLISECONDS = [250, 1000, 3000];
const STALL_MILLISECONDS = 30_000;
const HURRIED_MILLISECONDS = 5_000; // For a file of which there is a copy to fall back on.
const PARALLEL_DOWNLOADS = 4;
const SIZE_HEADER = "x-bytes"; // On a kept part's key, which is listed without opening the part.

/**
 * @template T
 * @param {() => Promise<T>} attempt
 * @param {AbortSignal} [signal]
 * @returns {Promise<T>}
 */
async function withRetries(attempt, signal) {
  for (let tries = 0; ; tries++) {
    try {
      return await attempt();
    } catch (error) {
      signal?.throwIfAborted();
      if (!(error instanceof LatentsmithError) || tries === RETRY_MILLISECONDS.length) throw error;
      await pause(RETRY_MILLISECONDS[tries], signal);
    }
  }
}

/**
 * @param {number} milliseconds
 * @param {AbortSignal} [signal] Ends it early.
 */
const pause = (milliseconds, signal) =>
  new Promise((resolve) => {
    setTimeout(resolve, milliseconds);
    signal?.addEventListener("abort", resolve, { once: true });
  });

/**
 * A few at a time. The first to fail stops the rest, and none is left running.
 * @template T
 * @param {T[]} items
 * @param {(item: T, signal: AbortSignal) => Promise<unknown>} work
 * @param {AbortSignal} [signal]
 */
export async function inParallel(items, work, signal, count = PARALLEL_DOWNLOADS) {
  const failed = new AbortController();
  const either = AbortSignal.any(signal ? [signal, failed.signal] : [failed.signal]);
  const waiting = items.values();
  async function serve() {
    for (const item of waiting) {
      either.throwIfAborted();
      await work(item, either);
    }
  }
  await Promise.all(Array.from({ length: count }, () => serve().catch((error) => failed.abort(error))));
  failed.signal.throwIfAborted();
}

/**
 * A browser does not say why a request failed.
 * @param {URL} url
 */
function likelyCause(url) {
  if (globalThis.navigator?.onLine === false) return "You are offline, and this browser has not kept it.";
  if (url.origin === globalThis.location?.origin) return "You may be offline, or the server may be down.";
  return "You may be offline. If not, the site that has it must allow this one with CORS.";
}

/**
 * One try, which ends if the server is silent for too long.
 * @param {URL} url
 * @param {{ cache: RequestCache, signal?: AbortSignal, patience?: number }} options
 * @param {(chunk: Uint8Array<ArrayBuffer>) => void} onChunk
 */
async function receive(url, { cache, signal, patience = STALL_MILLISECONDS }, onChunk) {
  const stalled = new AbortController();
  const watch = () => setTimeout(() => stalled.abort(), patience);
  /** @type {(cause: unknown) => never} */
  const explain = (cause) => {
    const silence = `The server sent nothing for ${patience / 1000} seconds. Check the connection, and try again.`;
    const reason = stalled.signal.aborted ? silence : likelyCause(url);
    throw new LatentsmithError("network", `Cannot download ${url}. ${reason}`, { cause });
  };
  let timer = watch();
  try {
    const either = AbortSignal.any(signal ? [signal, stalled.signal] : [stalled.signal]);
    const response = await fetch(url, { cache, signal: either }).catch(explain);
    if (!response.ok) {
      const advice = "Check that the whole export was uploaded.";
      throw new LatentsmithError("network", `Cannot download ${url}: the server answers ${response.status}. ${advice}`);
    }
    const reader = response.body?.getReader();
    const next = () => reader?.read().catch(explain);
    for (let chunk = await next(); chunk?.value; chunk = await next()) {
      clearTimeout(timer);
      timer = watch();
      onChunk(chunk.value);
    }
  } finally {
    clearTimeout(timer);
    stalled.abort();
  }
}

/**
 * A small file. It is always revalidated, so that two versions of an export are never mixed.
 * @param {URL} url
 * @param {AbortSignal} [signal]
 * @param {number} [patience] In milliseconds.
 */
async function receiveText(url, signal, patience) {
  const decoder = new TextDecoder();
  let text = "";
  await receive(url, { cache: "no-cache", signal, patience }, (chunk) => {
    text += decoder.decode(chunk, { stream: true });
  });
  return text + decoder.decode();
}

/**
 * @param {URL} url
 * @param {AbortSignal} [signal]
 */
export const fetchText = (url, signal) => withRetries(() => receiveText(url, signal), signal);

/**
 * A file at the top of an export: the host's, so that a new upload is seen, or else the one that `load` last kept.
 * @param {URL} url
 * @param {AbortSignal} [signal]
 * @returns {Promise<unknown>}
 */
export async function fetchJson(url, signal) {
  const kept = await keptText(await findCache(new URL("./", url)), url);
  const text = await (kept ? receiveText(url, signal, HURRIED_MILLISECONDS).catch(() => kept) : fetchText(url, signal));
  signal?.throwIfAborted();
  try {
    return JSON.parse(text);
  } catch (cause) {
    throw new LatentsmithError("damaged", `${url} is damaged, or the server sent something else in its place.`, {
      cause,
    });
  }
}

/** @param {URL} folder */
const cacheName = (folder) => `latentsmith ${folder}`;

/**
 * An export's cache, with none made: null if it has none yet, and undefined if the browser gives no cache storage.
 * @param {URL} folder
 */
export async function findCache(folder) {
  try {
    return (await caches.has(cacheName(folder))) ? await caches.open(cacheName(folder)) : null;
  } catch {
    return undefined;
  }
}

/**
 * An export's cache, if the browser gives one, less all that only an earlier upload had.
 * @param {URL} folder
 * @param {Manifest} manifest
 * @param {URL[]} parts
 */
export async function renewCache(folder, manifest, parts) {
  const files = Object.entries(manifest.files).map(([path, sha256]) => keyOf(new URL(path, folder), sha256));
  const wanted = new Set([...files, ...parts].map(String));
  try {
    const cache = await caches.open(cacheName(folder));
    for (const key of await cache.keys()) {
      if (!wanted.has(key.url)) await cache.delete(key);
    }
    await put(cache, new URL("manifest.json", folder), JSON.stringify(manifest));
    return cache;
  } catch {
    return undefined;
  }
}

/**
 * @param {URL} url
 * @param {string} sha256
 */
const keyOf = (url, sha256) => new URL(`?${sha256}`, url);

/**
 * @param {Cache | null | undefined} cache
 * @param {URL} key
 */
const keptText = async (cache, key) =>
  cache
    ?.match(key)
    .then((response) => response?.text())
    .catch(() => undefined);

/**
 * Whether it was kept.
 * @param {Cache | null | undefined} cache
 * @param {URL | Request} key
 * @param {BodyInit} body
 */
const put = async (cache, key, body) =>
  cache?.put(key, new Response(body)).then(
    () => true,
    () => false,
  );

/**
 * A program or a kernel.
 * @param {URL} url
 * @param {string} sha256 A host that is being updated may still give an earlier export's file.
 * @param {Cache | null} [cache]
 * @param {AbortSignal} [signal]
 */
export async function readText(url, sha256, cache, signal) {
  const isSound = (/** @type {string} */ text) =>
    matches(new TextEncoder().encode(text.replaceAll("\r\n", "\n")), { sha256 });
  const kept = await keptText(cache, keyOf(url, sha256));
  if (kept && (await isSound(kept))) return { text: kept, isKept: true };
  const text = await fetchText(url, signal);
  if (!(await isSound(text))) throw damaged(url);
  return { text, isKept: await put(cache, keyOf(url, sha256), text) };
}

/** @param {URL} url */
const damaged = (url) => new LatentsmithError("damaged", `${url} is damaged: its checksum is wrong. Upload it again.`);

/**
 * @param {Uint8Array<ArrayBuffer>} bytes
 * @param {{ sha256: string }} part
 */
async function matches(bytes, part) {
  const digest = new Uint8Array(await crypto.subtle.digest("SHA-256", bytes));
  return Array.from(digest, (byte) => byte.toString(16).padStart(2, "0")).join("") === part.sha256;
}

/**
 * Gives a part's memory back now. The collector would let many pile up first.
 * @param {Uint8Array<ArrayBuffer>} bytes
 */
export const discard = (bytes) => bytes.buffer.transfer?.(0);

/**
 * @param {Part} part
 * @param {URL} folder
 */
export const addressOf = (part, folder) => new URL(`${part.sha256}.bin`, folder);

/** @param {Part[]} parts */
export const bytesOf = (parts) => sum(parts.map((part) => part.bytes));

export class Parts {
  /** @type {Set<string>} Kept parts that have matched their hashes. Some are read again at every step. */
  #sound = new Set();

  /**
   * @param {URL} folder
   * @param {Cache | null} [cache]
   */
  constructor(folder, cache) {
    this.folder = folder;
    this.cache = cache;
  }

  /**
   * Those that the cache lacks.
   * @param {Part[]} parts
   */
  async missing(parts) {
    const kept = new Set((await this.cache?.keys().catch(() => []))?.map((key) => key.url));
    return parts.filter((part) => !kept.has(addressOf(part, this.folder).href));
  }

  /**
   * How much the cache holds in parts other than these.
   * @param {Part[]} parts
   */
  async otherBytes(parts) {
    const own = new Set(parts.map((part) => addressOf(part, this.folder).href));
    const keys = (await this.cache?.keys().catch(() => [])) ?? [];
    return sum(keys.filter((key) => !own.has(key.url)).map((key) => Number(key.headers.get(SIZE_HEADER))));
  }

  /**
   * @param {Part} part
   * @param {AbortSignal} [signal]
   * @param {{ onBytes?: (bytes: number) => void, mustKeep?: boolean }} [options] `onBytes` is told how much has arrived.
   *   Without `mustKeep`, a full quota costs only a later download.
   */
  async read(part, signal, { onBytes = () => {}, mustKeep = false } = {}) {
    const url = addressOf(part, this.folder);
    const kept = await this.cache
      ?.match(url)
      .then((response) => response && bodyOf(response, part.bytes))
      .catch(() => undefined);
    signal?.throwIfAborted();
    if (kept?.length === part.bytes && (this.#sound.has(part.sha256) || (await matches(kept, part)))) {
      this.#sound.add(part.sha256);
      onBytes(part.bytes);
      return kept;
    }
    if (kept) await this.cache?.delete(url).catch(() => {});
    const bytes = await withRetries(() => download(url, part, onBytes, signal), signal);
    const key = new Request(url, { headers: { [SIZE_HEADER]: String(part.bytes) } });
    if (await put(this.cache, key, bytes)) this.#sound.add(part.sha256);
    else if (mustKeep) throw noStorage("This browser's storage is full.");
    return bytes;
  }

  /**
   * A part that has been read, as the file that the cache keeps it in. Any other Blob would count against a limit that
   * is small on phones.
   * @param {Part} part
   */
  async stored(part) {
    return this.cache
      ?.match(addressOf(part, this.folder))
      .then((response) => response?.blob())
      .catch(() => undefined);
  }

  /**
   * @param {Part[]} parts
   * @param {AbortSignal} [signal]
   */
  async join(parts, signal) {
    const whole = new Uint8Array(bytesOf(parts));
    let offset = 0;
    for (const part of parts) {
      whole.set(await this.read(part, signal), offset);
      offset += part.bytes;
    }
    return whole.buffer;
  }
}

/**
 * With `arrayBuffer()`, Chromium's memory grew by up to 0.7 GB in one pass of a denoiser before it was collected.
 * @param {Response} response
 * @param {number} most A longer body is an error.
 */
async function bodyOf(response, most) {
  const [bytes, reader] = [new Uint8Array(most), response.body?.getReader()];
  let length = 0;
  for (let chunk = await reader?.read(); chunk?.value; chunk = await reader?.read()) {
    bytes.set(chunk.value, length);
    length += chunk.value.length;
  }
  return bytes.subarray(0, length);
}

/**
 * @param {URL} url
 * @param {Part} part
 * @param {(bytes: number) => void} onBytes
 * @param {AbortSignal} [signal]
 */
async function download(url, part, onBytes, signal) {
  const bytes = new Uint8Array(part.bytes);
  let length = 0;
  await receive(url, { cache: "no-store", signal }, (chunk) => {
    if (length + chunk.length > part.bytes) throw damaged(url);
    bytes.set(chunk, length);
    length += chunk.length;
    onBytes(length);
  });
  if (length === part.bytes && (await matches(bytes, part))) return bytes;
  throw damaged(url);
}
