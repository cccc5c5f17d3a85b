// Loads and unloads models.

import { becomeAdmin } from "./access.js";
import { messages, post } from "./api.js";
import { find, formValues, show } from "./dom.js";
import { sentence } from "./format.js";

const form = find("load", HTMLFormElement);
const progress = find("load-progress", HTMLElement);
const problem = find("load-problem", HTMLElement);

/**
 * @param {string} doing
 * @param {() => Promise<string>} work Resolves to what was done.
 */
async function change(doing, work) {
  show(problem);
  if (!(await becomeAdmin())) return;
  show(progress, doing);
  try {
    show(progress, await work());
  } catch (error) {
    show(progress);
    show(problem, sentence(error));
  }
}

/** @param {object} request */
async function load(request) {
  for await (const { model } of messages(await post("cluster/load", request))) {
    if (!model) continue;
    form.reset();
    return `Loaded ${model.name}.`;
  }
  throw new Error("the node stopped before the model was ready");
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  const request = formValues(form);
  change(`Loading ${request.source}…`, () => load(request));
});

find("models", HTMLElement).addEventListener("click", ({ target }) => {
  const name = target instanceof HTMLElement && target.dataset.unload;
  if (!name || !confirm(`Unload ${name}? Its requests will fail, and its files will stay.`)) return;
  change(`Unloading ${name}…`, async () => {
    await post("cluster/unload", { name });
    return `Unloaded ${name}.`;
  });
});
