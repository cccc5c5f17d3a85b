// A conversation with the chosen model, through the same route that any client uses.

import { messages, post } from "./api.js";
import { find, formValues, html, show } from "./dom.js";
import { figure, joinFacts, percent, plural, sentence } from "./format.js";

/** The log follows an answer unless the reader has scrolled further up than this. */
const FOLLOW_PX = 48;

const form = find("say", HTMLFormElement);
const input = find("message", HTMLTextAreaElement);
const log = find("log", HTMLElement);
const send = find("send", HTMLButtonElement);
const stop = find("stop", HTMLButtonElement);

/** @type {{ role: string, content: string }[]} */
let conversation = [];
/** @type {string | undefined} */
let modelName;
/** @type {AbortController | null} */
let running = null;

/** @param {Model | undefined} model */
export function chatWith(model) {
  modelName = model?.name;
  send.disabled = !model;
  const hint = model ? `Ask ${model.name} something.` : "Load a model to chat with it.";
  if (log.dataset.hint !== hint) log.dataset.hint = hint;
}

/** One answer in the log. Text is appended, so a long one costs no more at its end. */
class Answer {
  text = new Text();
  reasoning = new Text();
  thoughts = html(
    "details",
    { hidden: "", open: "" },
    html("summary", {}, "Reasoning"),
    html("p", {}, this.reasoning),
  );
  figures = html("p.quiet.figures");
  element = html("div.answer", {}, this.thoughts, html("p.text", {}, this.text), this.figures);

  /** @param {ChatChunk["choices"][0]["delta"]} delta */
  add({ content, reasoning_content }) {
    if (content && !this.text.length) this.thoughts.removeAttribute("open");
    if (reasoning_content) this.thoughts.hidden = false;
    this.reasoning.appendData(reasoning_content ?? "");
    this.text.appendData(content ?? "");
  }
}

/**
 * Streams the reply into `answer`, and resolves to a line of its token counts and speeds.
 * @param {object} request
 * @param {Answer} answer
 * @param {AbortSignal} signal
 */
async function stream(request, answer, signal) {
  const sentMs = performance.now();
  let firstMs = 0;
  let reason = "";
  /** @type {AsyncIterable<ChatChunk>} */
  const chunks = messages(await post("v1/chat/completions", { ...request, stream: true }, signal));
  for await (const { choices, timings } of chunks) {
    for (const { delta, finish_reason } of choices) {
      if (delta.content || delta.reasoning_content) firstMs ||= performance.now() - sentMs;
      reason = finish_reason ?? reason;
      follow(() => answer.add(delta));
    }
    if (timings)
      return joinFacts(
        describe(timings, firstMs),
        reason === "length" && "reached the token limit",
      );
  }
  throw new Error("the stream ended before the answer was complete");
}

/**
 * @param {Timings} timings
 * @param {number} firstMs
 */
function describe({ predicted_n, predicted_ms, cache_n, draft_n, draft_n_accepted }, firstMs) {
  const speed = (1000 * (predicted_n - 1)) / predicted_ms;
  return joinFacts(
    plural(predicted_n, "token"),
    speed > 0 && Number.isFinite(speed) && `${figure(speed)}\u00a0a\u00a0second`,
    firstMs > 0 && `first\u00a0in\u00a0${figure(firstMs)}\u00a0ms`,
    cache_n > 0 && `${cache_n}\u00a0cached`,
    draft_n > 0 && `${percent(draft_n_accepted / draft_n)}\u00a0of\u00a0drafts\u00a0accepted`,
  );
}

let isScrollDue = false;

/**
 * Makes a change, and keeps the log's end in view. Layout is read once a frame, not once a token.
 * @param {() => void} change
 */
function follow(change) {
  if (!isScrollDue) {
    isScrollDue = true;
    const wasAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < FOLLOW_PX;
    requestAnimationFrame(() => {
      isScrollDue = false;
      if (wasAtEnd) log.scrollTop = log.scrollHeight;
    });
  }
  change();
}

/** @param {AbortController | null} controller */
function setRunning(controller) {
  const hadFocus = document.activeElement === send || document.activeElement === stop;
  running = controller;
  send.hidden = controller !== null;
  stop.hidden = controller === null;
  log.ariaBusy = String(controller !== null);
  if (hadFocus) (controller ? stop : send).focus();
}

/** Sends the typed message. If no answer comes, the message goes back into the input box. */
async function takeTurn() {
  const { text, system, ...settings } = formValues(form);
  if (running || !modelName || !text) return;
  const controller = new AbortController();
  const answer = new Answer();
  const turns = conversation;
  const question = { role: "user", content: String(text) };
  const opening = system ? [{ role: "system", content: system }] : [];
  const request = { ...settings, model: modelName, messages: [...opening, ...turns, question] };
  input.value = "";
  log.append(html("p.question", {}, question.content), answer.element);
  log.scrollTop = log.scrollHeight;
  setRunning(controller);
  const remark = await stream(request, answer, controller.signal).catch((error) => {
    return controller.signal.aborted ? "Stopped." : html("span.problem", {}, sentence(error));
  });
  follow(() => show(answer.figures, remark));
  if (answer.text.length) turns.push(question, { role: "assistant", content: answer.text.data });
  else input.value ||= question.content;
  setRunning(null);
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  takeTurn();
});
input.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  form.requestSubmit();
});
find("chat", HTMLElement).addEventListener("keydown", ({ key }) => {
  if (key === "Escape") running?.abort();
});
stop.addEventListener("click", () => running?.abort());
find("clear", HTMLButtonElement).addEventListener("click", () => {
  running?.abort();
  conversation = [];
  show(log);
  input.focus();
});
