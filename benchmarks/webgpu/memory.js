// One image of one step, and the most that the GPU's buffers hold meanwhile. memory.py runs this in Node or Chromium.

export async function measure({ module, site, memory, idle }) {
  const live = new Set();
  const usage = { peak: 0, written: 0 };
  const { createBuffer } = GPUDevice.prototype;
  const { destroy } = GPUBuffer.prototype;
  const { writeBuffer } = GPUQueue.prototype;
  GPUDevice.prototype.createBuffer = function (options) {
    const buffer = createBuffer.call(this, options);
    live.add(buffer);
    const held = Array.from(live).reduce((total, { size }) => total + size, 0);
    usage.peak = Math.max(usage.peak, held);
    if (idle) {
      const encoder = this.createCommandEncoder(); // No kernel will touch it, and memory counts only once touched.
      encoder.clearBuffer(buffer);
      this.queue.submit([encoder.finish()]);
    }
    return buffer;
  };
  GPUBuffer.prototype.destroy = function () {
    live.delete(this);
    destroy.call(this);
  };
  GPUQueue.prototype.writeBuffer = function (buffer, offset, data, ...rest) {
    usage.written += data.byteLength;
    writeBuffer.call(this, buffer, offset, data, ...rest);
  };
  if (idle) GPUComputePassEncoder.prototype.dispatchWorkgroups = () => {};

  const { forecast, load } = await import(module);
  const foreseen = await forecast(site, { memory });
  // Float32 takes the most scratch memory. Variants cannot be compared if they do not run.
  const model = await load(site, { memory, precision: "float32", variant: idle ? "register" : undefined });
  const written = [];
  const onStep = () => written.push(usage.written);
  const request = { prompt: "a red house by the sea", sampler: "euler", steps: idle ? 6 : 1, guidance: 1, onStep };
  const { width, height, data } = await model.generate(request);
  const pixels = btoa(Array.from(data, (byte) => String.fromCharCode(byte)).join(""));
  const perPass = idle ? written[1] - written[0] : null;
  return { adapter: model.adapter.name, foreseen, peak: usage.peak, perPass, width, height, pixels };
}

/** Cache storage in a folder, as a browser has it on its disk. */
async function cachesIn(folder) {
  const { readFile, rm, writeFile } = await import("node:fs/promises");
  const { createReadStream, openAsBlob } = await import("node:fs");
  const { Readable } = await import("node:stream");
  const keys = new Map();
  const addressOf = (key) => key.url ?? String(key);
  const pathOf = (key) => `${folder}/${encodeURIComponent(addressOf(key))}`;
  const cache = {
    keys: async () => Array.from(keys.values()),
    delete: async (key) => keys.delete(addressOf(key)) && rm(pathOf(key)),
    async put(key, response) {
      await writeFile(pathOf(key), response.body);
      keys.set(addressOf(key), new Request(key));
    },
    match: async (key) =>
      keys.get(addressOf(key)) && {
        text: () => readFile(pathOf(key), "utf8"),
        get body() {
          return Readable.toWeb(createReadStream(pathOf(key)));
        },
        blob: () => openAsBlob(pathOf(key)),
      },
  };
  return { has: async () => keys.size > 0, open: async () => cache };
}

if (globalThis.process) {
  const options = JSON.parse(process.argv[2]);
  const { create, globals } = await import("webgpu");
  class ImageData {
    constructor(width, height) {
      Object.assign(this, { width, height, data: new Uint8ClampedArray(4 * width * height) });
    }
  }
  Object.assign(globalThis, globals, { ImageData, caches: await cachesIn(options.profile) });
  Object.defineProperty(globalThis, "navigator", { value: { gpu: create([]), userAgent: "Node" } });
  const result = await measure(options);
  console.log(`\n${JSON.stringify({ ...result, resident: 1024 * process.resourceUsage().maxRSS })}`);
}
