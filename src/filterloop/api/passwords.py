"""The password of the servers that we start, and the files through which their owner's commands get it."""

import glob
import os
import secrets
import stat
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filterloop.errors import BadInput
from filterloop.files import replacing
from filterloop.launch.servers.services import SERVER_PASSWORD
from filterloop.store.home import Home

_PREFECT_SETTINGS = Path("prefect.toml")
_OUR_SETTINGS = "# Written by `filterloop up`, which removes it when it stops.\n"


def new_password() -> str:
    """Return USER:PASSWORD, the form that both servers ask for."""
    return f"filterloop:{secrets.token_hex(24)}"


def password_file(home: Home) -> Path:
    return home.subfolder("prefect") / "password"


def saved_password(home: Home) -> str | None:
    """A file that another user could have read or written counts as none."""
    with suppress(OSError), password_file(home).open(encoding="utf-8") as file:
        if _is_private(found := os.fstat(file.fileno())) and found.st_uid == os.geteuid():
            return file.read().strip() or None
    return None


def generate_unless_given(home: Home) -> str | None:
    """Return the password for `up`, or None if the user has set one. It is kept, so a browser stays signed in."""
    if os.environ.get(SERVER_PASSWORD):
        # Otherwise `run` would offer the server a password that no longer holds.
        password_file(home).unlink(missing_ok=True)
        return None
    password = saved_password(home) or new_password()
    # The default store lies in the user's project, where `git add .` would publish it.
    with suppress(FileExistsError), password_file(home).with_name(".gitignore").open("x", encoding="utf-8") as rules:
        rules.write("*\n")
    if not _write_privately(password_file(home), f"{password}\n"):
        raise BadInput(
            f"The file system of {home.folder} lets other users read every file, so it cannot keep a password. "
            f"Set {SERVER_PASSWORD} to a USER:PASSWORD of your own, or FILTERLOOP_HOME to a folder elsewhere."
        )
    return password


@contextmanager
def pointing_prefect_at(api_url: str, password: str | None) -> Iterator[bool]:
    """Let `prefect` commands in this folder find the server. A prefect.toml of the user's is left alone."""
    is_ours = has_our_prefect_settings() if _PREFECT_SETTINGS.exists() else os.access(".", os.W_OK)
    text = f'{_OUR_SETTINGS}[api]\nurl = "{api_url}"\n'
    if is_ours and password:
        _keep_out_of_git(_PREFECT_SETTINGS)
        is_ours = _write_privately(_PREFECT_SETTINGS, f'{text}auth_string = "{password}"\n')
    elif is_ours:
        with replacing(_PREFECT_SETTINGS) as temporary:
            temporary.write_text(text, encoding="utf-8")
    try:
        yield is_ours
    finally:
        if is_ours:
            _PREFECT_SETTINGS.unlink(missing_ok=True)


def has_our_prefect_settings() -> bool:
    with suppress(OSError):
        return _PREFECT_SETTINGS.read_bytes().startswith(_OUR_SETTINGS.encode())
    return False


def _keep_out_of_git(file: Path) -> None:
    """The rule goes into this clone's own list, so that no file of the project changes."""
    with suppress(OSError, subprocess.CalledProcessError):  # There is no git, or no repository.
        asked = ["git", "rev-parse", "--git-path", "info/exclude", "--show-prefix"]
        found, prefix = subprocess.check_output(asked, text=True, stderr=subprocess.DEVNULL).split("\n")[:2]
        if subprocess.call(["git", "check-ignore", "--quiet", file]):
            Path(found).parent.mkdir(exist_ok=True)
            with Path(found).open("a", encoding="utf-8") as rules:
                rules.write(f"\n/{glob.escape(prefix)}{file}\n")


def _write_privately(path: Path, text: str) -> bool:
    """Return False, and leave no file, where the file system ignores permissions."""
    with replacing(path) as temporary:
        temporary.touch(mode=0o600, exist_ok=False)
        if is_private := _is_private(temporary.stat()):
            temporary.write_text(text, encoding="utf-8")
    if not is_private:
        path.unlink()
    return is_private


def _is_private(file: os.stat_result) -> bool:
    return not file.st_mode & (stat.S_IRWXG | stat.S_IRWXO)
