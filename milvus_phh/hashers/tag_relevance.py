"""A label-free measure of how well a collection's embeddings predict its tags."""

import numpy as np

from milvus_phh.matrices import Views, compute_idf, get_nonzero_mask, l2_normalize, take_rows, to_dense, with_values

QUERY_ROWS, CANDIDATE_ROWS = 512, 4096
FULL_RELEVANCE_GAIN = 0.1
STANDARD_ERROR_COUNT = 2


def measure_tag_relevance(sample: Views) -> float:
    """Return a weight from 0 to 1 for the tags' influence on a search by an embedding alone.

    It grows with the amount by which the tf-idf cosine between a record's tags and its nearest neighbour's exceeds
    that between random records. So tags that are unrelated to the embeddings, such as upload batches, get 0.
    `sample` must be in random order.
    """
    if not {"tags", "embedding"} <= sample.keys():
        return 0.0
    complete_rows = take_rows(
        sample,
        np.flatnonzero(get_nonzero_mask(sample["tags"]) & get_nonzero_mask(sample["embedding"]))[:CANDIDATE_ROWS],
    )
    tags, vectors = complete_rows["tags"], l2_normalize(complete_rows["embedding"])
    if len(vectors) < 3:
        return 0.0
    tags = l2_normalize(with_values(tags, tags.data * compute_idf(tags)[tags.indices]))
    tag_cosines, vector_cosines = to_dense(tags[:QUERY_ROWS] @ tags.T), vectors[:QUERY_ROWS] @ vectors.T
    np.fill_diagonal(tag_cosines, 0)
    np.fill_diagonal(vector_cosines, -np.inf)
    neighbour_cosines = tag_cosines[np.arange(len(tag_cosines)), vector_cosines.argmax(axis=1)]
    gains = neighbour_cosines - tag_cosines.sum(axis=1) / (len(vectors) - 1)
    lower_bound = gains.mean() - STANDARD_ERROR_COUNT * gains.std() / len(gains) ** 0.5
    return round(float(np.clip(lower_bound / FULL_RELEVANCE_GAIN, 0, 1)), 2)
