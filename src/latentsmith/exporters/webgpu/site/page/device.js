// "Test this device": each stage against PyTorch, the speed of a step, and both as text to paste.

/** @import { Check, Model } from "../latentsmith.js" */

import { button, copy, element } from "./dom.js";
import { fields } from "./settings.js";
import { duration, testing } from "./status.js";

const rows = element("rows", HTMLTableSectionElement);
const report = element("report-text", HTMLTextAreaElement);
button("copy-report").onclick = () => copy(button("copy-report"), report.value);

/** @param {Check} check */
const cellsOf = ({ name, decibels, milliseconds, fault }) => [
  name,
  (fault ? "Fails" : "Passes") + (decibels === null ? "" : `, ${Math.round(decibels)} dB`),
  duration(milliseconds),
];

/** @param {number} number */
const rounded = (number) => Number(number.toPrecision(3));

/**
 * @param {Model} model
 * @param {AbortSignal} signal
 */
export async function testDevice(model, signal) {
  rows.replaceChildren();
  element("checks").hidden = false;
  element("report").hidden = true;
  const adapter = model.adapter.name + (model.adapter.isEmulated ? " (emulated)" : "");
  testing.busy(`Testing ${adapter}`);
  const onCheck = (/** @type {Check} */ check) => {
    testing.busy(`Testing ${adapter}`); // A download may have taken its place.
    const row = Object.assign(rows.insertRow(), { className: check.fault ? "failed" : "" });
    for (const text of cellsOf(check)) row.insertCell().textContent = text;
  };
  const checks = await model.test({ signal, onCheck });
  const fault = checks.find((check) => check.fault)?.fault;
  testing.busy("Timing a step");
  const speed = await model.benchmark({ size: fields.size.value, signal }).catch((error) => {
    if (!fault || signal.aborted) throw error; // A device that has failed must still get its verdict.
  });
  const verdict = fault ? `${adapter} fails the test. ${fault}` : `Every stage matches PyTorch on ${adapter}.`;
  const { chosen, passedOver } = model.tuning();
  report.value = [
    speed?.text.trim() ?? "A step could not be timed.",
    verdict,
    ...checks.map((check) => cellsOf(check).join(" | ")),
    ...chosen.map(({ kind, kernel, gflops }) => `${kernel} won for ${kind}, at ${rounded(gflops)} GFLOPS`),
    ...passedOver.map(({ kind, kernel, reason }) => `${kernel} was passed over for ${kind}: ${reason}`),
    `Low-memory mode: ${model.isLowMemory ? "yes" : "no"}`,
    navigator.userAgent,
  ].join("\n");
  element("report").hidden = false;
  if (fault || !speed) {
    testing.complain(verdict);
  } else {
    const { size, secondsPerStep, gflops } = speed;
    testing.say(`${verdict} A step at ${size} takes ${rounded(secondsPerStep)} s, at ${rounded(gflops)} GFLOPS.`);
  }
  element("testing").scrollIntoView({ block: "center" });
}
