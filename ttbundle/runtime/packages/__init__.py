"""Pinning and installing packages.

An install from a full store needs the standard library alone; `tools` supplies the rest on demand.
"""
