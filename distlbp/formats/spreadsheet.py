from distlbp.formats.cells import as_text, csv_text, from_text  # SHIM

__all__ = ["as_text", "csv_text", "from_text"]
