"""Reader for image directories, including embedded metadata and sidecar files."""
