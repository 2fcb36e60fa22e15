"""Its folder goes on an outside trainer's PYTHONPATH, so it holds nothing but `sitecustomize`."""
