// Cuts work into submissions of about a tenth of a second, by the speed that is measured as they run.
// Windows resets a GPU that is busy for two seconds, and a page stutters long before that.

/** @import { Launch } from "./launches.js" */

const TARGET_MILLISECONDS = 100;
const LATE_MILLISECONDS = 250; // Up to this, a submission may only have waited for a browser's timer.
const FULL_GROUPS = 256; // A launch of fewer leaves much of a large GPU idle, and takes as long as one that fills it.
// So a run of a launch has this many workgroups at least, unless they are more than a sixth of a second on a phone.
const FEWEST_GROUPS = 16;
const PHONE_COST = 2 ** 34;
const FIRST_BUDGET = 1e9;

export class Pace {
  /** Operations in a submission. */
  #budget = FIRST_BUDGET;

  /** @param {boolean} isEmulated */
  constructor(isEmulated) {
    this.isEmulated = isEmulated;
  }

  /** For kernels that may be far slower than those so far. */
  restart() {
    this.#budget = FIRST_BUDGET;
  }

  /**
   * The operations that a large GPU could do while it runs this.
   * @param {number} cost
   * @param {number} groups
   */
  loadOf(cost, groups) {
    return this.isEmulated ? cost : cost * Math.max(1, FULL_GROUPS / groups);
  }

  /**
   * Each is several launches, or one run of the workgroups of a launch that is too long.
   * @param {Launch[]} launches
   * @returns {Generator<Launch[]>}
   */
  *submissions(launches) {
    /** @type {Launch[]} */
    let batch = [];
    let load = 0;
    for (const launch of launches) {
      const share = Math.max(this.loadOf(launch.cost, launch.groups) / this.#budget, launch.cost / this.#most(launch));
      if (batch.length && load + share > 1) {
        yield batch;
        [batch, load] = [[], 0];
      }
      if (launch.cost > this.#most(launch)) {
        yield* this.#runs(launch);
      } else {
        batch.push(launch);
        load += share;
      }
    }
    if (batch.length) yield batch;
  }

  /**
   * A small submission says little of the speed, since most of its time is spent waiting to be told of it.
   * @param {number} cost
   * @param {number} milliseconds
   */
  measured(cost, milliseconds) {
    const affordable = (cost * TARGET_MILLISECONDS) / Math.max(milliseconds, 1);
    if (affordable > this.#budget) this.#budget = Math.min(affordable, 2 * this.#budget);
    else if (milliseconds > LATE_MILLISECONDS) this.#budget = Math.max(affordable, this.#budget / 4);
  }

  /** @param {Launch} launch Its kernel may be known to be slower than the others. */
  #most({ speed = Infinity }) {
    return Math.min(this.#budget, speed * TARGET_MILLISECONDS);
  }

  /** @param {Launch} launch */
  *#runs(launch) {
    const each = launch.cost / launch.groups;
    const fewest = this.isEmulated ? 1 : Math.max(1, Math.min(FEWEST_GROUPS, PHONE_COST / each));
    for (let skipped = 0; skipped < launch.groups; ) {
      const left = launch.groups - skipped;
      const groups = Math.ceil(left / Math.ceil(left / Math.floor(Math.max(fewest, this.#most(launch) / each))));
      yield [{ ...launch, skipped, groups, cost: each * groups }];
      skipped += groups;
    }
  }
}
