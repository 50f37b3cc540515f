"""Batch face recognition with local binary patterns."""
