// A shader's text: its files joined, and the features that it asks for.

// WGSL takes these only before the first declaration.
const DIRECTIVES = /^(?:enable|requires|diagnostic)\b[^;]*;/gm;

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
 * What the sources enable or require, and the device does not have.
 * @param {string[]} sources
 * @param {GPUDevice} device
 */
export function lacking(sources, device) {
  return (sources.join("\n").match(DIRECTIVES) ?? []).flatMap((directive) => {
    const [word, ...names] = directive.match(/\w+/g) ?? [];
    if (word === "enable") return names.map((name) => FEATURES[name] ?? name).filter((f) => !device.features.has(f));
    return word === "requires" ? names.filter((name) => !navigator.gpu.wgslLanguageFeatures.has(name)) : [];
  });
}
