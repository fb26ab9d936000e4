// Runs a function of engines.js on Dawn in Node, and prints its result. It is started in a folder with npm's `webgpu`.

import { create, globals } from "webgpu";

Object.assign(globalThis, globals);
const gpu = create([]);
Object.defineProperty(globalThis, "navigator", { value: { gpu, userAgent: "node" } });

// Dawn's binding crashes if an adapter or a device is collected while work is pending, so all of them are kept.
const kept = [];
for (const [{ prototype }, name] of [
  [GPU, "requestAdapter"],
  [GPUAdapter, "requestDevice"],
]) {
  const request = prototype[name];
  prototype[name] = async function (...given) {
    kept.push(await request.apply(this, given));
    return kept.at(-1);
  };
}

// Nor does it take shared memory, which is what onnxruntime's WebAssembly has.
const write = GPUQueue.prototype.writeBuffer;
GPUQueue.prototype.writeBuffer = function (buffer, offset, data, start = 0, length = undefined) {
  const values = ArrayBuffer.isView(data) ? data : new Uint8Array(data);
  write.call(this, buffer, offset, values.slice(start, length === undefined ? undefined : start + length));
};

const [name, options] = process.argv.slice(2);
const cpuSeconds = () => (process.cpuUsage().user + process.cpuUsage().system) / 1e6;
const result = await (await import("./engines.js"))[name](JSON.parse(options), cpuSeconds);
process.stdout.write(`\n${JSON.stringify(result)}\n`, () => process.exit());
