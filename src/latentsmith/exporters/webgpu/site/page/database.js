// The history's entries in IndexedDB, so that they outlast the page. A phone may end it at any time.

/** @import { Settings } from "./settings.js" */

/**
 * @typedef {object} Entry
 * @property {number} time When it was made.
 * @property {Blob} png
 * @property {Settings} settings
 * @property {Blob[]} start As the model saw it.
 * @property {Blob[]} references
 */

const STORE = "images";

export class Database {
  /** @param {string} name */
  constructor(name) {
    /** @type {Promise<IDBDatabase>} */
    this.opened = new Promise((resolve, reject) => {
      const request = indexedDB.open(name);
      request.onupgradeneeded = () => request.result.createObjectStore(STORE, { keyPath: "time" });
      request.onsuccess = () => resolve(request.result);
      request.onerror = () => reject(request.error);
    });
  }

  /** @returns {Promise<Entry[]>} The oldest first. */
  all() {
    return this.#transact("readonly", (store) => store.getAll());
  }

  /** @param {Entry} entry */
  put(entry) {
    return this.#transact("readwrite", (store) => store.put(entry));
  }

  /** @param {Entry} entry */
  delete(entry) {
    return this.#transact("readwrite", (store) => store.delete(entry.time));
  }

  /**
   * @template T
   * @param {IDBTransactionMode} mode
   * @param {(store: IDBObjectStore) => IDBRequest<T>} ask
   * @returns {Promise<T>}
   */
  async #transact(mode, ask) {
    const transaction = (await this.opened).transaction(STORE, mode);
    const request = ask(transaction.objectStore(STORE));
    return new Promise((resolve, reject) => {
      transaction.oncomplete = () => resolve(request.result);
      transaction.onabort = () => reject(transaction.error);
    });
  }
}
