"""Readers for table and shard file formats."""
