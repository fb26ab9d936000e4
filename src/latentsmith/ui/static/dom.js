/** Finding things in the page, bringing it up to date in place, and telling the user. */

const USERS_OWN = ["open", "aria-busy"]; // Attributes that the server does not know the state of.
const TOAST_MILLISECONDS = 5000;

/** @param {string} selector @param {ParentNode} [within] */
export const one = (selector, within = document) => /** @type {HTMLElement} */ (within.querySelector(selector));

/** @param {string} selector @param {ParentNode} [within] */
export const every = (selector, within = document) =>
  /** @type {HTMLElement[]} */ ([...within.querySelectorAll(selector)]);

/**
 * Listens for the elements that match, whenever they are added.
 * @template {keyof DocumentEventMap} Kind
 * @param {Kind} kind @param {string} selector @param {(element: any, event: DocumentEventMap[Kind]) => unknown} listener
 */
export function on(kind, selector, listener) {
  document.addEventListener(kind, (event) => {
    const element = event.target instanceof Element && event.target.closest(selector);
    if (element) listener(element, event);
  });
}

/** @param {string} tag @param {string} className @param {...(Node | string)} children */
export function make(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children);
  return element;
}

/** @param {Node | null} node */
const idOf = (node) => (node instanceof Element && node.getAttribute("id")) || "";

/** @param {HTMLTextAreaElement} text */
export const isUnsaved = (text) => text.value !== text.defaultValue;

/** Whether it has a caption with the focus, or one that is not saved. Such a node is never removed. @param {Node} node */
export function isInUse(node) {
  const texts = node instanceof Element ? [node, ...every("textarea", node)] : [];
  const captions = /** @type {HTMLTextAreaElement[]} */ (texts.filter((each) => each.matches(".card textarea")));
  return captions.some((text) => text === document.activeElement || isUnsaved(text));
}

/**
 * Makes `old` as `fresh` is, and keeps the focus, the scrolling and what is being typed. Elements with an id are matched
 * by it. One with `data-keep` is left as it is, and one with `data-local` was added here, and stays.
 * @param {Node} old @param {Node} fresh
 */
export function morph(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (!(old instanceof Element && fresh instanceof Element)) {
    old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.hasAttribute("data-keep")) return;
  if (old instanceof HTMLTextAreaElement && isUnsaved(old)) return;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (USERS_OWN.includes(name) || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  morphChildren(old, fresh);
  if (old instanceof HTMLTextAreaElement) old.value = old.defaultValue;
}

/** @param {Element} old @param {Element} fresh */
export function morphChildren(old, fresh) {
  const wanted = new Set(["", ...[...fresh.children].map(idOf)]);
  const own = [...old.childNodes].filter((node) => !(node instanceof Element && node.hasAttribute("data-local")));
  const left = own.filter((node) => wanted.has(idOf(node)));
  for (const node of own) if (!(wanted.has(idOf(node)) || isInUse(node))) node.remove();
  for (const node of [...fresh.childNodes]) {
    const place = idOf(node) ? left.findIndex((each) => idOf(each) === idOf(node)) : idOf(left[0]) ? -1 : 0;
    if (left[place]?.nodeName === node.nodeName) {
      const [match] = left.splice(place, 1);
      if (left.slice(0, place).some(isInUse)) old.insertBefore(match, left[0]);
      else for (const passed of left.splice(0, place)) passed.remove();
      morph(match, node);
    } else {
      old.insertBefore(node, left[0] ?? null);
    }
  }
  for (const node of left) if (!isInUse(node)) node.remove();
}

/** An error stays until it is closed. @param {string} text @param {"" | "bad" | "lasting"} [kind] */
export function toast(text, kind = "") {
  const words = make("p", "", text);
  const close = Object.assign(make("button", "plain", "×"), { ariaLabel: "Close" });
  const box = make("div", `toast ${kind}`, words, close);
  close.addEventListener("click", () => box.remove());
  for (const earlier of every("#toasts > :not(.lasting)")) {
    if (!earlier.classList.contains("bad") || earlier.firstChild?.textContent === text) earlier.remove();
  }
  one("#toasts").append(box);
  if (!kind) setTimeout(() => box.remove(), TOAST_MILLISECONDS);
  return { words, box };
}
