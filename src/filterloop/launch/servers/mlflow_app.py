"""MLflow's server, which opens on the runs and asks for Prefect's password.

MLflow's own sign-in needs an extra and a database of users.
"""

import hmac
import json
import os
from base64 import b64encode
from http import HTTPStatus
from pathlib import Path
from urllib.parse import quote, urlencode

from mlflow.server import constants
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from filterloop.launch.servers.services import MLFLOW_EXPERIMENT, SERVER_PASSWORD


def create_app() -> ASGIApp:
    database = os.environ["MLFLOW_BACKEND_STORE_URI"]
    # These are what `mlflow server` hands to its app by default.
    os.environ |= {
        constants.BACKEND_STORE_URI_ENV_VAR: database,
        constants.REGISTRY_STORE_URI_ENV_VAR: database,
        constants.ARTIFACT_ROOT_ENV_VAR: os.environ.get("MLFLOW_DEFAULT_ARTIFACT_ROOT") or "mlflow-artifacts:/",
        constants.ARTIFACTS_DESTINATION_ENV_VAR: os.environ.get("MLFLOW_ARTIFACTS_DESTINATION") or "./mlartifacts",
        constants.SERVE_ARTIFACTS_ENV_VAR: "true",
    }
    from mlflow.server.fastapi_app import app

    _open_on_the_runs(os.environ[MLFLOW_EXPERIMENT])
    return _with_password(app, os.environ[SERVER_PASSWORD])


def _open_on_the_runs(experiment: str) -> None:
    """MLflow's own first page is about tracing. A redirect would not do, since the server cannot see a link's `#…`."""
    from flask import request
    from mlflow.server import app

    index = Path(app.static_folder or "", "index.html")

    @app.before_request
    def first_page() -> str | None:
        is_asked_for = request.path == "/" and index.exists()
        return (
            index.read_text("utf-8").replace("</head>", f"{_first_script(experiment)}</head>", 1)
            if is_asked_for
            else None
        )


def _first_script(experiment: str) -> str:
    """Open on the loops and their curves. The settings are MLflow's own, and a user's later choices replace them."""
    query = {
        "workflowType": "machine_learning",
        "compareRunsMode": "CHART",
        "searchFilter": "tags.`filterloop.run` != ''",
    }
    page = f"#/experiments/{quote(experiment)}/runs?{urlencode(query)}"
    settings = {
        "mlflow.workflowType_v1": "machine_learning",
        "mlflow.assistant.fab.autoOpenedOnFirstLoad_v1": True,
        f'MLflowLocalStorage-1.1-ExperimentPage-["{experiment}"]-ReactComponentState': {
            "chartsSearchFilter": "^(eval|train)/"
        },
    }
    return f"""<script>
if (!location.hash) history.replaceState(null, "", {json.dumps(page)});
for (const [key, value] of Object.entries({json.dumps(settings)})) localStorage[key] ??= JSON.stringify(value);
</script>"""


def _with_password(app: ASGIApp, password: str) -> ASGIApp:
    # Prefect also takes one word, which a browser sends as a user with an empty password.
    expected = b"Basic " + b64encode((password if ":" in password else f"{password}:").encode())
    refusal = PlainTextResponse(
        "Sign in with the user and password that `filterloop up` names.",
        HTTPStatus.UNAUTHORIZED,
        {"WWW-Authenticate": 'Basic realm="filterloop", charset="UTF-8"'},
    )

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        is_open = scope["type"] == "lifespan" or (scope.get("method"), scope["path"]) == ("GET", "/health")
        if is_open or hmac.compare_digest(dict(scope["headers"]).get(b"authorization", b""), expected):
            await app(scope, receive, send)
        else:
            await (refusal if scope["type"] == "http" else WebSocketClose())(scope, receive, send)

    return guarded
