"""The manual's pages, and following one as a reader does."""

import os
import re
import subprocess
from contextlib import ExitStack
from pathlib import Path

from common import REPOSITORY
from shell import serving

PAGES = [REPOSITORY / "README.md", REPOSITORY / "CONTRIBUTING.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
_BLOCK = re.compile(r'^```(\w*)(?: title="(.*?)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)


def blocks(page):
    """Each one's language, the name of the file that it is to be saved as, and its text."""
    return _BLOCK.findall(page.read_text())


def commands(text):
    return [re.sub(r"\s+# .*", "", line) for line in text.replace("\\\n", "").splitlines() if line.strip()]


def shown_commands(page):
    return [command for language, _, text in blocks(page) if language == "sh" for command in commands(text)]


def save_files(page, folder):
    for _, file, text in blocks(page):
        if file:
            (folder / file).write_text(text)


def follow(page, shell, leave_out=(), placeholders=None):
    """Saves its files and runs its commands, in order. Gives what each printed."""
    save_files(page, shell.folder)
    printed = {}
    with ExitStack() as left_running:
        for command in shown_commands(page):
            if command == "filterloop up":
                left_running.enter_context(serving(shell))
            elif command not in leave_out:
                filled_in = re.sub(r"\b[A-Z_]+\b", lambda word: (placeholders or {}).get(word[0], word[0]), command)
                printed[command] = typed(filled_in, shell)
    return printed


def typed(command, shell):
    environment = shell.environment | {"PATH": f"{Path(shell.python).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(
        command, shell=True, cwd=shell.folder, env=environment, input="", capture_output=True, text=True, timeout=3600
    )
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout + done.stderr
