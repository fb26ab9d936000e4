/** A dataset's grid, which holds only the blocks of images that are near the window, and editing its captions. */

import { every, make, morphChildren, on, one, toast } from "./dom.js";
import { fetchPage, post, refresh } from "./server.js";

/** @type {WeakMap<HTMLElement, Promise<void>>} The latest request of each block that is filled. */
const filling = new WeakMap();
let saving = Promise.resolve();

/** @param {HTMLTextAreaElement} text */
const isUnsaved = (text) => text.value !== text.defaultValue;
/** @param {ParentNode} within */
const captionsIn = (within) => /** @type {HTMLTextAreaElement[]} */ (every(".card textarea", within));

/** @param {HTMLElement} block */
function fill(block) {
  /** @type {Promise<void>} */
  const request = fetchPage(`/dataset/cards${location.search}&start=${block.dataset.start}`).then(
    ({ response, body }) => {
      if (response.ok && filling.get(block) === request) morphChildren(block, one("div", body));
    },
    () => void refresh(), // It says that the server is away, and tries again.
  );
  filling.set(block, request);
  return request;
}

const near = new IntersectionObserver(
  (changes) => {
    for (const { target, isIntersecting } of changes) {
      const block = /** @type {HTMLElement} */ (target);
      if (isIntersecting) {
        if (!filling.has(block)) fill(block);
      } else if (!block.contains(document.activeElement) && !captionsIn(block).some(isUnsaved)) {
        filling.delete(block);
        block.replaceChildren();
      }
    }
  },
  { rootMargin: "1200px" },
);

document.addEventListener("shown", () => {
  const grid = one(".grid");
  if (!grid) return;
  const [count, size] = [Number(grid.dataset.count), Number(grid.dataset.block)];
  if (!grid.firstChild) near.disconnect();
  for (const block of every(".block", grid)) if (filling.has(block)) fill(block);
  for (let start = grid.firstChild ? count : 0; start < count; start += size) {
    const block = make("div", "block");
    block.dataset.start = String(start);
    block.style.setProperty("--size", String(Math.min(size, count - start)));
    grid.append(block);
    near.observe(block);
  }
});

/** One at a time, so that each knows what the file last held. @param {HTMLTextAreaElement} text */
function save(text) {
  const card = /** @type {HTMLElement} */ (text.closest(".card"));
  saving = saving.then(async () => {
    if (!isUnsaved(text) || one(".conflict", card)) return;
    const sent = text.value;
    const reply = await post("/dataset/caption", { name: card.dataset.name, was: text.defaultValue, text: sent });
    if (reply.caption !== undefined) text.defaultValue = reply.caption;
    if (reply.error) {
      toast(reply.error, "bad");
      if (reply.caption !== undefined) offerBoth(card, text);
      return;
    }
    if (text.value === sent) text.value = reply.caption;
    refresh();
  });
  return saving;
}

/** The user's words stay in the field until they choose. @param {HTMLElement} card @param {HTMLTextAreaElement} text */
function offerBoth(card, text) {
  const [mine, theirs] = [make("button", "small", "Keep mine"), make("button", "small", "Use the file's")];
  const words = make("p", "", make("b", "", "The file now says: "), text.defaultValue);
  const choice = make("div", "conflict", words, make("div", "actions", mine, theirs));
  choice.dataset.local = "";
  for (const button of [mine, theirs]) {
    button.addEventListener("click", () => {
      choice.remove();
      if (button === theirs) text.value = text.defaultValue;
      text.focus();
      save(text);
    });
  }
  one(".images", card).append(choice);
}

/** To the nearest caption that can be edited, in any block. @param {HTMLTextAreaElement} from @param {1 | -1} way */
async function move(from, way) {
  /** @type {Element | null} */
  let block = from.closest(".block");
  for (; block instanceof HTMLElement; block = way > 0 ? block.nextElementSibling : block.previousElementSibling) {
    if (!block.firstChild) await fill(block);
    const texts = way > 0 ? captionsIn(block) : captionsIn(block).reverse();
    const next = texts[texts.indexOf(from) + 1];
    if (!next) continue;
    next.focus({ preventScroll: true });
    next.setSelectionRange(next.value.length, next.value.length);
    return next.closest(".card")?.scrollIntoView({ block: "nearest" });
  }
}

/** @param {HTMLElement} card */
async function leaveOut(card) {
  const back = card.classList.contains("out") ? { back: "on" } : {};
  const { error } = await post("/dataset/leave-out", { name: card.dataset.name, ...back });
  if (error) toast(error, "bad");
  refresh();
}

on("focusout", ".card textarea", save);
on("click", "[data-leave-out]", (button) => leaveOut(button.closest(".card")));

on("keydown", ".card textarea", (/** @type {HTMLTextAreaElement} */ text, event) => {
  const { key, altKey, shiftKey } = event;
  if (event.isComposing) return;
  if ((key === "Enter" && !shiftKey) || (altKey && key === "ArrowDown")) {
    save(text);
    move(text, 1);
  } else if (altKey && key === "ArrowUp") move(text, -1);
  else if (altKey && !event.ctrlKey && event.code === "KeyX") leaveOut(/** @type {any} */ (text.closest(".card")));
  else if (key === "Escape") text.value = text.defaultValue;
  else return;
  event.preventDefault();
});

document.addEventListener("keydown", async (event) => {
  const field = /** @type {HTMLTextAreaElement} */ (event.target);
  const isTyping = field.matches("input, textarea, select");
  if (!one(".grid") || one("dialog[open]")) return;
  if (event.key === "/" && !isTyping) {
    event.preventDefault();
    one("#search").focus();
  }
  const isUndo = event.key === "z" && (event.ctrlKey || event.metaKey) && !event.shiftKey && !event.repeat;
  if (isUndo && (!isTyping || (field.matches(".card textarea") && !isUnsaved(field)))) {
    event.preventDefault();
    await saving;
    /** @type {HTMLFormElement} */ (one("#undo")).requestSubmit();
  }
});

addEventListener("beforeunload", (event) => captionsIn(document).some(isUnsaved) && event.preventDefault());
