// Light or dark: the system's choice, until the user makes the other one.

import { find, show } from "./dom.js";

const KEY = "covey-theme-v1";

const button = find("theme", HTMLButtonElement);
const system = matchMedia("(prefers-color-scheme: dark)");

function systemTheme() {
  return system.matches ? "dark" : "light";
}

function otherTheme() {
  return (localStorage.getItem(KEY) ?? systemTheme()) === "dark" ? "light" : "dark";
}

function apply() {
  document.documentElement.dataset.theme = localStorage.getItem(KEY) ?? systemTheme();
  show(button, otherTheme() === "dark" ? "Dark" : "Light");
}

button.addEventListener("click", () => {
  if (otherTheme() === systemTheme()) localStorage.removeItem(KEY);
  else localStorage.setItem(KEY, otherTheme());
  apply();
});
system.addEventListener("change", apply);
apply();
