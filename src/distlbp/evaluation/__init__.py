"""Exact verification and identification metrics, from tiles of scores or lists of pairs."""
