// A WebGPU device that computes nothing, on a clock of its own. It counts how long work would keep a GPU busy.

const TIMER = 100; // Firefox's, in milliseconds.
const SHORTEST_INTERVAL = 4; // Browsers stretch a shorter one.

/**
 * The GPU does `speed` operations a millisecond, when it has `lanes` workgroups to run at once. A kernel's text states
 * the operations of a workgroup, and how many times slower than that speed it is.
 * `tells` is when finished work is reported: "at once", "on a timer", or "on a timer or a submission".
 * From `hiddenAt` on, the tab is hidden, and its intervals no longer fire.
 */
export function simulate({ speed, lanes, tells, hiddenAt }) {
  const counts = { now: 0, busy: 0, longest: 0, submissions: 0, compiled: 0, launches: {} };
  let [events, waiting, freeAt] = [[], [], 0];
  const at = (time, action, id) => events.push({ time, action, id });
  const every = (period, action, id) => at(counts.now + period, () => [every(period, action, id), action()], id);
  const poll = () => {
    waiting = waiting.filter(({ time, resolve }) => time > counts.now || resolve());
  };
  const finished = () =>
    new Promise((resolve) => {
      waiting.push({ time: freeAt, resolve });
      if (tells === "at once") at(Math.max(freeAt, counts.now) + 0.5, poll);
    });
  const nothing = () => {};

  function createCommandEncoder() {
    const commands = { milliseconds: 0 };
    let kernel;
    const pass = { setPipeline: (pipeline) => (kernel = pipeline), setBindGroup: nothing, end: nothing };
    pass.dispatchWorkgroups = (groups) => {
      commands.milliseconds += 0.005 + (Math.max(groups, lanes) * kernel.operations * kernel.slowness) / speed;
      counts.launches[kernel.label] = (counts.launches[kernel.label] ?? 0) + 1;
    };
    return { beginComputePass: () => pass, copyBufferToBuffer: nothing, clearBuffer: nothing, finish: () => commands };
  }

  function submit(lists) {
    for (const { milliseconds } of lists) {
      freeAt = Math.max(freeAt, counts.now) + milliseconds;
      counts.busy += milliseconds;
      counts.longest = Math.max(counts.longest, milliseconds);
      counts.submissions += milliseconds > 0;
    }
    if (tells === "on a timer or a submission") poll();
  }

  const device = Object.assign(new EventTarget(), {
    features: new Set(),
    lost: new Promise(nothing),
    queue: { submit, writeBuffer: nothing, onSubmittedWorkDone: finished },
    createCommandEncoder,
    pushErrorScope: nothing,
    popErrorScope: async () => null,
    createBindGroup: nothing,
    createShaderModule: ({ code }) => code,
    createBuffer: ({ size }) => {
      const getMappedRange = () => new Float32Array(size / 4).fill(1).buffer;
      return { size, destroy: nothing, mapAsync: finished, getMappedRange };
    },
    async createComputePipelineAsync({ compute, label }) {
      counts.compiled++;
      const stated = (name) => Number(compute.module.match(`${name} (\\S+)`)?.[1] ?? 1);
      return { label, operations: stated("operations"), slowness: stated("slowness"), getBindGroupLayout: nothing };
    },
  });
  every(TIMER, poll);

  /** Gives the work's result. Whenever it has nothing left to do, the clock moves to the next event. */
  async function play(work) {
    const real = [performance.now, setInterval, clearInterval];
    let [ids, isDone] = [0, false];
    performance.now = () => Math.floor(counts.now); // As coarse as Firefox's.
    window.setInterval = (action, period) => {
      every(Math.max(period, SHORTEST_INTERVAL), () => counts.now < hiddenAt && action(), ++ids);
      return ids;
    };
    window.clearInterval = (id) => (events = events.filter((event) => event.id !== id));
    const result = work().finally(() => (isDone = true));
    result.catch(nothing);
    const { port1, port2 } = new MessageChannel();
    const idle = () =>
      new Promise((wake) => {
        port1.onmessage = wake; // A message comes after every promise that can settle has, and is not delayed.
        port2.postMessage(0);
      });
    for (await idle(); !isDone; await idle()) {
      const event = events.sort((first, second) => first.time - second.time).shift();
      counts.now = event.time;
      event.action();
    }
    [performance.now, window.setInterval, window.clearInterval] = real;
    return result;
  }

  return { device, adapter: { info: { description: `${speed} ${lanes} ${tells}` } }, counts, play };
}
