// A program's dispatches, bound to a session's buffers.

/** @import { Dispatch } from "./types.js" */

/**
 * @typedef {object} Assignment A dispatch in one of its variants.
 * @property {Dispatch} dispatch
 * @property {number} variant
 * @property {GPUComputePipeline} pipeline
 * @property {number} [speed] Of its kernel, in operations a millisecond, if that was measured.
 *
 * @typedef {object} Run Some of an assignment's workgroups.
 * @property {number} first
 * @property {number} groups
 * @property {number} cost
 * @property {number} [skipped] How many after `first` are left out, when it is itself made in several runs.
 *
 * @typedef {Assignment & Run & { bindings: GPUBindGroup, job: { buffer: GPUBuffer, offset: number } }} Launch
 */

const MAX_GROUPS = 65_535; // WebGPU's default limit.
const JOB_WORDS = 128; // Holds the largest `Job`, and is a multiple of the alignment that uniforms need.

/** All that launching takes but the buffers, so it outlasts them. */
export class LaunchPlan {
  /** @param {Assignment[]} assignments */
  constructor(assignments) {
    this.runs = assignments.flatMap(runsOf);
    this.jobs = new Uint32Array(this.runs.length * JOB_WORDS);
    for (const [index, { dispatch, first }] of this.runs.entries())
      this.jobs.set(dispatch.job.with(0, first), index * JOB_WORDS);
    const pipelines = new Set(assignments.map((assignment) => assignment.pipeline));
    this.layouts = new Map(Array.from(pipelines, (pipeline) => [pipeline, pipeline.getBindGroupLayout(0)]));
  }

  /**
   * @param {GPUDevice} device
   * @param {GPUBuffer} uniform With room for `jobs`.
   * @param {GPUBuffer[]} buffers The slots, and then the banks.
   * @returns {Launch[]}
   */
  bind(device, uniform, buffers) {
    device.queue.writeBuffer(uniform, 0, this.jobs);
    return this.runs.map((run, index) => {
      const job = { buffer: uniform, offset: 4 * index * JOB_WORDS, size: 4 * JOB_WORDS };
      const resources = [job, ...run.dispatch.bindings.map((number) => ({ buffer: buffers[number] }))];
      const entries = resources.map((resource, binding) => ({ binding, resource }));
      const layout = /** @type {GPUBindGroupLayout} */ (this.layouts.get(run.pipeline));
      return { ...run, job, bindings: device.createBindGroup({ layout, entries }) };
    });
  }
}

/**
 * An assignment that is too wide for one launch, as several.
 * @param {Assignment} assignment
 */
function runsOf(assignment) {
  const total = assignment.dispatch.groups[assignment.variant];
  const length = Math.ceil(total / Math.ceil(total / MAX_GROUPS));
  return Array.from({ length: Math.ceil(total / length) }, (_, index) => {
    const groups = Math.min(length, total - index * length);
    return { ...assignment, first: index * length, groups, cost: (assignment.dispatch.cost * groups) / total };
  });
}
