// Formats numbers and names in the same way as the `covey` command.

/** The number of colours that `base.css` has for nodes. */
const NODE_COLOURS = 8;

/**
 * Formats a rate or a time to at least three significant digits.
 * @param {number} value
 */
export function figure(value) {
  return value.toFixed(value >= 100 || value === 0 ? 0 : value >= 10 ? 1 : 2);
}

/** @param {number} count */
export function bytes(count) {
  const power = Math.min(Math.floor(Math.log2(Math.max(count, 1)) / 10), 4);
  const unit = ["B", "KiB", "MiB", "GiB", "TiB"][power];
  return `${(count / 1024 ** power).toFixed(power ? 1 : 0)}\u00a0${unit}`;
}

/** @param {number} share */
export function percent(share) {
  return `${Math.round(100 * share)}%`;
}

/**
 * @param {number} count
 * @param {string} noun In the singular.
 */
export function plural(count, noun) {
  return `${count.toLocaleString("en")}\u00a0${noun}${count === 1 ? "" : "s"}`;
}

/** @param {Stage} stage */
export function layers({ layers: [first, end] }) {
  return end - first === 1 ? `layer\u00a0${first}` : `layers\u00a0${first}–${end - 1}`;
}

/**
 * Names a device: `desk` for the CPU of the node `desk`, and `desk/gpu` for a GPU.
 * @param {Rank | ExpertHolder} part
 */
export function place({ node, device }) {
  return device === "cpu" ? node : `${node}/gpu`;
}

/** @param {...(string | false | null | undefined)} parts */
export function joinFacts(...parts) {
  return parts.filter(Boolean).join(" · ");
}

/** @param {unknown} error */
export function sentence(error) {
  const text = error instanceof Error ? error.message : String(error);
  return text.charAt(0).toUpperCase() + text.slice(1) + (/[.?]$/.test(text) ? "" : ".");
}

/** @type {Map<string, number>} */
const colours = new Map();

/**
 * The variable that gives an element a node's colour, which is the same in every panel.
 * @param {string} node
 */
export function tint(node) {
  if (!colours.has(node)) colours.set(node, colours.size % NODE_COLOURS);
  return { "--tint": `var(--node-${colours.get(node)})` };
}
