"""Carrying out a launch plan: starting a server, its status and log, and stopping it."""
