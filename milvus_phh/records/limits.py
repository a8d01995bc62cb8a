"""Size limits for one record. Milvus stores at most 65,535 bytes in a field."""

MAX_ID_BYTES = 1024
MAX_PATH_BYTES = 4096
MAX_TITLE_BYTES = 16_384
MAX_TAGS = 1000
MAX_STORED_TAG_BYTES = 64_000  # original and normalized forms, with escapes; allows about 15,000 bytes of tags
MAX_VECTOR_DIMENSION = 12_000
MAX_METADATA_BYTES = 60_000
MAX_METADATA_DEPTH = 16
MAX_LINE_CHARACTERS = 4 * 2**20
MAX_JSON_ARRAY_CHARACTERS = 128 * 2**20
MAX_PIXELS = 120_000_000
