"""All that is copied into a bundle, and nothing else. It imports nothing above itself.

The modules beside this file are the ways in: run.sh, install.sh, vLLM's process and other programs.
It runs on Python 3.10+ with the standard library alone, except where a module says otherwise.
"""
