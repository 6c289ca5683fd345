"""Attacks that see the remote models only through a counting oracle."""

from ntjax.blackbox.oracle import Oracle

__all__ = ["Oracle"]
