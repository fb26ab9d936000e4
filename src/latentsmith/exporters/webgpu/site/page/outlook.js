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
  const options = { size: fields.size.value, memory: loadOptions().memory };
  const { download, storage, canKeep, memory, isLowMemory, warning } = await forecast(FOLDER, options);
  if (own !== turn) return;
  const emulated = "This browser only emulates a GPU, so it will be very slow.";
  write("warning", warning, adapter.isEmulated && emulated);
  const needs = `It needs about ${inWords(memory)} of memory${isLowMemory ? ", in a slower low-memory mode" : ""}.`;
  button("forget").hidden = download >= storage;
  if (download && isLoaded) {
    write("outlook", `This browser could not keep it all, so the next visit downloads ${inWords(download)}.`, needs);
  } else if (download) {
    const amount = download < storage ? `the last ${inWords(download)} of ${inWords(storage)}` : inWords(download);
    write(
      "outlook",
      `The first image downloads ${amount}, which this browser ${canKeep ? "keeps" : "cannot keep"}.`,
      needs,
    );
  } else if (await isCopy()) {
    write("outlook", "The site cannot be reached, so this is the copy that your browser kept.", needs);
  } else {
    write("outlook", "The model is kept in this browser.", needs);
    keepPage().then((opensOffline) => {
      if (opensOffline && own === turn)
        write("outlook", "The model is kept in this browser, and works offline.", needs);
    });
  }
}
