"""The launcher. It is copied into every bundle, so it imports nothing above itself.

It runs on Python 3.10+ with the standard library alone, except in the modules that say they
run inside the installed environment.
"""
