/** @import { ErrorCode } from "../latentsmith.js" */

export class LatentsmithError extends Error {
  /**
   * @param {ErrorCode} code
   * @param {string} message What was wrong, and what to try.
   * @param {ErrorOptions} [options]
   */
  constructor(code, message, options) {
    super(message, options);
    this.name = "LatentsmithError";
    this.code = code;
  }
}

/**
 * @param {unknown} condition
 * @param {string} message
 * @returns {asserts condition}
 */
export function requireInput(condition, message) {
  if (!condition) throw new LatentsmithError("input", message);
}

/**
 * @param {unknown} error
 * @param {ErrorCode} code
 */
export const hasCode = (error, code) => error instanceof LatentsmithError && error.code === code;

/** @param {string} fault A sentence. */
export function noStorage(fault) {
  const need = "To fit in this device's memory, the model must keep its weights there.";
  const advice = "Free some space, leave private browsing, or use another device.";
  return new LatentsmithError("storage", `${fault} ${need} ${advice}`);
}
