"""Locking and installing packages. It is copied into every bundle, beside the launcher.

An install from a full store needs the standard library alone; `tools` supplies the rest on demand.
"""
