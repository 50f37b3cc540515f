"""A whole experiment: from a source of faces, through a protocol, to results and a report."""
