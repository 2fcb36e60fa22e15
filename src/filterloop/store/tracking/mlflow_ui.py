"""Where a browser finds the store's MLflow runs."""

from pathlib import Path
from urllib.parse import quote, urlsplit

from filterloop.files import write_text
from filterloop.privacy import without_credentials
from filterloop.store.home import Home

_USUAL_URL = "http://127.0.0.1:5000"


def note_own_ui(home: Home, url: str) -> None:
    write_text(_note(home), url)


def own_ui_port(home: Home) -> int:
    """Return the port that `up` used last, so that the links stored in Prefect still open after a restart."""
    return urlsplit(_own_ui(home)).port or 0


def mlflow_run_url(home: Home, run_id: str) -> str | None:
    """Return None for Databricks, whose tracking URI is not a web address."""
    if home.is_tracked_by_server and not home.tracking_uri.startswith("http"):
        return None
    ui = without_credentials(home.tracking_uri) if home.is_tracked_by_server else _own_ui(home)
    return f"{quote(ui.rstrip('/'), safe=':/%[]')}/#/runs/{quote(run_id)}"


def _own_ui(home: Home) -> str:
    return _note(home).read_text("utf-8") if _note(home).exists() else _USUAL_URL


def _note(home: Home) -> Path:
    return home.subfolder("prefect") / "mlflow-url"
