// What the next image will cost: how much is still to be downloaded, and whether the model is likely to fit.

/** @import { Adapter } from "../latentsmith.js" */

import { forecast } from "../latentsmith.js";
import { inWords } from "../runtime/numbers.js";
import { FOLDER, isCopy, keepPage } from "./copy.js";
import { button, write } from "./dom.js";
import { fields, loadOptions } from "./settings.js";

let turn = 0;

/**
 * @param {Adapter} adapter
 * @param {boolean} isLoaded
 */
export async function showOutlook(adapter, isLoaded) {
  const own = ++turn;
  const ahead = await forecast(FOLDER, { size: fields.size.value, memory: loadOptions().memory });
  const { download, pictureDownload, storage, memory } = ahead;
  if (own !== turn) return;
  write("warning", ahead.warning, adapter.isEmulated && "This browser only emulates a GPU, so it will be very slow.");
  button("forget").hidden = download >= storage;
  const pictures = pictureDownload > 0 && `Using a picture downloads ${inWords(pictureDownload)} more.`;
  const needs = `It needs about ${inWords(memory)} of memory${ahead.isLowMemory ? ", in a slower mode" : ""}.`;
  const tell = (/** @type {string} */ text) => own === turn && write("outlook", text, needs, pictures);
  if (download && isLoaded) {
    tell(`This browser could not keep it all, so the next visit downloads ${inWords(download)}.`);
  } else if (download) {
    const amount = download < storage ? `the last ${inWords(download)} of ${inWords(storage)}` : inWords(download);
    tell(`The first image downloads ${amount}, which this browser ${ahead.canKeep ? "keeps" : "cannot keep"}.`);
  } else if (await isCopy()) {
    tell("The site cannot be reached, so this is the copy that your browser kept.");
  } else {
    tell("The model is kept in this browser.");
    keepPage().then((opensOffline) => opensOffline && tell("The model is kept in this browser, and works offline."));
  }
}
