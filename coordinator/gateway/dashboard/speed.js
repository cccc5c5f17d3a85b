// Turns each model's running sums into speeds, and into the parts of a token's time.

/** How many past statuses a model's speeds are kept for. */
export const SAMPLES = 60;

/** The parts of a step are averaged over this many statuses in which it decoded. */
const RECENT = 5;

/**
 * @typedef {object} History
 * @property {number} atMs When the last status came.
 * @property {number[]} speeds Tokens a second from each status to the next, oldest first.
 * @property {Work[]} works The current plan's sums at the last few statuses that changed them.
 * @property {string} plan
 */

/** @type {Map<string, History>} */
let histories = new Map();

/**
 * @param {Model[]} models
 * @param {number} atMs
 */
export function record(models, atMs) {
  histories = new Map(models.map((model) => [model.name, extend(model, atMs)]));
}

/**
 * @param {Model} model
 * @param {number} atMs
 * @returns {History}
 */
function extend({ name, stages, work }, atMs) {
  const plan = JSON.stringify(stages.map(({ ranks, layers }) => [ranks, layers]));
  const old = histories.get(name);
  const last = old?.works.at(-1);
  // A new plan's sums begin at 0.
  if (!old || !last || !work || plan !== old.plan || work.output_tokens < last.output_tokens) {
    const speeds = [...(old?.speeds ?? []), 0].slice(-SAMPLES);
    return { atMs, plan, speeds, works: work ? [work] : [] };
  }
  const speed = (1000 * (work.output_tokens - last.output_tokens)) / (atMs - old.atMs);
  const earlier = work.decode_steps > last.decode_steps ? old.works : old.works.slice(0, -1);
  const works = [...earlier.slice(-RECENT), work];
  return { atMs, plan, speeds: [...old.speeds, speed].slice(-SAMPLES), works };
}

/** @param {Model} model */
export function speeds(model) {
  return histories.get(model.name)?.speeds ?? [];
}

/**
 * Gives the mean times of the recent decode steps, in milliseconds, if there have been any.
 * @param {Model} model
 */
export function stepTimes({ name, work }) {
  if (!work?.decode_steps) return null;
  const works = histories.get(name)?.works ?? [];
  const since = works.length > 1 ? works[0] : undefined;
  const steps = work.decode_steps - (since?.decode_steps ?? 0);
  /** @param {(work: Work) => number | undefined} part */
  const mean = (part) => ((part(work) ?? 0) - ((since && part(since)) ?? 0)) / steps / 1000;
  return {
    compute: work.compute_us.map((_, stage) => mean((sums) => sums.compute_us[stage])),
    gather: mean((sums) => sums.gather_us.reduce((sum, us) => sum + us, 0)),
    transfer: mean((sums) => sums.transfer_us),
    expertTransfer: mean((sums) => sums.expert_transfer_us),
    queue: mean((sums) => sums.queued_us),
  };
}
