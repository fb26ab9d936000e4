// One denoising step on each engine, and what it asks of WebGPU. This runs in a browser and in Node alike.

const usage = { buffers: new Map(), peak: 0, dispatches: 0, pipelines: new Set() };

function watch(prototype, name, after) {
  const original = prototype[name];
  prototype[name] = function (...given) {
    const result = original.apply(this, given);
    after(this, result, ...given);
    return result;
  };
}

watch(GPUDevice.prototype, "createBuffer", (_, buffer) => {
  usage.buffers.set(buffer, buffer.size);
  usage.peak = Math.max(usage.peak, held());
});
watch(GPUBuffer.prototype, "destroy", (buffer) => usage.buffers.delete(buffer));
watch(GPUComputePassEncoder.prototype, "dispatchWorkgroups", () => usage.dispatches++);
watch(GPUComputePassEncoder.prototype, "setPipeline", (_, __, pipeline) => usage.pipelines.add(pipeline));

const held = () => [...usage.buffers.values()].reduce((total, size) => total + size, 0);
const bytesAt = async (url) => (await fetch(url)).arrayBuffer();
const shapesOf = (side) => ({ latents: [1, 4, side, side], time: [1], hidden: [1, 77, 768] });

const engines = {
  async latentsmith({ folder, modules }, inputs) {
    const model = await (await import(`${modules}site/latentsmith.js`)).load(`${folder}site/`, { cache: false });
    const { networks } = await (await fetch(`${folder}site/manifest.json`)).json();
    const weights = networks.denoiser.banks.flat().reduce((total, part) => total + part.bytes, 0);
    return { step: () => model.denoiser(inputs), weights, otherNetworks: held() - weights };
  },

  /** With all graph optimisations, and graph capture. */
  async onnxruntime({ folder, modules, file, side, capture = true }, inputs) {
    const shapes = shapesOf(side);
    const ort = await import(`${modules}node_modules/onnxruntime-web/dist/ort.webgpu.mjs`);
    ort.env.wasm.numThreads = 1;
    const session = await ort.InferenceSession.create(new Uint8Array(await bytesAt(folder + file)), {
      externalData: [{ path: `${file}.data`, data: new Uint8Array(await bytesAt(`${folder}${file}.data`)) }],
      executionProviders: ["webgpu"],
      graphOptimizationLevel: "all",
      enableGraphCapture: capture,
      preferredOutputLocation: "gpu-buffer",
    });
    const device = await ort.env.webgpu.device;
    const onGpu = (values, dims) => ort.Tensor.fromGpuBuffer(filled(device, values), { dataType: "float32", dims });
    const feeds = Object.fromEntries(Object.entries(inputs).map(([name, each]) => [name, onGpu(each, shapes[name])]));
    const prediction = onGpu(inputs.latents, shapes.latents);
    return { step: () => session.run(feeds, { prediction }).then(() => read(device, prediction.gpuBuffer)) };
  },

  /** Replays what record_tinygrad.py wrote, in one submission. */
  async tinygrad({ folder }) {
    const recording = await (await fetch(`${folder}tinygrad.json`)).json();
    const adapter = await navigator.gpu.requestAdapter({ powerPreference: "high-performance" });
    const limits = ["maxComputeInvocationsPerWorkgroup", "maxComputeWorkgroupSizeX", "maxComputeWorkgroupSizeY"];
    limits.push("maxComputeWorkgroupSizeZ", "maxComputeWorkgroupStorageSize", "maxStorageBuffersPerShaderStage");
    limits.push("maxBufferSize", "maxStorageBufferBindingSize"); // It stores the attention matrix.
    const requiredLimits = Object.fromEntries(limits.map((name) => [name, adapter.limits[name]]));
    const device = await adapter.requestDevice({ requiredLimits });
    const buffers = [];
    for (const [index, { size, filled: isFilled }] of recording.buffers.entries()) {
      buffers.push(filled(device, new Uint8Array(isFilled ? await bytesAt(`${folder}tinygrad/${index}.bin`) : size)));
      await device.queue.onSubmittedWorkDone();
    }
    const infinity = filled(device, Float32Array.of(Infinity), GPUBufferUsage.UNIFORM);
    const pipelines = [];
    const launches = recording.launches.map(([shader, used, groups]) => {
      const resources = [infinity, ...used.map((index) => buffers[index])];
      const [entryPoint, code] = recording.shaders[shader];
      pipelines[shader] ??= pipelineOf(device, code, entryPoint, resources.length);
      const entries = resources.map((buffer, binding) => ({ binding, resource: { buffer } }));
      return [
        pipelines[shader],
        device.createBindGroup({ layout: pipelines[shader].getBindGroupLayout(0), entries }),
        groups,
      ];
    });
    function step() {
      const encoder = device.createCommandEncoder();
      const pass = encoder.beginComputePass();
      for (const [pipeline, bindings, groups] of launches) {
        pass.setPipeline(pipeline);
        pass.setBindGroup(0, bindings);
        pass.dispatchWorkgroups(...groups);
      }
      pass.end();
      device.queue.submit([encoder.finish()]);
      return read(device, buffers[recording.output]);
    }
    return { step, searched: recording.searched };
  },
};

function pipelineOf(device, code, entryPoint, bindings) {
  const entries = Array.from({ length: bindings }, (_, binding) => ({
    binding,
    visibility: GPUShaderStage.COMPUTE,
    buffer: { type: binding ? "storage" : "uniform" },
  }));
  const layout = device.createPipelineLayout({ bindGroupLayouts: [device.createBindGroupLayout({ entries })] });
  return device.createComputePipeline({ layout, compute: { module: device.createShaderModule({ code }), entryPoint } });
}

function filled(device, values, use = GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_SRC) {
  const size = 16 * Math.ceil(values.byteLength / 16);
  const buffer = device.createBuffer({ size, usage: use | GPUBufferUsage.COPY_DST });
  device.queue.writeBuffer(buffer, 0, values);
  return buffer;
}

async function read(device, buffer) {
  const staging = device.createBuffer({ size: buffer.size, usage: GPUBufferUsage.MAP_READ | GPUBufferUsage.COPY_DST });
  const encoder = device.createCommandEncoder();
  encoder.copyBufferToBuffer(buffer, 0, staging, 0, buffer.size);
  device.queue.submit([encoder.finish()]);
  await staging.mapAsync(GPUMapMode.READ);
  const values = new Float32Array(staging.getMappedRange().slice(0));
  staging.destroy();
  return values;
}

export async function adapter() {
  const { info, features } = await navigator.gpu.requestAdapter({ powerPreference: "high-performance" });
  const name = `${info.vendor} ${info.architecture} ${info.device} ${info.description}`;
  const isEmulated = info.isFallbackAdapter || /swiftshader|llvmpipe/i.test(name);
  return { name, isEmulated, features: [...features].filter((each) => /f16|subgroup/.test(each)) };
}

/** Loads an engine, and takes a first step, which compiles and tunes. `cpuSeconds` may be asynchronous. */
export async function measure(options, cpuSeconds) {
  const tensor = async (name) => [name, new Float32Array(await bytesAt(`${options.folder}${name}.f32`))];
  const names = [...Object.keys(shapesOf(options.side)), "wanted"];
  const { wanted, ...inputs } = Object.fromEntries(await Promise.all(names.map(tensor)));
  const { step, otherNetworks = 0, ...facts } = await engines[options.engine](options, inputs);
  const timed = async () => {
    const [cpu, start] = [await cpuSeconds(), performance.now()];
    Object.assign(usage, { dispatches: 0, pipelines: new Set() });
    const found = await step();
    return { seconds: (performance.now() - start) / 1000, cpu: (await cpuSeconds()) - cpu, found };
  };
  const first = await timed();
  const steps = [];
  while (steps.length < options.steps) steps.push(await timed());
  const { found } = steps.at(-1);
  return {
    ...facts,
    first: first.seconds,
    seconds: Math.min(...steps.map((each) => each.seconds)),
    cpu: Math.min(...steps.map((each) => each.cpu)),
    error: Math.hypot(...wanted.map((value, at) => value - found[at])) / Math.hypot(...wanted),
    peak: usage.peak - otherNetworks,
    dispatches: usage.dispatches,
    shaders: usage.pipelines.size,
  };
}

/** Runs every stage of an export once, and compares it with PyTorch. */
export async function check({ folder, modules }) {
  const model = await (await import(`${modules}site/latentsmith.js`)).load(`${folder}site/`, { cache: false });
  const weights = held();
  return { adapter: model.adapter.name, checks: await model.test(), weights, peak: usage.peak };
}
