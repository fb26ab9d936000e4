/** Files that are dropped on a page or chosen, sent one at a time. */

import { on, one, toast } from "./dom.js";
import { refuse } from "./forms.js";
import { post, refresh, send } from "./server.js";

/** @typedef {{ name: string, file: File }} Upload `name` has the folders that it was dropped with. */

const MOST_FILES = 20_000;
const NAMED = 5;
const LITTER = /(^|\/)(\._[^/]*|\.DS_Store|Thumbs\.db|desktop\.ini|__MACOSX\/.*)$/i;
const CAPTION = /\.(txt|caption|json)$/i;
const LEFT_TO_SAY = "refused"; // Kept across the move to a new dataset's page.

/** @param {string} name */
const stem = (name) => name.replace(/\.[^./]*$/, "");

/** @param {string} path @param {string} folder @param {string} name @param {File} file */
const put = (path, folder, name, file) =>
  send(`${path}?${new URLSearchParams({ folder, name })}`, { method: "PUT", body: file });

/** @param {FileSystemEntry} entry @param {Upload[]} found */
async function gather(entry, found) {
  if (entry.isFile) {
    const file = await new Promise((...ends) => /** @type {FileSystemFileEntry} */ (entry).file(...ends));
    found.push({ name: entry.fullPath.slice(1), file });
    return;
  }
  const reader = /** @type {FileSystemDirectoryEntry} */ (entry).createReader();
  while (found.length <= MOST_FILES) {
    const entries = await new Promise((...ends) => reader.readEntries(...ends));
    if (!entries.length) return;
    for (const each of entries) await gather(each, found);
  }
}

/** One folder gives a new dataset its name, unless that name is kohya's count of repeats. @param {Upload[]} files */
function folderOf(files) {
  const [top, ...rest] = files[0].name.split("/");
  const isShared = rest.length && files.every(({ name }) => name.startsWith(`${top}/`));
  return isShared && !/^\d+_/.test(top) ? top : "";
}

/** @param {HTMLElement} place @param {Upload[]} given */
async function upload({ dataset }, given) {
  const files = given.filter(({ name }) => !LITTER.test(name));
  if (!files.length) return;
  if (files.length > MOST_FILES) return toast(`Drop at most ${MOST_FILES} files at once, or copy them there.`, "bad");
  const top = dataset.folder ? "" : folderOf(files);
  const { folder, error } = dataset.folder ? dataset : await post("/datasets/name", { name: top });
  if (!folder) return toast(error ?? "", "bad");
  const progress = toast("Copying…", "lasting");
  /** @param {BeforeUnloadEvent} event */
  const hold = (event) => event.preventDefault();
  addEventListener("beforeunload", hold);
  /** @type {Map<string, string>} An image whose name was taken gets another, and its caption must follow. */
  const renamed = new Map();
  const refused = [];
  let numbered = 0;
  files.sort((a, b) => Number(CAPTION.test(a.name)) - Number(CAPTION.test(b.name)));
  for (const [place, { name: whole, file }] of files.entries()) {
    progress.words.textContent = `Copying ${place + 1} of ${files.length}…`;
    const own = whole.slice(top ? top.length + 1 : 0);
    const name = CAPTION.test(own) ? (renamed.get(stem(own)) ?? stem(own)) + own.slice(stem(own).length) : own;
    const isLarge = file.size > Number(dataset.most);
    const reply = isLarge ? { error: `${own} is too large.` } : await put("/datasets/file", folder, name, file);
    if (reply.error) refused.push(reply.error);
    else if (reply.name !== name) {
      renamed.set(name, reply.name).set(stem(name), stem(reply.name));
      numbered += 1;
    }
  }
  removeEventListener("beforeunload", hold);
  progress.box.remove();
  const more = refused.length > NAMED ? `\nAnd ${refused.length - NAMED} more.` : "";
  const others = numbered ? ` ${numbered} had the name of another image, and got a number.` : "";
  const said = [
    `Copied ${files.length - refused.length} of ${files.length} files.${others}`,
    ...refused.slice(0, NAMED),
  ];
  if (dataset.folder || refused.length === files.length) {
    toast(said.join("\n") + more, refused.length ? "bad" : "");
    return refresh(true);
  }
  if (refused.length) sessionStorage.setItem(LEFT_TO_SAY, said.join("\n") + more);
  location.assign(`/dataset?${new URLSearchParams({ path: folder })}`);
}

on("change", "[data-upload] input[type=file]", (/** @type {HTMLInputElement} */ input) => {
  const files = [...(input.files ?? [])].map((file) => ({ name: file.webkitRelativePath || file.name, file }));
  input.value = "";
  upload(one("[data-upload]"), files);
});

// Of kohya's several files, the job's is the one that is no list of prompts or datasets.
on("change", "input[data-fills]", async (/** @type {HTMLInputElement} */ input) => {
  const path = /** @type {HTMLInputElement} */ (one(`#${input.dataset.fills}`));
  for (const [place, file] of [...(input.files ?? [])].entries()) {
    const reply = await put("/new/file", ".", file.name, file);
    refuse(/** @type {HTMLFormElement} */ (input.form), reply.error);
    if (reply.error) return;
    if (!place || !/dataset|prompt|\.txt$/i.test(reply.name)) path.value = reply.name;
  }
});

for (const kind of /** @type {const} */ (["dragover", "dragleave", "drop"])) {
  document.addEventListener(kind, async (event) => {
    const place = one("[data-upload]");
    if (!(place && event.dataTransfer?.types.includes("Files")) || isOwnDrag) return;
    event.preventDefault();
    document.documentElement.classList.toggle("dropping", kind === "dragover");
    if (kind !== "drop") return;
    /** @type {Upload[]} */
    const found = [];
    const items = [...event.dataTransfer.items].map((item) => item.webkitGetAsEntry() ?? item.getAsFile());
    try {
      for (const item of items) {
        if (item instanceof File) found.push({ name: item.name, file: item });
        else if (item) await gather(item, found);
      }
    } catch {
      return void toast("The browser cannot read all of that, so nothing was copied. Copy it there yourself.", "bad");
    }
    upload(place, found);
  });
}

// A thumbnail that is dragged within the page counts as a file too.
let isOwnDrag = false;
for (const kind of ["dragstart", "dragend"]) {
  document.addEventListener(kind, () => {
    isOwnDrag = kind === "dragstart";
  });
}

const left = sessionStorage.getItem(LEFT_TO_SAY);
sessionStorage.removeItem(LEFT_TO_SAY);
if (left) toast(left, "bad");
