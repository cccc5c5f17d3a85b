// Each node's state, devices and memory, and what it holds.

import { find, html, show } from "./dom.js";
import { bytes, joinFacts, layers, percent, plural, tint } from "./format.js";

const list = find("nodes", HTMLElement);

/** @param {Status} status */
export function drawNodes(status) {
  show(list, ...status.nodes.map((node) => entry(node, status)));
}

/**
 * Describes the parts of a model that a node holds.
 * @param {string} node
 * @param {Model} model
 */
export function describeParts(node, model) {
  /** @param {Rank | ExpertHolder} part */
  const where = ({ device }) => (device === "cpu" ? "" : " on\u00a0GPU");
  const stages = model.stages.flatMap((stage) => {
    const rank = stage.ranks.find((rank) => rank.node === node);
    if (!rank) return [];
    const share = stage.ranks.length > 1 ? `${percent(rank.share)} of ` : "";
    return [share + layers(stage) + where(rank)];
  });
  const holders = expertHolders(model).filter(
    (holder) => holder.node === node && holder.experts > 0,
  );
  return [...stages, ...holders.map((holder) => plural(holder.experts, "expert") + where(holder))];
}

/**
 * Lists each device that holds some of a model's experts, once.
 * @param {Model} model
 */
export function expertHolders({ stages, expert_workers }) {
  const own = stages.flatMap((stage) => stage.experts ?? []);
  /** @param {ExpertHolder} holder */
  const isListed = ({ node, device }) =>
    expert_workers.some((worker) => worker.node === node && worker.device === device);
  return [...own.filter((holder) => !isListed(holder)), ...expert_workers];
}

/** @param {Gpu} gpu */
function gpu({ name, memory_bytes, planned_bytes, detail }) {
  const state = detail
    ? `not used: ${detail}`
    : `${bytes(planned_bytes)} of ${bytes(memory_bytes)}`;
  return html("p.quiet", {}, joinFacts(name, state));
}

/**
 * @param {ClusterNode} node
 * @param {Status} status
 */
function entry(node, { coordinator, models }) {
  const { name, state, memory_bytes, planned_bytes } = node;
  const held = models.flatMap((model) => {
    const parts = describeParts(name, model);
    return parts.length ? [html("p", {}, `${model.name}: ${parts.join(", ")}`)] : [];
  });
  const facts = joinFacts(
    node.threads > 0 && `${node.cpu}, ${plural(node.threads, "thread")}`,
    memory_bytes > 0 && `${bytes(planned_bytes)} of ${bytes(memory_bytes)}`,
    `v${node.version}`,
  );
  return html(
    "li",
    { ...tint(name), "data-state": state },
    html(
      "div.heading",
      {},
      html("h3", {}, name),
      name === coordinator && html("span.badge.accent", {}, "coordinator"),
      html("span.badge", { "data-state": state }, state),
    ),
    html("p.quiet", {}, facts),
    ...node.gpus.map(gpu),
    ...held,
    node.detail && html("p.quiet", {}, node.detail),
  );
}
