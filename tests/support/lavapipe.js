// Gives Node what the runtime needs of a page, and evaluates the scripts that lavapipe.py sends, one to a line.

import { createInterface } from "node:readline";

const [dawn, address] = process.argv.slice(1);
const { create, globals } = await import(dawn);

class ImageData {
  constructor(width, height) {
    Object.assign(this, { width, height, data: new Uint8ClampedArray(4 * width * height) });
  }
}

Object.assign(globalThis, globals, { ImageData, window: globalThis, location: new URL(address) });
const gpu = create(["enable-dawn-features=allow_unsafe_apis"]); // Subgroup matrices are experimental.
Object.defineProperty(globalThis, "navigator", { value: { gpu, userAgent: "Node" } });

for await (const line of createInterface({ input: process.stdin })) {
  const [script, argument] = JSON.parse(line);
  const answer = await Promise.resolve().then(async () => {
    const value = eval(script);
    return { result: await (typeof value === "function" ? value(argument) : value) };
  }).catch((error) => ({ error: error?.stack ?? String(error) }));
  console.log(`\nanswer: ${JSON.stringify(answer)}`);
}
