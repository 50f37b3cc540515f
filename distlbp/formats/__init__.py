"""The files that users bring, and those that other tools read."""

import fsspec

fsspec.register_implementation("packed", "distlbp.formats.archives.PackedFiles")
