// Runs a function of engines.js on Dawn in Node, and prints its result. It is started in a folder with npm's `webgpu`.

import { existsSync, readFileSync } from "node:fs";
import { create, globals } from "webgpu";

const THREAD_TIMES = "/proc/thread-self/schedstat";

Object.assign(globalThis, globals);
const [name, given] = process.argv.slice(2);
const options = JSON.parse(given);
// On Vulkan, Dawn withholds the float16 that NVIDIA's cards have under Windows. Subgroup matrices are experimental.
const toggles = ["vulkan_enable_f16_on_nvidia", ...(options.experimental ? ["allow_unsafe_apis"] : [])];
const gpu = create([`enable-dawn-features=${toggles}`]);
Object.defineProperty(globalThis, "navigator", { value: { gpu, userAgent: "node" } });

// Dawn's binding does not take shared memory, which is what onnxruntime's WebAssembly has.
const write = GPUQueue.prototype.writeBuffer;
GPUQueue.prototype.writeBuffer = function (buffer, offset, data, start = 0, length = undefined) {
  const values = ArrayBuffer.isView(data) ? data : new Uint8Array(data);
  write.call(this, buffer, offset, values.slice(start, length === undefined ? undefined : start + length));
};

/** Of the driver's threads. This one is left out where the system tells its share, because it spins as it waits. */
function cpuSeconds() {
  const own = existsSync(THREAD_TIMES) ? Number.parseInt(readFileSync(THREAD_TIMES, "ascii"), 10) / 1e9 : 0;
  return (process.cpuUsage().user + process.cpuUsage().system) / 1e6 - own;
}

const result = await (await import("./engines.js"))[name](options, cpuSeconds);
console.log(`\n${JSON.stringify(result)}`);
