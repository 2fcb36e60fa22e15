"""Keeping things private: usage reports off, ports on loopback, and secrets out of what is written."""

import ipaddress
import os
import re
import sys
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote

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
# A colon that no port follows starts a password, which may hold any character.
_USER_IN_ADDRESS = re.compile(r"(?<=://)(?:[^/?#:@\[]*:(?!\d+(?:[/?#]|$)).*|[^/?#]*)@")
_PASSWORD_IN_ADDRESS = re.compile(r"(://[^/:@\s]*:)[^/@\s]+@")
_PASSWORD_IN_SETTING = re.compile(r"^[\w+]+://[^/:@]*:(.+)@|^[\w+]+://.*[?&]password=([^&]+)")


def turn_off_usage_reports() -> None:
    """Call before importing the libraries. A variable that the user has set is left alone."""
    for name, value in NO_USAGE_REPORTS.items():
        os.environ.setdefault(name, value)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_secret(name: str, value: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and not Path(value).is_absolute() and len(value) >= _SHORTEST_SECRET


def holds_a_password(value: str) -> bool:
    return bool(_PASSWORD_IN_ADDRESS.search(value) or _PASSWORD_IN_SETTING.search(value))


def redact(text: str) -> str:
    """`text` without the secrets that the environment holds, and without passwords in addresses."""
    for secret, name in _secrets(tuple(os.environ.items())):
        text = text.replace(secret, f"[{name}]")
    return _PASSWORD_IN_ADDRESS.sub(r"\1[password]@", text)


def masked(settings: Any, *, in_options: bool = False) -> Any:
    """For a tracker. A reward's options are the one place where a config takes what looks like a secret."""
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
    """The longest first, since one may hold another."""
    found = [
        (secret, name)
        for name, value in environment
        for secret in _secrets_in(name, value)
        if len(secret) >= _SHORTEST_SECRET
    ]
    return sorted(found, key=lambda entry: -len(entry[0]))


def _secrets_in(name: str, value: str) -> list[str]:
    secrets = value.splitlines() if is_secret(name, value) else []
    if name.endswith("AUTH_STRING"):
        secrets.append(value.partition(":")[2])
    if found := _PASSWORD_IN_SETTING.match(value):
        password = found[1] or found[2]
        # A password such as `postgres` may also be the scheme or the user, which must stay readable.
        if value.count(password) == 1:
            secrets += [password, unquote(password)]
    return secrets
