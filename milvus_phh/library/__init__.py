"""Photo library features: directory synchronization, id collisions and duplicate detection."""
