"""The state of a variable, a file or a listing: a digest without its secrets and ports, or None if it is absent."""

import glob
import hashlib
import os
import re
from collections.abc import Mapping
from pathlib import Path

from filterloop.privacy import secrets_in_setting

# These say where and how a process runs, and differ from job to job with no effect on a result.
_OF_THE_PROCESS = re.compile(
    r"(NCCL|TORCH_NCCL|TORCHELASTIC|GLOO|UCX|MASTER|SLURM|RAY|CUDA|OMP|MKL|PREFECT|MLFLOW|WANDB|FILTERLOOP|SSH|XDG|LD|LC)_.*"
    r"|(.*_)?(PORT|PROXY|VISIBLE_DEVICES|LOG_?LEVEL|LOGGING_LEVEL)|(LOCAL_|NODE_|GROUP_)?(RANK|WORLD_SIZE)"
    r"|PYTHON[A-Z]+|PATH|HOME|USER|LOGNAME|HOSTNAME|SHELL|SHLVL|PWD|OLDPWD|TMPDIR|TMP|TEMP|TERM|DISPLAY|COLUMNS|LINES|LANG|_",
    re.IGNORECASE,
)
_PORT_IN_ADDRESS = re.compile(r"(://[^/\s:]+|://\[[\da-f:]+\]|\blocalhost|\b\d+\.\d+\.\d+\.\d+):\d{2,5}\b")
_USER_IN_ADDRESS = re.compile(r"(?<=://)[^/@\s]*@")
_ASSIGNMENT = re.compile(r"""\b([A-Za-z][\w-]*)(["']?[ \t]*[:=][ \t]*["']?)((?:Bearer )?[^\s"',]+)""")
# Most small files are data with none of these signs, and a reward may read one for each sample.
_SIGNS_OF_ACCESS = (
    *("key", "token", "secret", "pass", "auth", "credential", "jwt", "cookie", "webhook", "bearer", "sk-", "hf_"),
    *("ghp_", "gho_", "ghs_", "github_pat_", "://", "localhost", "127.0.0.1", "port", "proxy", "nccl_"),
)
_ONE_WORD = re.compile(r"[\w.+/=-]+")
_LARGEST_SETTINGS_FILE = 8 << 10
LARGE_FILE_BYTES = 8 << 20


def is_of_the_process(variable: str) -> bool:
    return bool(_OF_THE_PROCESS.fullmatch(variable))


def variable_state(name: str, value: str | None) -> str | None:
    """A secret counts as absent, so that nothing that is derived from it is stored."""
    if value is None or is_of_the_process(name) or secrets_in_setting(name, value) == [(0, len(value))]:
        return None
    return _digest(f"{name}={_without_access(name, value)}".encode(errors="surrogateescape"))


def variable_states(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: state for name, value in environment.items() if (state := variable_state(name, value))}


def python_path(environment: Mapping[str, str]) -> list[str]:
    return [os.path.abspath(entry) for entry in environment.get("PYTHONPATH", "").split(os.pathsep) if entry]  # noqa: PTH100


def file_state(file: Path) -> str | None:
    """A large file gives its size and time, since hashing it would count towards a reward's time limit."""
    try:
        if not file.is_file():
            return None
        if (status := file.stat()).st_size >= LARGE_FILE_BYTES:
            return f"{status.st_size} bytes at {status.st_mtime_ns}"
        content = file.read_bytes()
    except OSError:
        return None
    if len(content) <= _LARGEST_SETTINGS_FILE and file.suffix != ".py":
        content = _settings_without_access(file, content.decode(errors="surrogateescape")).encode(
            errors="surrogateescape"
        )
    return _digest(content)


def listing_state(folder: Path, pattern: str) -> str | None:
    if not os.path.isdir(folder):  # noqa: PTH112 (it raises nothing)
        return None
    names = glob.glob(pattern, root_dir=folder, recursive=True)  # noqa: PTH207 (it leaves hidden files out)
    return _digest(os.fsencode("\0".join(sorted(name for name in names if "__pycache__" not in name))))


def _settings_without_access(file: Path, text: str) -> str:
    """Remove secrets and ports from a small file, such as a `.env`, a judge's settings, or a lone token."""
    if _ONE_WORD.fullmatch(word := text.strip()):
        return _without_access(re.sub(r"\W", "_", file.name.removesuffix(".txt")), word)
    if not any(map(text.lower().__contains__, _SIGNS_OF_ACCESS)):
        return text

    def assignment(found: re.Match[str]) -> str:
        name, sign, value = found.groups()
        # In data, a field such as "key" is seldom a secret. In capitals it is a variable.
        if name.isupper() and is_of_the_process(name):
            return name + sign
        return name + sign + _without_access(name, value, may_guess=name.isupper())

    return _without_access("", _ASSIGNMENT.sub(assignment, text))


def _without_access(name: str, value: str, *, may_guess: bool = True) -> str:
    """Remove secrets and ports, which say how a service is reached and not what it answers."""
    for start, end in reversed(secrets_in_setting(name, value, may_guess=may_guess)):
        value = value[:start] + value[end:]
    return _PORT_IN_ADDRESS.sub(r"\1", _USER_IN_ADDRESS.sub("", value))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
