"""A gallery that grows and shrinks, and searches of it that can say "unknown"."""

from distlbp.gallery.gallery import Gallery
from distlbp.gallery.results import Hit, Probe, Search

__all__ = ["Gallery", "Hit", "Probe", "Search"]
