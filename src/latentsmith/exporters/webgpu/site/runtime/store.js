// What was found out about a device, kept between visits where the browser allows.

const ITEM = "latentsmith: tuning";
const MAX_SUBJECTS = 8; // Those of earlier browsers and kernels are forgotten in turn.

export class Store {
  #subject = "";
  /** @type {Record<string, unknown>} */
  #facts = {};

  /** @param {string} subject All that the facts depend on. If any of it has changed, nothing is recalled. */
  async open(subject) {
    const digest = await crypto.subtle.digest("SHA-256", new TextEncoder().encode(subject));
    const name = btoa(String.fromCharCode(...new Uint8Array(digest)));
    if (name !== this.#subject) this.#facts = { ...stored()[name] };
    this.#subject = name;
  }

  /** @param {string} key */
  recall(key) {
    return this.#facts[key];
  }

  /**
   * @param {string} key
   * @param {unknown} value It is kept as JSON.
   */
  remember(key, value) {
    this.#facts[key] = value;
    const { [this.#subject]: earlier, ...others } = stored(); // Another tab may have added to them.
    const subjects = [...Object.entries(others), [this.#subject, { ...earlier, [key]: value }]];
    try {
      localStorage.setItem(ITEM, JSON.stringify(Object.fromEntries(subjects.slice(-MAX_SUBJECTS))));
    } catch {
      // It will be found out again at the next visit.
    }
  }
}

/** @returns {Record<string, Record<string, unknown>>} */
function stored() {
  try {
    return { ...JSON.parse(localStorage.getItem(ITEM) ?? "{}") };
  } catch {
    return {}; // Workers have no storage, and some windows forbid it.
  }
}
