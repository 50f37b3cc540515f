from distlbp.results import Results

__all__ = ["Results"]
