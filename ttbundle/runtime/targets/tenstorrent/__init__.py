"""Tenstorrent cards, through ttnn and the vLLM plugin."""
