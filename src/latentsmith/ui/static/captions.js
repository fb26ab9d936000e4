/** A dataset's grid, which holds only the blocks of images that are near the window, and editing its captions. */

import { every, isInUse, isUnsaved, make, morphChildren, on, one, toast } from "./dom.js";
import { fetchPage, post, refresh } from "./server.js";

const COMPOSING = 229; // The key code of an input method's Enter in Safari, where `isComposing` is already false.

/** @type {WeakMap<HTMLElement, Promise<void>>} The latest request of each block that is filled. */
const filling = new WeakMap();
/** @type {WeakMap<HTMLTextAreaElement, HTMLElement>} The toast that says why a caption is not saved. */
const complaints = new WeakMap();
let saving = Promise.resolve();
let chosen = one(".grid")?.dataset.chosen;
/** @type {HTMLTextAreaElement | undefined} The caption that was typed in since it got the focus. */
let typedIn;

/** @param {ParentNode} within */
const captionsIn = (within) => /** @type {HTMLTextAreaElement[]} */ (every(".card textarea", within));

/** @param {HTMLElement} block */
function fill(block) {
  /** @type {Promise<void>} */
  const request = fetchPage(`/dataset/cards${location.search}&start=${block.dataset.start}`).then(
    ({ response, body }) => {
      if (!response.ok || filling.get(block) !== request) return;
      for (const card of every(".card", body)) {
        const known = document.getElementById(card.id);
        if (known && known.parentNode !== block && isInUse(known)) card.remove();
      }
      morphChildren(block, one("div", body));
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
      } else if (!(block.contains(document.activeElement) || isInUse(block))) {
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
  for (let start = grid.children.length * size; start < count; start += size) {
    const block = make("div", "block");
    Object.assign(block.dataset, { start, local: "" });
    grid.append(block);
    near.observe(block);
  }
  for (const block of every(".block", grid).reverse()) {
    const own = Math.min(size, count - Number(block.dataset.start));
    block.style.setProperty("--size", String(Math.max(own, 0)));
    if (own <= 0 && !block.nextSibling && !isInUse(block)) block.remove();
    else if (filling.has(block)) fill(block);
  }
  if (chosen !== grid.dataset.chosen && grid.getBoundingClientRect().top < 0) scrollTo(0, 0);
  chosen = grid.dataset.chosen;
  for (const text of captionsIn(grid)) if (text.ariaInvalid && text !== document.activeElement) save(text);
});

/** One at a time, so that each knows what the file last held. @param {HTMLTextAreaElement} text */
function save(text) {
  const card = /** @type {HTMLElement} */ (text.closest(".card"));
  typedIn = text === typedIn ? undefined : typedIn;
  saving = saving.then(async () => {
    if (!isUnsaved(text) || one(".conflict", card)) return;
    const sent = text.value;
    const reply = await post("/dataset/caption", { name: card.dataset.name, was: text.defaultValue, text: sent });
    if (reply.caption !== undefined) text.defaultValue = reply.caption;
    complaints.get(text)?.remove();
    text.ariaInvalid = reply.error ? "true" : null;
    if (reply.error) {
      complaints.set(text, toast(reply.error, "bad").box);
      if (reply.caption !== undefined) offerBoth(card, text);
      return;
    }
    if (!sent.trim() && reply.caption) toast("Its own file is empty now, so the caption in another is read.");
    if (text.value === sent) text.value = reply.caption;
    if (card.parentElement) filling.set(card.parentElement, Promise.resolve()); // What is on its way is older.
    refresh();
  });
  return saving;
}

/** The user's words stay in the field until they choose. @param {HTMLElement} card @param {HTMLTextAreaElement} text */
function offerBoth(card, text) {
  const [mine, theirs] = [make("button", "small", "Keep mine"), make("button", "small", "Use the file's")];
  const words = make("p", "", make("b", "", "The file now says: "), text.defaultValue || "nothing");
  const choice = make("div", "conflict", words, make("div", "actions", mine, theirs));
  choice.dataset.local = "";
  for (const button of [mine, theirs]) {
    button.addEventListener("click", () => {
      choice.remove();
      complaints.get(text)?.remove();
      text.ariaInvalid = null;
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
    if (!block.firstElementChild) await fill(block);
    const texts = way > 0 ? captionsIn(block) : captionsIn(block).reverse();
    const next = texts[texts.indexOf(from) + 1];
    if (!next) continue;
    next.focus({ preventScroll: true });
    next.setSelectionRange(next.value.length, next.value.length);
    return next.closest(".card")?.scrollIntoView({ block: "nearest" });
  }
}

/** @param {HTMLElement} card */
function leaveOut(card) {
  saving = saving.then(async () => {
    const isOut = card.classList.contains("out");
    const { error } = await post("/dataset/leave-out", { name: card.dataset.name, ...(isOut && { back: "on" }) });
    if (error) return void toast(error, "bad");
    card.classList.toggle("out", !isOut);
    refresh();
  });
}

on("input", ".card textarea", (text) => {
  typedIn = text;
});
on("focusout", ".card textarea", save);
on("click", "[data-leave-out]", (button) => leaveOut(button.closest(".card")));

on("keydown", ".card textarea", (/** @type {HTMLTextAreaElement} */ text, event) => {
  const { key, altKey, shiftKey } = event;
  if (event.isComposing || event.keyCode === COMPOSING) return;
  if ((key === "Enter" && !shiftKey) || (altKey && key === "ArrowDown")) {
    save(text);
    move(text, 1);
  } else if (altKey && key === "ArrowUp") move(text, -1);
  else if (altKey && !event.ctrlKey && event.code === "KeyX") leaveOut(/** @type {any} */ (text.closest(".card")));
  else if (key === "Escape") {
    text.value = text.defaultValue;
    typedIn = undefined;
  } else return;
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
    if (field === typedIn) return; // Its typing has just been undone, and this is one press too many.
    await saving;
    /** @type {HTMLFormElement} */ (one("#undo")).requestSubmit();
  }
});

// Leaving the page would cut a save short. A phone leaves it with no question, and may not come back to it.
on("click", "a[href^='/']:not([data-zoom], [data-in-place])", async (link, event) => {
  if (event.ctrlKey || event.metaKey || event.shiftKey || !captionsIn(document).some(isUnsaved)) return;
  event.preventDefault();
  await Promise.all(captionsIn(document).map(save));
  if (!captionsIn(document).some(isUnsaved) || confirm("A caption is not saved. Leave it so?")) {
    for (const text of captionsIn(document)) text.value = text.defaultValue;
    location.assign(link.href);
  }
});
document.addEventListener("visibilitychange", () => document.hidden && captionsIn(document).forEach(save));
addEventListener("beforeunload", (event) => captionsIn(document).some(isUnsaved) && event.preventDefault());
