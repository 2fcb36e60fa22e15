"""The fork server, with vLLM imported once instead of in every job."""

import runpy

from filterloop.imports import quick_imports

if __name__ == "__main__":
    with quick_imports():
        import filterloop.engines.vllm_engine  # noqa: F401
    runpy.run_module("filterloop.workers.fork_server", run_name="__main__")
