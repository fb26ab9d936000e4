// The starting image and the references: chosen, dropped, pasted, or taken from the history.

/** @import { Info } from "../latentsmith.js" */

import { fitImage } from "../latentsmith.js";
import { button, element, make, messageOf, quoted, write } from "./dom.js";
import { changed, defaults, fields } from "./settings.js";

/** @type {string[]} */
let sizes = [];

class Tray {
  /** @type {{ picture: Blob, tile: HTMLElement, url: string }[]} */
  #items = [];
  /** How many it takes. */
  room = 0;
  /** What to say while it is empty. */
  plea = "";

  /**
   * @param {string} id
   * @param {string} noun
   */
  constructor(id, noun) {
    this.id = id;
    this.noun = noun;
    this.choose = button(`${id}-choose`);
    const input = element(`${id}-file`, HTMLInputElement);
    this.choose.onclick = () => input.click();
    input.onchange = () => {
      this.add(Array.from(input.files ?? []));
      input.value = ""; // So that the same file can be chosen again.
    };
  }

  get pictures() {
    return this.#items.map((item) => item.picture);
  }

  /**
   * A tray for one picture has it replaced. The first picture of all chooses the size, unless the visitor has.
   * @param {Blob[]} files
   */
  async add(files) {
    const notes = [];
    for (const [index, file] of files.entries()) {
      const name = file instanceof File ? quoted(file.name) : "The picture";
      try {
        const { width, height } = await fitImage(file, sizes);
        const isFirst = !start.pictures.length && !references.pictures.length;
        const kept = this.room === 1 && index === 0 ? [] : this.pictures;
        if (kept.length >= this.room) throw new Error(`This page takes at most ${this.room}.`);
        if (isFirst && fields.size.value === defaults.size) fields.size.value = `${width}x${height}`;
        this.set([...kept, file]);
      } catch (error) {
        notes.push(`${name} was not added. ${messageOf(error)}`);
      }
    }
    if (notes.length) write(`${this.id}-note`, ...notes.slice(0, 3), notes[3] && `Nor were ${notes.length - 3} more.`);
    element(this.id).scrollIntoView({ block: "nearest" });
  }

  /** @param {Blob[]} pictures */
  set(pictures) {
    for (const { tile, url } of this.#items) {
      tile.remove();
      URL.revokeObjectURL(url);
    }
    this.#items = pictures.slice(0, this.room).map((picture, index) => {
      const [url, alt] = [URL.createObjectURL(picture), this.room > 1 ? `${this.noun} ${index + 1}` : this.noun];
      const onclick = () => {
        this.set(this.pictures.toSpliced(index, 1));
        this.choose.focus();
      };
      const remove = make("button", { type: "button", ariaLabel: `Remove the ${alt}`, onclick }, "×");
      return { picture, url, tile: make("div", { className: "tile" }, make("img", { src: url, alt }), remove) };
    });
    this.choose.before(...this.#items.map((item) => item.tile));
    write(`${this.id}-note`, !pictures.length && this.plea);
    element("strength-row").hidden = !start.pictures.length;
    changed();
  }
}

export const start = new Tray("start", "starting image");
export const references = new Tray("references", "reference");

/** @param {Info} info */
export function acceptPictures(info) {
  sizes = info.sizes;
  start.room = Number(info.takesInitImage);
  references.room = info.references;
  if (info.isEdit) {
    references.plea = "This model edits a picture, so give it one.";
    write("references-note", references.plea);
    element("prompt-label").before(element("references"));
    fields.prompt.placeholder = "Describe the change";
  }
  const trays = [references, start].filter((tray) => tray.room);
  for (const { id } of trays) element(id).hidden = false;
  if (!trays.length) return;

  const trayAt = (/** @type {EventTarget | null} */ target) =>
    trays.find(({ id }) => target instanceof Node && element(id).contains(target)) ?? trays[0];
  const mark = (/** @type {Tray | undefined} */ over) => {
    for (const tray of trays) tray.choose.classList.toggle("over", tray === over);
  };
  document.addEventListener("dragover", (event) => {
    if (!event.dataTransfer?.types.includes("Files")) return;
    event.preventDefault();
    mark(trayAt(event.target));
  });
  document.addEventListener("dragleave", () => mark(undefined));
  document.addEventListener("drop", (event) => {
    mark(undefined);
    if (!event.dataTransfer?.files.length) return;
    event.preventDefault(); // The browser would leave the page, to show the file.
    trayAt(event.target).add(Array.from(event.dataTransfer.files));
  });
  document.addEventListener("paste", (event) => {
    const { files = [], types = [] } = event.clipboardData ?? {};
    // Text from an office program comes with a picture of itself.
    if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
    event.preventDefault();
    trayAt(document.activeElement).add(Array.from(files));
  });
}
