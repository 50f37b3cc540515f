from distlbp.formats.tables import DELIMITERS, SPACES, split_line  # SHIM

__all__ = ["DELIMITERS", "SPACES", "split_line"]
