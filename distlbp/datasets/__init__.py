"""Faces to try things on: synthetic ones that the package draws, and a public set."""

from distlbp.datasets.drawing import DrawnFace, draw_face, write_drawn_faces

__all__ = ["DrawnFace", "draw_face", "write_drawn_faces"]
