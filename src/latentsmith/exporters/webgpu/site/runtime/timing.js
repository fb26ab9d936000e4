// Times work on the GPU, which tells only when it has finished, and may tell late.

/** @import { Gpu } from "./gpu.js" */
/** @import { Launch } from "./launches.js" */

const SHORTEST_MILLISECONDS = 24;
const LONGEST_MILLISECONDS = 300; // A trial that takes this long does not grow.
const FIRST_COST = 2 ** 24; // Milliseconds at most, on the slowest device with the slowest kernel.
const MAX_REPEATS = 256;
// Other work can only slow a trial, so those within these factors of the fastest are tried again, and the best counts.
const MARGINS = [3, 1.3];

/**
 * How long a trial must be, to outlast the wait for an answer.
 * @param {Gpu} gpu
 */
async function enoughFor(gpu) {
  const wait = () => millisecondsOf(() => gpu.settled());
  const waited = Math.min(await wait(), await wait());
  return Math.min(Math.max(SHORTEST_MILLISECONDS, 4 * waited), LONGEST_MILLISECONDS);
}

/** @param {() => Promise<unknown>} work */
async function millisecondsOf(work) {
  const start = performance.now();
  await work();
  return Math.max(performance.now() - start, 1);
}

/**
 * How many times larger the next trial should be.
 * @param {number} elapsed
 * @param {number} enough
 */
const growth = (elapsed, enough) => Math.min(Math.max((1.25 * enough) / elapsed, 2), 8);

/**
 * The milliseconds of some work, once it is warm.
 * @param {Gpu} gpu
 * @param {(repeats: number) => Promise<unknown>} run
 */
export async function timeOf(gpu, run) {
  await run(1);
  const enough = await enoughFor(gpu);
  for (let repeats = 1; ; ) {
    const elapsed = await millisecondsOf(() => run(repeats));
    if (elapsed >= enough || repeats === MAX_REPEATS) return elapsed / repeats;
    repeats = Math.min(Math.round(repeats * growth(elapsed, enough)), MAX_REPEATS);
  }
}

/**
 * The operations in a millisecond of each of some launches.
 * @param {Gpu} gpu
 * @param {Launch[]} launches
 * @param {AbortSignal} [signal]
 */
export async function race(gpu, launches, signal) {
  for (const launch of launches) gpu.submit([{ ...launch, groups: 1 }]); // Some drivers finish compiling only now.
  await gpu.settled();
  for (let enough = await enoughFor(gpu); ; ) {
    const speeds = await speedsOf(gpu, launches, enough, signal);
    const now = await enoughFor(gpu); // Answers come later in a tab that has been hidden meanwhile.
    if (now < 4 * enough) return speeds;
    enough = now;
  }
}

/**
 * @param {Gpu} gpu
 * @param {Launch[]} launches
 * @param {number} enough
 * @param {AbortSignal} [signal]
 */
async function speedsOf(gpu, launches, enough, signal) {
  /** @type {{ launch: Launch, groups: number, speed: number }[]} */
  const results = [];
  const fastest = () => Math.max(0, ...results.map(({ speed }) => speed));
  for (const launch of launches) results.push(await grow(gpu, launch, enough, launch.cost / fastest(), signal));
  for (const margin of MARGINS) {
    const close = results.filter(({ speed }) => speed * margin >= fastest());
    for (const result of close.length > 1 ? close : []) {
      result.speed = Math.max(result.speed, (await trial(gpu, result.launch, result.groups, signal)).speed);
    }
  }
  return results.map(({ speed }) => speed);
}

/**
 * Tries more and more of a launch, until that is long enough to time, and fills the GPU.
 * @param {Gpu} gpu
 * @param {Launch} launch
 * @param {number} enough
 * @param {number} record The milliseconds in which another does all of it. One that needs more for a part has lost.
 * @param {AbortSignal} [signal]
 */
async function grow(gpu, launch, enough, record, signal) {
  const most = MAX_REPEATS * launch.groups;
  let groups = Math.ceil(launch.groups * Math.min(1, FIRST_COST / launch.cost));
  for (let before = 0; ; ) {
    const { speed, elapsed } = await trial(gpu, launch, groups, signal);
    const isFilling =
      groups < launch.groups && speed > 1.5 * before && elapsed < Math.min(record, LONGEST_MILLISECONDS);
    if ((elapsed >= enough && !isFilling) || groups === most) return { launch, groups, speed: Math.max(speed, before) };
    groups = Math.min(Math.floor(groups * growth(elapsed, enough)), most);
    if (groups > launch.groups) groups -= groups % launch.groups;
    before = speed;
  }
}

/**
 * @param {Gpu} gpu
 * @param {Launch} launch
 * @param {number} groups Some of its workgroups, or all of them several times.
 * @param {AbortSignal} [signal]
 */
async function trial(gpu, launch, groups, signal) {
  signal?.throwIfAborted();
  const elapsed = await millisecondsOf(() => {
    gpu.submit(groups < launch.groups ? [{ ...launch, groups }] : Array(groups / launch.groups).fill(launch));
    return gpu.settled();
  });
  return { elapsed, speed: (launch.cost * groups) / launch.groups / elapsed };
}
