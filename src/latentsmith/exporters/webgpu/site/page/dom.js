// Finding and making elements. Text from a visitor, a link or a model is only ever set as text.

/**
 * @template {HTMLElement} [T=HTMLElement]
 * @param {string} id
 * @param {new () => T} [kind]
 */
export function element(id, kind) {
  const found = document.getElementById(id);
  if (found instanceof (kind ?? HTMLElement)) return /** @type {T} */ (found);
  throw new Error(`The page has no #${id}.`);
}

/** @param {string} id */
export const button = (id) => element(id, HTMLButtonElement);

/**
 * @template {keyof HTMLElementTagNameMap} K
 * @param {K} tag
 * @param {Record<string, unknown>} properties
 * @param {(Node | string)[]} children
 * @returns {HTMLElementTagNameMap[K]}
 */
export function make(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/**
 * Text that is set again would be read out again.
 * @param {string} id
 * @param {(string | false | null | undefined)[]} sentences
 */
export function write(id, ...sentences) {
  const text = sentences.filter(Boolean).join(" ");
  if (element(id).textContent !== text) element(id).textContent = text;
}

/**
 * @param {string} text
 * @param {number} [length]
 */
export const quoted = (text, length = 40) => `“${text.slice(0, length).toWellFormed()}${text[length] ? "…" : ""}”`;

/** @param {unknown} error */
export const messageOf = (error) => (error instanceof Error ? error.message : String(error));

/**
 * @param {HTMLButtonElement} pressed It says when that is done.
 * @param {string} text
 */
export async function copy(pressed, text) {
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    prompt("The browser does not let this page copy. Copy it from here:", text); // As in another site's frame.
    return;
  }
  pressed.dataset.label ??= pressed.textContent;
  pressed.textContent = "Copied";
  setTimeout(() => pressed.replaceChildren(pressed.dataset.label ?? ""), 2000);
}

/** @param {ImageData} image */
export function toPng(image) {
  const canvas = new OffscreenCanvas(image.width, image.height);
  canvas.getContext("2d")?.putImageData(image, 0, 0);
  return canvas.convertToBlob();
}
