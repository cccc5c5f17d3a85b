"""Chats with `covey run` on a pseudo-terminal. Arguments: the binary, and a model that rambles."""

import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pexpect

UP, LEFT, DIM = "\x1b[A", "\x1b[D", "\x1b[2m"

# The line editor turns bracketed paste on once it has the terminal.
PROMPT = "\x1b[?2004h"


def start(data: str, *flags: str, **variables: str) -> "pexpect.spawn[str]":
    covey, model = sys.argv[1:]
    arguments = ["run", model, "--data-dir", data, "--threads", "1", "--temperature", "0", *flags]
    environment = {"PATH": os.environ["PATH"], "HOME": data, "TERM": "xterm", **variables}
    chat = pexpect.spawn(covey, arguments, env=environment, encoding="utf-8", timeout=60)
    chat.expect_exact(PROMPT)
    return chat


def end(chat: "pexpect.spawn[str]") -> None:
    chat.expect_exact(PROMPT)
    chat.sendeof()
    chat.expect(pexpect.EOF)
    assert chat.wait() == 0


def main() -> None:
    with TemporaryDirectory() as data:
        chat = start(data)
        chat.send(f"Helo{LEFT}l\r")
        chat.expect(r"\r\n[\s\S]{20}")
        chat.sendintr()
        chat.expect_exact(f"{DIM}Stopped.")
        chat.expect_exact(PROMPT)
        chat.send(" /hlep\r")
        chat.expect_exact("No such command")
        chat.expect_exact(PROMPT)
        chat.send(" /help\r")
        chat.expect_exact("/clear")
        end(chat)

        chat = start(data, "--max-tokens", "4", NO_COLOR="1")
        chat.send(f"{UP} again\r")
        chat.expect(r"4 tokens, [\d.]+ a second")
        assert DIM not in str(chat.before)
        end(chat)
        assert Path(data, "history").read_text().splitlines()[1:] == ["Hello", "Hello again"]


if __name__ == "__main__":
    main()
