"""The names that stores keep for themselves. docs/stores.md says what each holds."""

#: The large array of each kind of store that has one.
BULK_NAMES = {"faces": "image", "features": "feature", "scores": "score", "mesh": "mesh"}
IMAGE = BULK_NAMES["faces"]
#: The second large array of faces that were ingested in colour, and the column that covers it.
COLOUR_IMAGE = "colour_image"
COLOUR_CHECKSUM = "colour_checksum"
#: How embeddings may be compared, in the order in which stores number them.
METRICS = ("cosine", "euclidean", "inner-product")
#: What ingest adds for the audit. Later stores do not carry them.
INSPECTION_COLUMNS = ["failure", "source_height", "source_width", "grey_deviation"]
#: What ingest finds out about every picture.
FINDING_COLUMNS = ["digest", *INSPECTION_COLUMNS]
#: What ingest adds to recognise a picture again. Later stores do not carry them.
HASH_COLUMNS = ["perceptual_hash", "crop_checksum", COLOUR_CHECKSUM]
#: What is measured in the pixels of a crop.
PIXEL_QUALITY_COLUMNS = [
    *("crop_brightness", "crop_contrast", "crop_levels", "crop_sharpness"),
    *("crop_isotropy", "crop_noise", "crop_speckle", "crop_blockiness"),
]
#: The distance between the eyes, in pixels of the photo.
RESOLUTION = "crop_resolution"
#: Whether a face's mesh was trusted. Only faces that were given a mesh have it.
HAS_MESH = "crop_has_mesh"
QUALITY_COLUMNS = [*PIXEL_QUALITY_COLUMNS, RESOLUTION, HAS_MESH]
#: What a detector adds, beside landmarks and a box.
FACE_COUNT_COLUMNS = ["found_faces", "rival_faces"]
#: Whether a model's training met a sample's subject, and its image.
SEEN_COLUMNS = ["seen_subject", "seen_image"]
#: Regular expressions for the names that a user's column cannot have.
RESERVED_NAMES = [
    *("location", "row", "sample", "record", "original", "comparator_.*"),
    *(IMAGE, BULK_NAMES["features"], *FINDING_COLUMNS, *FACE_COUNT_COLUMNS, *SEEN_COLUMNS),
    *(COLOUR_IMAGE, *HASH_COLUMNS, *QUALITY_COLUMNS),
]
#: How `original` begins for a face whose photo has other faces in the store. It is hexadecimal.
ONE_OF_SEVERAL = "faceface"
