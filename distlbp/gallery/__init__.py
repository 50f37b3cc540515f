"""A gallery that grows and shrinks, and searches of it that can say "unknown"."""

from distlbp.gallery.gallery import Gallery
from distlbp.gallery.hits import Duplicate, Hit, Probe, Search

__all__ = ["Duplicate", "Gallery", "Hit", "Probe", "Search"]
