// Signing in. Any key shows the cluster and chats, and only the admin token changes it.

import { ApiError, get, storedKey, storeKey } from "./api.js";
import { find, formValues, show } from "./dom.js";
import { sentence } from "./format.js";

const button = find("access", HTMLButtonElement);
const dialog = find("sign-in", HTMLDialogElement);
const problem = find("sign-in-problem", HTMLElement);
const form = find("sign-in-form", HTMLFormElement);

let needsAdmin = true;

/**
 * Resolves to whether the key is the admin token. It throws if the node rejects the key.
 * @param {string} key
 * @returns {Promise<boolean>}
 */
async function isAdmin(key) {
  return (await get("cluster/access", key)).admin;
}

/**
 * Shows the sign-in dialog, and resolves to whether the user signed in.
 * @param {string} why
 * @param {boolean} asAdmin
 * @returns {Promise<boolean>}
 */
function ask(why, asAdmin) {
  needsAdmin = asAdmin;
  show(find("sign-in-why", HTMLElement), why);
  show(problem);
  form.reset();
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "done"), { once: true });
  });
}

/** Asks for an API key, after the node has answered 401. */
export function askForKey() {
  storeKey("");
  label();
  return ask("This node needs one of its API keys, or the admin token.", false);
}

/** Resolves to whether the user may change the cluster, after asking if need be. */
export async function becomeAdmin() {
  if (await isAdmin(storedKey()).catch(() => false)) return true;
  return ask("Loading and unloading models needs the admin token.", true);
}

function label() {
  show(button, storedKey() ? "Sign out" : "Sign in");
}

/** @param {SubmitEvent} event */
async function submit(event) {
  event.preventDefault();
  const key = String(formValues(form).key ?? "");
  try {
    if (!(await isAdmin(key)) && needsAdmin) throw new Error("that is not the admin token");
    storeKey(key);
    label();
    dialog.close("done");
  } catch (error) {
    // A header cannot carry some characters, and then no request is made.
    const isWrong =
      error instanceof TypeError || (error instanceof ApiError && error.status === 401);
    show(problem, sentence(isWrong ? "that key is wrong" : error));
  }
}

form.addEventListener("submit", submit);
find("sign-in-cancel", HTMLButtonElement).addEventListener("click", () => dialog.close());
button.addEventListener("click", async () => {
  if (storedKey()) {
    storeKey("");
    location.reload();
    return;
  }
  const takesKeys = await isAdmin("").catch((error) => error instanceof ApiError);
  await (takesKeys ? askForKey() : becomeAdmin());
});
label();
