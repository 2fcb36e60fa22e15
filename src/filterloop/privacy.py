"""Keeping things private: usage reports off, ports on loopback, and secrets out of what is written."""

import ipaddress
import os
import re
import socket
import sys
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

NO_USAGE_REPORTS = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
}

_LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
LOOPBACK_ONLY = {
    "GLOO_SOCKET_IFNAME": _LOOPBACK_INTERFACE,
    "NCCL_SOCKET_IFNAME": _LOOPBACK_INTERFACE,
    "VLLM_HOST_IP": "127.0.0.1",
}

_SECRET_NAME = re.compile(
    r"(^|_)(TOKEN|SECRET|PASSWORD|PGPASSWORD|PASSWD|KEY|APIKEY|AUTH_STRING|CREDENTIALS?|JWT)(_|$)", re.IGNORECASE
)
_SHORTEST_SECRET = 8
OPTION_SECRET_PREFIX = "FILTERLOOP_SECRET_"
"""This prefix marks the variables that hold the secrets from a config's `options`."""
# Shorter values, such as the EMPTY that a local server takes for a key, are ordinary words in a log.
_SHORTEST_OPTION_SECRET = 6
# A name that ends so is a credential's, whatever the value. One such as `answer_key` or `stop_token` may not be.
_CREDENTIAL_NAME = re.compile(
    r"(^|_)(api_?key|(access|secret|private|subscription)_key|(api|access|auth|bearer|hf|hub)_token|secret"
    r"|(pg)?password|passwd|passphrase|auth|authorization|credential|jwt|cookie|webhook(_url)?)s?$"
)
_WORD = r"(?:[A-Za-z]{1,24}(?:\d{1,3}[A-Za-z]?)?|\d{1,3}[A-Za-z]?)"
# This matches a name, path, tag, phrase or number. Taken for a secret, it would stay out of the keys that need it.
_ORDINARY = re.compile(
    rf"[_./~-]*{_WORD}(?:[_./-]+{_WORD})*/?|[<\[#].*|.*\s.*|-?\d{{1,9}}(?:\.\d+)?(?:e-?\d+)?", re.DOTALL
)
_CREDENTIAL_IN_TEXT = re.compile(
    r"^(?:Bearer|Token) (\S{16,})$|\b(sk-[\w-]{20,}|(?:hf|gh[pos])_[A-Za-z0-9]{20,}|github_pat_\w{20,})"
    r"|://[^/:@\s]*:([^@\s]+)@|[?&](?:[\w-]*[_-])?(?i:(?:api)?key|token|secret|password|sig|signature)=([^&#\s]+)"
)
# A colon that no port follows starts a password, which may hold any character.
_USER_IN_ADDRESS = re.compile(r"(?<=://)(?:[^/?#:@\[]*:(?!\d+(?:[/?#]|$)).*|[^/?#]*)@")
_PASSWORD_IN_ADDRESS = re.compile(r"(://[^/:@\s]*:)[^/@\s]+@")
_PASSWORD_IN_SETTING = re.compile(r"^[\w+]+://[^/:@]*:(.+)@|^[\w+]+://.*[?&]password=([^&]+)")


def turn_off_usage_reports() -> None:
    """Call this before importing the libraries. A variable that the user has set is left alone."""
    for name, value in NO_USAGE_REPORTS.items():
        os.environ.setdefault(name, value)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_secret(name: str, value: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and not Path(value).is_absolute() and len(value) >= _SHORTEST_SECRET


def secrets_in_setting(name: str, value: str, *, may_guess: bool = True) -> list[tuple[int, int]]:
    """Return the start and end of each secret in an option's or a variable's value.

    Secrets stay out of cache keys, so this is stricter than `is_secret`. Without `may_guess`, a name that merely has
    a word such as `key` in it does not count.
    """
    name = _snake_case(name)
    is_likely = (
        may_guess and is_secret(name.removesuffix("s"), value) and not (_ORDINARY.fullmatch(value) or _is_a_file(value))
    )
    if value and (is_likely or (_CREDENTIAL_NAME.search(name) and not _is_path(value))):
        scheme = re.match(r"(Bearer|Basic|Token) (?=\S)", value)
        return [(scheme.end() if scheme else 0, len(value))]
    return [found.span(found.lastindex or 0) for found in _CREDENTIAL_IN_TEXT.finditer(value)]


def names_a_credential(name: str) -> bool:
    return bool(_CREDENTIAL_NAME.search(_snake_case(name)))


def is_secret_number(name: str, value: int) -> bool:
    """A shorter number is a setting, such as a timeout, and must stay in the keys."""
    return names_a_credential(name) and len(str(value)) >= _SHORTEST_OPTION_SECRET


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name).lower()


def _is_a_file(value: str) -> bool:
    return bool(re.fullmatch(r"[\w./~-]+\.[a-z]{2,8}", value))


def _is_path(value: str) -> bool:
    """A key in base64 may begin with a slash too."""
    return value.startswith(("/", "~/", "./")) and not re.fullmatch(r"(?=.*\d)(?=.*[A-Z])[A-Za-z0-9/+=]{20,}", value)


def holds_a_password(value: str) -> bool:
    return bool(_PASSWORD_IN_ADDRESS.search(value) or _PASSWORD_IN_SETTING.search(value))


def redact(text: str) -> str:
    """Return `text` without the secrets that the environment holds, and without passwords in addresses."""
    for secret, name in _secrets(tuple(os.environ.items())):
        text = text.replace(secret, f"[{name}]")
    return _PASSWORD_IN_ADDRESS.sub(r"\1[password]@", text)


def masked(settings: Any, *, in_options: bool = False) -> Any:
    """Mask the secrets in settings that go to a tracker. A config takes secrets only in a reward's options."""
    if isinstance(settings, Mapping):
        return {
            name: "[secret]"
            if in_options and isinstance(value, str) and (is_secret(str(name), value) or holds_a_password(value))
            else masked(value, in_options=in_options or name == "options")
            for name, value in settings.items()
        }
    if isinstance(settings, list | tuple):
        return [masked(item, in_options=in_options) for item in settings]
    return settings


def without_credentials(url: object) -> str:
    """A query may hold a signature, and the part before the host a password."""
    return re.split(r"[?#]", _USER_IN_ADDRESS.sub("", str(url), count=1))[0]


@lru_cache(maxsize=1)
def _secrets(environment: tuple[tuple[str, str], ...]) -> list[tuple[str, str]]:
    """Return each secret with its variable's name. The longest come first, since one secret may hold another."""
    found = [
        (secret, name)
        for name, value in environment
        for secret in _secrets_in(name, value)
        if len(secret) >= (_SHORTEST_OPTION_SECRET if name.startswith(OPTION_SECRET_PREFIX) else _SHORTEST_SECRET)
    ]
    return sorted(found, key=lambda entry: -len(entry[0]))


def _secrets_in(name: str, value: str) -> list[str]:
    if name.startswith(OPTION_SECRET_PREFIX):
        # An exception may show it as Python or a URL writes it.
        return [*value.splitlines(), repr(value)[1:-1], quote(value, safe=""), unquote(value)]
    secrets = value.splitlines() if is_secret(name, value) else []
    if name.endswith("AUTH_STRING"):
        secrets.append(value.partition(":")[2])
    if found := _PASSWORD_IN_SETTING.match(value):
        password = found[1] or found[2]
        # A password such as `postgres` may also be the scheme or the user, which must stay readable.
        if value.count(password) == 1:
            secrets += [password, unquote(password)]
    return secrets


def free_port() -> int:
    """Return a port that is free on every interface, for a job's rendezvous. It is not held, so use it at once."""
    with socket.socket() as probe:
        probe.bind(("", 0))
        port: int = probe.getsockname()[1]
        return port
