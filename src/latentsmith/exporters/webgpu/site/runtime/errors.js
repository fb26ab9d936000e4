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
