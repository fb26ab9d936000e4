// The page: it loads the model when that is first needed, and gives it one job at a time. Its parts are in page/.

/** @import { Model } from "./latentsmith.js" */
/** @import { Status } from "./page/status.js" */

import { describe, describeAdapter, fitImage, LatentsmithError, load } from "./latentsmith.js";
import { FOLDER, forget, isOutdated } from "./page/copy.js";
import { testDevice } from "./page/device.js";
import { button, element, toPng, write } from "./page/dom.js";
import { History } from "./page/history.js";
import { followLink, rememberInLink } from "./page/link.js";
import { showOutlook } from "./page/outlook.js";
import { acceptPictures, references, start } from "./page/pictures.js";
import { helpWithPrompts } from "./page/prompts.js";
import { changed, fields, generateOptions, loadOptions, nextImage, onChange, setUpFields } from "./page/settings.js";
import { duration, generating, testing } from "./page/status.js";
import { inWords } from "./runtime/numbers.js";

const form = element("form", HTMLFormElement);
const idle = [button("generate"), button("test"), button("forget")];

/** @type {Model | undefined} */
let model;
/** What it was loaded with. */
let modelOptions = "";
let hasGenerated = false;
/** @type {AbortController | undefined} Set while there is work to cancel. */
let working;
/** Where the latest job reports. A model downloads its image encoder in a later job than the one that loaded it. */
let status = generating;

function unload() {
  model?.dispose();
  model = undefined;
  hasGenerated = false;
}

/**
 * The weights are downloaded for the first job, so a visit alone costs no data.
 * @param {AbortSignal} signal
 */
async function loaded(signal) {
  const options = loadOptions();
  if (JSON.stringify(options) !== modelOptions) unload();
  if (model) return model;
  status.busy("Loading the model");
  const cancelled = new Promise((_, reject) => signal.addEventListener("abort", () => reject(signal.reason)));
  if (await Promise.race([isOutdated(), cancelled])) {
    dispatchEvent(new CustomEvent("halt", { detail: "This page has changed since you opened it." }));
    throw new Error("Reload the page to go on. Your prompt and settings are kept.");
  }
  modelOptions = JSON.stringify(options);
  model = await load(FOLDER, {
    ...options,
    signal,
    onProgress: ({ loaded, total }) =>
      status.busy(`Loading the model: ${inWords(loaded)} of ${inWords(total)}`, loaded / total),
  });
  changed(); // Its tokenizer now tells whether the prompt is cut.
  return model;
}

/**
 * @param {Status} place
 * @param {HTMLButtonElement} begin
 * @param {HTMLButtonElement} stop
 * @param {(signal: AbortSignal) => Promise<void>} job
 * @param {string} [ifUnfinished] What else to say then.
 */
async function work(place, begin, stop, job, ifUnfinished = "") {
  status = place;
  working = new AbortController();
  const { signal } = working;
  Object.assign(stop, { disabled: false, hidden: false });
  if (document.activeElement === begin) stop.focus({ preventScroll: true });
  for (const each of idle) each.disabled = true;
  try {
    await job(signal);
  } catch (error) {
    if (signal.aborted) status.say(`Cancelled. ${ifUnfinished}`);
    else status.complain(error, ifUnfinished);
    // The next job starts afresh, from the cache.
    if (error instanceof LatentsmithError && ["device-lost", "out-of-memory", "gpu"].includes(error.code)) unload();
  } finally {
    working = undefined;
    for (const each of idle) each.disabled = false;
    if (document.activeElement === stop) begin.focus({ preventScroll: true });
    Object.assign(stop, { disabled: true, hidden: stop === button("stop") });
    lookAhead();
  }
}

/**
 * @param {ReturnType<typeof nextImage>} settings
 * @param {AbortSignal} signal
 */
async function generate(settings, signal) {
  generating.busy("Starting");
  element("stage").scrollIntoView({ block: "nearest" });
  const size = fields.size.value;
  const given = await Promise.all(
    [start, references].map((tray) => Promise.all(tray.pictures.map((each) => fitImage(each, size, { signal })))),
  );
  const ready = await loaded(signal);
  generating.busy(hasGenerated ? "Reading the prompt" : "Preparing the GPU, which only the first image waits for");
  const began = performance.now();
  history.beginPreviews();
  const image = await ready
    .generate({
      ...generateOptions(settings),
      initImage: given[0][0],
      references: given[1],
      signal,
      onStep({ step, steps, preview }) {
        history.preview(preview);
        generating.busy(step < steps ? `Step ${step} of ${steps}` : "Decoding the image", step / (steps + 1));
      },
    })
    .catch(async (error) => {
      await history.endPreviews();
      throw error;
    });
  hasGenerated = true;
  const took = duration(performance.now() - began);
  const [[png], ...pictures] = await Promise.all([[image], ...given].map((each) => Promise.all(each.map(toPng))));
  await history.add({ time: Date.now(), png, settings, start: pictures[0], references: pictures[1] });
  const { tokens, limit } = ready.countTokens(settings.prompt ?? ""); // On a phone, the prompt's note is off screen.
  generating.say(`Done in ${took}, with seed ${settings.seed}.${tokens > limit ? " The prompt was cut." : ""}`);
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  if (button("generate").disabled) return;
  const settings = nextImage();
  if (!start.pictures.length) delete settings.strength;
  rememberInLink();
  write("link-note");
  const job = (/** @type {AbortSignal} */ signal) => generate(settings, signal);
  work(generating, button("generate"), button("cancel"), job, `The seed was ${settings.seed}.`);
});
// Safari ends a composition, as of Japanese, before it tells of the key that ended it.
const isComposing = (/** @type {KeyboardEvent} */ event) => event.isComposing || event.keyCode === 229;
fields.prompt.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || isComposing(event)) return;
  event.preventDefault();
  form.requestSubmit();
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !isComposing(event)) working?.abort();
});
button("cancel").onclick = button("stop").onclick = () => working?.abort();
button("test").onclick = () =>
  work(testing, button("test"), button("stop"), async (signal) => testDevice(await loaded(signal), signal));
button("forget").onclick = async () => {
  unload();
  await forget();
  testing.say("The model is no longer kept in this browser. The history stays.");
  button("test").focus();
  lookAhead();
};

const info = await describe(FOLDER);
setUpFields(info);
acceptPictures(info);
helpWithPrompts(info, () => model);
const history = new History(info);
followLink();
history.restore();

const adapter = await describeAdapter().catch((error) => generating.complain(error));
// If there is no forecast, the model will not load either, and Generate says why.
const lookAhead = () => adapter && showOutlook(adapter, Boolean(model)).catch(() => write("outlook"));
if (adapter) {
  let forecasted = `${fields.size.value} ${fields.memory.value}`;
  onChange(() => {
    const now = `${fields.size.value} ${fields.memory.value}`;
    if (now !== forecasted) lookAhead();
    forecasted = now;
  });
  // A warning that the model cannot fit must come before the download.
  generating.busy("Checking what the model needs");
  showOutlook(adapter, false)
    .then(
      () => generating.say("Ready."),
      (error) => generating.complain(error),
    )
    .finally(() => {
      for (const each of idle) each.disabled = false;
    });
}
