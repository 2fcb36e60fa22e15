"""This folder goes on other programs' PYTHONPATH, so it holds nothing but `sitecustomize`."""
