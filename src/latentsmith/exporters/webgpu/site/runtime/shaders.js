// A shader's text: its files joined, the features that it asks for, and the buffers that it declares.

/** @typedef {{ componentType: string, resultComponentType: string, M: number, N: number, K: number }} MatrixConfig */

// WGSL takes these only before the first declaration.
const DIRECTIVES = /^(?:enable|requires|diagnostic)\b[^;]*;/gm;
const BINDINGS = /var<storage, \w+> (\w+): array<(\w+)>/g;

/** The optional features that a kernel may enable, by the names that WGSL gives them. */
export const FEATURES = /** @type {Record<string, GPUFeatureName>} */ ({
  f16: "shader-f16",
  subgroups: "subgroups",
  chromium_experimental_subgroup_matrix: /** @type {string} */ ("chromium-experimental-subgroup-matrix"),
});

/** @param {string[]} sources */
export function join(sources) {
  const text = sources.join("\n");
  return [...new Set(text.match(DIRECTIVES)), text.replace(DIRECTIVES, "")].join("\n");
}

/**
 * The names in a source's directives of one sort.
 * @param {string} source
 * @param {"enable" | "requires"} sort
 */
export function named(source, sort) {
  const directives = (source.match(DIRECTIVES) ?? []).filter((directive) => directive.startsWith(sort));
  return directives.flatMap((directive) => directive.match(/\w+/g)?.slice(1) ?? []);
}

/** @param {string} source */
export const hasMatrices = (source) => named(source, "enable").includes("chromium_experimental_subgroup_matrix");

/**
 * Whether the device has all that a source enables and requires.
 * @param {GPUDevice} device
 * @param {string} source
 */
export const supports = (device, source) =>
  named(source, "enable").every((name) => device.features.has(FEATURES[name])) &&
  named(source, "requires").every((name) => navigator.gpu.wgslLanguageFeatures.has(name));

/**
 * The buffers of a shader's generated code, in the order of a dispatch's `bindings`.
 * An operand is read by the kernel itself, and the rest by the work that was fused into it.
 * @param {string} code
 */
export function bindingsOf(code) {
  return Array.from(code.matchAll(BINDINGS), ([, name, element]) => {
    const type = code.match(`alias ${element} = (\\w+);`)?.[1] ?? element;
    return { isOperand: !/^(input\d+|output)$/.test(name) && type !== "vec4u", isHalf: /^(f16|vec4h)$/.test(type) };
  });
}

/**
 * What a kernel with subgroup matrices is told of them: the largest shape that sums in float32, if there is one.
 * @param {MatrixConfig[]} configs
 * @param {boolean} takesHalves Whether the factors may be float16.
 */
export function matrixConstants(configs, takesHalves) {
  const [best] = configs
    .filter(({ componentType, resultComponentType: sum }) => sum === "f32" && (takesHalves || componentType === "f32"))
    .filter(({ M, N, K }) => [M, N, K].every((side) => side === 8 || side === 16))
    .sort((first, second) => second.M * second.N * second.K - first.M * first.N * first.K);
  if (!best) return undefined;
  const { componentType, M, N, K } = best;
  const sides = `const MATRIX_M = ${M}u; const MATRIX_N = ${N}u; const MATRIX_K = ${K}u;`;
  return `${componentType === "f16" ? "enable f16;\n" : ""}alias Factor = ${componentType}; ${sides}`;
}
