"""Uses the dashboard of a cluster of the nodes `a`, MARKUP and `c` in Chromium, and kills `c`.

Arguments: a's URL, its key, the admin token, a mixture of experts that rambles, c's process id,
and a folder for screenshots.
"""

import json
import os
import re
import shutil
import signal
import sys
from pathlib import Path

from playwright.sync_api import Dialog, Page, expect, sync_playwright

MARKUP = "<img src=x onerror=alert(1)>"


def sign_in(page: Page, key: str) -> None:
    expect(page.get_by_label("Key or token")).to_be_focused()
    page.get_by_label("Key or token").fill(key)
    page.keyboard.press("Enter")


def a_key_shows_the_cluster(page: Page, key: str) -> None:
    sign_in(page, "wrong")
    expect(page.get_by_text("That key is wrong.")).to_be_visible()
    expect(page.locator("#nodes li")).to_have_count(0)
    sign_in(page, key)
    expect(page.locator("#nodes h3")).to_have_text([MARKUP, "a", "c"])
    expect(page.locator("#nodes").get_by_text("coordinator")).to_have_count(1)
    expect(page.locator("#links td", has_text="ms")).to_have_count(6)


def only_the_admin_loads(page: Page, key: str, token: str, model: str) -> None:
    page.get_by_text("Options").press("Enter")
    page.get_by_label("Name", exact=True).fill("m")
    page.get_by_label("Split").select_option("pipeline")
    page.get_by_label("Model to load").fill("absent.gguf")
    page.keyboard.press("Enter")
    sign_in(page, key)
    expect(page.get_by_text("That is not the admin token.")).to_be_visible()
    sign_in(page, token)
    expect(page.locator("#load-problem")).to_contain_text("no file")
    page.get_by_label("Model to load").fill(model)
    page.keyboard.press("Enter")
    expect(page.get_by_text("Loaded m.")).to_be_visible()
    expect(page.locator(".stages li")).to_have_count(3)
    page.get_by_text("Options").press("Enter")


def say(page: Page, text: str, max_tokens: str) -> None:
    page.get_by_text("Settings").press("Enter")
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Max tokens").fill(max_tokens)
    page.get_by_text("Settings").press("Enter")
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def an_answer_streams_and_stops(page: Page) -> None:
    say(page, "Go on for ever.", "")
    expect(page.locator(".answer .text")).not_to_be_empty()
    page.keyboard.press("Escape")
    expect(page.locator(".figures")).to_have_text("Stopped.")
    expect(page.locator("#tiles dl", has_text="Sequences").locator(".value")).to_have_text("0")
    page.get_by_role("button", name="New chat").press("Enter")


def an_answer_has_its_figures(page: Page) -> None:
    say(page, MARKUP, "40")
    expect(page.locator(".question").last).to_have_text(MARKUP)
    expect(page.locator("#log")).to_have_attribute("aria-busy", "false")
    expect(page.locator(".figures").last).to_have_text(re.compile(r"40\stokens · [\d.]+\sa\ssec"))
    expect(page.get_by_text("Where a token")).to_be_visible()
    expect(page.locator("#coverage")).to_contain_text("of selections go to")


def reasoning_and_markup_stay_text(page: Page) -> None:
    """A random model writes neither, so this one reply is scripted."""
    deltas = [{"reasoning_content": MARKUP}, {"content": MARKUP}]
    chunks = [
        *({"choices": [{"delta": it}]} for it in deltas),
        {"choices": [], "timings": {"predicted_n": 2}},
    ]
    body = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
    page.route("**/v1/chat/completions", lambda route: route.fulfill(body=body), times=1)
    say(page, "Think first.", "")
    expect(page.locator(".answer").last.locator("p:not(.figures)")).to_have_text([MARKUP, MARKUP])


def a_second_model_can_be_chosen(page: Page, model: str) -> None:
    page.get_by_label("Model to load").fill(model)
    page.keyboard.press("Enter")
    expect(page.locator("#models .badge[data-state=ready]")).to_have_count(2)
    for name in [Path(model).stem, "m"]:
        page.get_by_label("Model shown").select_option(name)
        expect(page.locator("#log")).to_have_attribute("data-hint", f"Ask {name} something.")


def photograph(page: Page, folder: Path) -> None:
    for shape, width in [("narrow", 360), ("wide", 1440)]:
        page.set_viewport_size({"width": width, "height": 900})
        assert page.evaluate("document.documentElement.scrollWidth") == width
        for theme in ["Dark", "Light"]:
            page.get_by_role("button", name=theme).press("Enter")
            page.evaluate("scrollTo(0, 0)")
            page.screenshot(path=folder / f"{shape}-{theme.lower()}.png", full_page=True)


def a_lost_nodes_layers_move(page: Page, process: int) -> None:
    unload = page.get_by_role("button", name="Unload m")
    unload.focus()
    os.kill(process, signal.SIGKILL)
    expect(page.locator("#nodes li[data-state=lost] h3")).to_have_text("c")
    expect(page.locator(".stages b")).to_have_count(2)
    expect(page.locator("#models .badge[data-state=ready]")).to_be_visible()
    assert sorted(page.locator(".stages b").all_inner_texts()) == [MARKUP, "a"]
    expect(unload).to_be_focused()


def a_tensor_group_shows_its_ranks(page: Page, model: str) -> None:
    page.get_by_text("Options").press("Enter")
    page.get_by_label("Name", exact=True).fill("m")
    page.get_by_label("Split").select_option("tensor")
    page.get_by_label("Model to load").fill(model)
    page.keyboard.press("Enter")
    expect(page.locator(".stages b")).to_have_text([re.compile(r"\d+% \+ .*\d+%")])
    expect(page.locator("#models .badge[data-state=ready]")).to_be_visible()
    expect(page.locator("#picture .gather")).to_have_count(1)
    expect(page.locator("#nodes").get_by_text("% of layers")).to_have_count(2)
    an_answer_has_its_figures(page)
    expect(page.get_by_text("all-gathers")).to_be_visible()


def main() -> None:
    url, key, token, model, process, folder = sys.argv[1:]
    troubles: list[str] = []

    def answer(dialog: Dialog) -> None:
        troubles.extend([] if dialog.type == "confirm" else [dialog.message])
        dialog.accept()

    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page()
        page.on("dialog", answer)
        page.on("pageerror", lambda error: troubles.append(error.message))
        page.on("console", lambda it: troubles.extend(re.findall(".*Security Policy.*", it.text)))
        page.on("request", lambda it: troubles.extend([] if it.url.startswith(url) else [it.url]))
        page.goto(url)
        a_key_shows_the_cluster(page, key)
        only_the_admin_loads(page, key, token, model)
        an_answer_streams_and_stops(page)
        an_answer_has_its_figures(page)
        reasoning_and_markup_stay_text(page)
        a_second_model_can_be_chosen(page, model)
        photograph(page, Path(folder))
        page.get_by_role("button", name=f"Unload {Path(model).stem}").press("Enter")
        expect(page.locator("#models article")).to_have_count(1)
        a_lost_nodes_layers_move(page, int(process))
        an_answer_has_its_figures(page)
        page.screenshot(path=Path(folder, "lost.png"), full_page=True)
        a_tensor_group_shows_its_ranks(page, model)
        page.screenshot(path=Path(folder, "tensor.png"), full_page=True)
        page.get_by_role("button", name="Unload m").press("Enter")
        expect(page.get_by_text("No model is loaded.")).to_be_visible()
        expect(page.locator("main img")).to_have_count(0)
    assert not troubles, troubles


if __name__ == "__main__":
    main()
