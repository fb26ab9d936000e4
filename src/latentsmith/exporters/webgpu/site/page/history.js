// Every finished image with its settings, and the canvas that shows one of them, or a preview of the next.

/** @import { Info } from "../latentsmith.js" */
/** @import { Entry } from "./database.js" */

import { Database } from "./database.js";
import { button, copy, element, make, quoted, write } from "./dom.js";
import { linkTo } from "./link.js";
import { references, start } from "./pictures.js";
import { current, fields, fill, onChange } from "./settings.js";
import { generating } from "./status.js";

/** @typedef {{ entry: Entry, url: string, tile: HTMLElement, radio: HTMLInputElement }} Item */

const canvas = element("image", HTMLCanvasElement);

/**
 * @param {number} width
 * @param {number} height
 * @param {string} ariaLabel
 */
function clearCanvas(width, height, ariaLabel) {
  canvas.style.setProperty("--ratio", String(width / height));
  return Object.assign(canvas, { width, height, ariaLabel }).getContext("2d");
}

/** @param {Entry} entry */
function describe({ settings: { seed, size, sampler, steps, guidance, strength, negative }, references }) {
  const parts = [
    `Seed ${seed}`,
    size?.replace("x", " × "),
    sampler,
    `${steps} step${steps === "1" ? "" : "s"}`,
    guidance && `guidance ${guidance}`,
    strength && `from a picture at strength ${strength}`,
    references.length && `${references.length} reference${references[1] ? "s" : ""}`,
    negative && `negative ${quoted(negative, 200)}${Number(guidance) > 1 ? "" : " (not used)"}`,
  ];
  return parts.filter(Boolean).join(" · ");
}

export class History {
  /** @type {Item[]} The newest first. */
  #items = [];
  /** @type {Item | undefined} */
  #selected;
  /** @type {Entry[]} */
  #deleted = [];
  /** Until the visitor chooses an earlier image to look at. */
  #showsPreviews = false;
  /** Counts what the canvas was told to show, so that an image that was slow to decode does not cover a later one. */
  #turn = 0;

  /** @param {Info} info Another model that is served at this address has a history of its own. */
  constructor(info) {
    this.database = new Database(`latentsmith ${new URL("./", location.href)} ${info.name}`);
    button("as-start").hidden = !info.takesInitImage;
    button("as-reference").hidden = !info.references;
    this.#offer("save", ({ entry: { settings }, url }) => {
      const words = settings.prompt?.replace(/[^\p{L}\p{N}]+/gu, "-").match(/[^-].{0,47}/u)?.[0] ?? "image";
      make("a", { href: url, download: `${words}-${settings.seed}.png` }).click();
    });
    this.#offer("reuse", ({ entry }) => {
      const { memory, precision } = current();
      write("link-note", ...fill({ ...entry.settings, memory, precision }).map((each) => `The image's ${each}`));
      start.set(entry.start);
      references.set(entry.references);
      fields.prompt.focus();
    });
    this.#offer("as-start", ({ entry }) => start.add([entry.png]));
    this.#offer("as-reference", ({ entry }) => references.add([entry.png]));
    this.#offer("copy-link", ({ entry }) => copy(button("copy-link"), linkTo(entry.settings).href));
    this.#offer("delete", (item) => this.#delete(item));
    button("undo").onclick = async () => {
      const entry = this.#deleted.pop();
      if (entry) await this.add(entry);
      button("undo").hidden = !this.#deleted.length;
      if (button("undo").hidden) button("delete").focus();
    };
    onChange(() => {
      element("form").style.setProperty("--shape", fields.size.value.replace("x", " / "));
      if (!this.#selected && !this.#showsPreviews) this.#show(undefined);
    });
  }

  async restore() {
    for (const entry of await this.database.all().catch(() => [])) this.#insert(entry);
    if (!this.#selected && !this.#showsPreviews) await this.#show(this.#items[0]);
  }

  /** @param {Entry} entry */
  async add(entry) {
    await this.#show(this.#insert(entry));
    const unkept = "This browser does not keep the history. Save what you want before you leave.";
    await this.database.put(entry).catch(() => write("history-note", unkept));
  }

  beginPreviews() {
    this.#showsPreviews = true;
  }

  /** @param {ImageData} image */
  preview(image) {
    if (!this.#showsPreviews) return;
    this.#turn++;
    clearCanvas(image.width, image.height, "A preview")?.putImageData(image, 0, 0);
    element("shown").inert = true;
    if (this.#selected) this.#selected.radio.checked = false;
  }

  /** The image that the previews covered comes back. */
  async endPreviews() {
    if (this.#showsPreviews) await this.#show(this.#selected);
  }

  /**
   * @param {string} id
   * @param {(item: Item) => unknown} action
   */
  #offer(id, action) {
    button(id).onclick = () => this.#selected && action(this.#selected);
  }

  /** @param {Entry} entry */
  #insert(entry) {
    const [url, { prompt, seed }] = [URL.createObjectURL(entry.png), entry.settings];
    const radio = make("input", { type: "radio", name: "history", onchange: () => this.#show(item) });
    const tile = make("label", {}, radio, make("img", { loading: "lazy", src: url, alt: `${prompt}, seed ${seed}` }));
    /** @type {Item} */
    const item = { entry, url, tile, radio };
    const place = this.#items.filter((each) => each.entry.time > entry.time).length;
    element("thumbnails").insertBefore(tile, this.#items[place]?.tile ?? null);
    this.#items.splice(place, 0, item);
    return item;
  }

  /** @param {Item} item */
  async #delete(item) {
    // A stored picture may go with its record, so the one for Undo is a copy.
    const copied = async (/** @type {Blob} */ blob) => new Blob([await blob.arrayBuffer()], { type: blob.type });
    const { entry } = item;
    const [[png], ...given] = await Promise.all(
      [[entry.png], entry.start, entry.references].map((blobs) => Promise.all(blobs.map(copied))),
    );
    const place = this.#items.indexOf(item);
    if (place < 0) return;
    this.#deleted.push({ ...entry, png, start: given[0], references: given[1] });
    this.#items.splice(place, 1);
    item.tile.remove();
    URL.revokeObjectURL(item.url);
    button("undo").hidden = false;
    await this.#show(this.#items[place] ?? this.#items[place - 1]);
    if (!this.#selected) button("undo").focus();
    await this.database.delete(entry).catch(() => {}); // Then it was not kept either.
  }

  /** @param {Item | undefined} item */
  async #show(item) {
    const turn = ++this.#turn;
    this.#selected = item;
    this.#showsPreviews = false;
    const bitmap = item && (await createImageBitmap(item.entry.png).catch((error) => generating.complain(error)));
    if (turn !== this.#turn) return;
    const [width, height] = bitmap ? [bitmap.width, bitmap.height] : fields.size.value.split("x").map(Number);
    const context = clearCanvas(width, height, item ? item.entry.settings.prompt || "An image" : "No image yet");
    if (bitmap) context?.drawImage(bitmap, 0, 0);
    if (item) item.radio.checked = true;
    write("shown-prompt", item?.entry.settings.prompt);
    write("shown-settings", item && describe(item.entry));
    for (const each of element("shown").querySelectorAll("button")) each.disabled = !item && each.id !== "undo";
    // A link cannot hold the pictures that an image was made from.
    button("copy-link").hidden = Boolean(item?.entry.start.length || item?.entry.references.length);
    Object.assign(element("shown"), { hidden: !item && !this.#deleted.length, inert: false });
    element("history").hidden = !this.#items.length;
  }
}
