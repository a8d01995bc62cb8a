"""After any sequence of operations, some concurrent, the collection matches a dictionary searched by brute force."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test
from support import SERVER, get_id_distance_pairs, get_stored_records, make_records, search_brute_force, strip_vectors

from milvus_phh import ImageIndex

pytestmark = pytest.mark.milvus

RECORD_NUMBERS = st.lists(st.integers(20, 50), min_size=1, max_size=6)  # rows 0-19 remain as training data


@pytest.mark.slow
def test_operation_sequences_match_reference_model(index_options):
    counter = itertools.count()

    class CollectionModel(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.index_options = index_options | {"collection": f"{index_options['collection']}_{next(counter)}"}
            self.index = ImageIndex(**self.index_options)
            self.rows = {row["id"]: row for row in make_records(40)}
            self.index.ingest(list(self.rows.values()), hasher="lsh", bits=16)
            self.live_encoder, self.previous_encoder = self.index.encoder, None

        @rule(record_numbers=RECORD_NUMBERS, seed=st.integers(0, 3))
        def ingest(self, record_numbers, seed):
            rows = [make_records(1, seed=seed + n, start=number)[0] for n, number in enumerate(record_numbers)]
            self.index.ingest(rows)
            for row in rows:  # metadata that a row omits stays
                self.rows[row["id"]] = self.rows.get(row["id"], {}) | row

        @rule(record_numbers=RECORD_NUMBERS)
        def delete(self, record_numbers):
            ids = {f"r{number}" for number in record_numbers}
            assert self.index.delete(ids) == len(ids & self.rows.keys())
            self.rows = {record_id: row for record_id, row in self.rows.items() if record_id not in ids}

        @rule(
            hasher=st.sampled_from(["lsh", "sh", "phh"]),
            bits=st.sampled_from([5, 16, 40]),
            later_numbers=RECORD_NUMBERS,
        )
        def swap(self, hasher, bits, later_numbers):
            if self.index.swap(hasher=hasher, bits=bits).switched:
                self.live_encoder, self.previous_encoder = self.index.encoder, self.live_encoder
            assert (self.live_encoder.header.hasher, self.live_encoder.bits) == (hasher, bits)
            self.ingest(later_numbers, seed=9)  # so that a rollback has newer rows to encode

        @rule(record_numbers=RECORD_NUMBERS, seed=st.integers(0, 9), should_swap=st.booleans())
        def write_concurrently(self, record_numbers, seed, should_swap):
            """Run two ingests, a tag edit and a delete on the same ids. Each record must match some serial order."""
            ids = [f"r{number}" for number in sorted(set(record_numbers))]
            first_rows, second_rows = (
                {
                    record_id: make_records(1, seed=10 * seed + n, start=int(record_id[1:]))[0] | {"writer": n}
                    for record_id in ids
                }
                for n in (1, 2)
            )
            edits = {record_id: {"id": record_id, "tags": ["t1-1", "any0"]} for record_id in ids[::2]}
            jobs = [
                *(
                    lambda index, rows=rows: index.ingest(list(rows.values()))
                    for rows in (first_rows, second_rows, edits)
                ),
                lambda index: index.delete(ids[1::2]),
                lambda index: should_swap and index.swap(seed=next(counter)),
            ]

            def run_with_own_index(job):
                with ImageIndex(**self.index_options) as index:
                    return job(index)

            with ThreadPoolExecutor(len(jobs)) as pool:
                list(pool.map(run_with_own_index, jobs))
            if should_swap:
                self.live_encoder, self.previous_encoder = self.index.encoder, self.live_encoder
            stored_records = get_stored_records(self.index, ids)
            for record_id in ids:
                possible_rows = [first_rows[record_id], second_rows[record_id]]
                possible_rows += [row | edits[record_id] for row in possible_rows if record_id in edits]
                matching_rows = [
                    row for row in possible_rows if strip_vectors([row])[record_id] == stored_records.get(record_id)
                ]
                assert matching_rows or (record_id not in stored_records and record_id not in edits)
                self.rows.pop(record_id, None)
                if matching_rows:  # only an exact search reveals which writer's vector an edited record has
                    self.rows[record_id] = max(matching_rows, key=self.compute_cosine_with_stored)

        def compute_cosine_with_stored(self, row):
            return self.index.search(embedding=row["embedding"], exact=True, filter=f'id == "{row["id"]}"')[0].score

        @precondition(lambda self: self.previous_encoder)
        @rule()
        def roll_back(self):
            self.index.swap(rollback=True)
            self.live_encoder, self.previous_encoder = self.previous_encoder, self.live_encoder

        @rule()
        def reopen(self):
            self.index.close()
            self.index = ImageIndex(**self.index_options)

        @invariant()
        def assert_search_matches_brute_force(self):
            query = {"tags": ["t1-1", "t1-2", "any1"], "embedding": self.rows["r1"]["embedding"]}
            hits = self.index.search(**query, k=100, rerank=False)
            assert get_id_distance_pairs(hits) == search_brute_force(
                self.live_encoder, list(self.rows.values()), query, 100
            )
            assert {hit.id: {"id": hit.id, "tags": hit.tags, **hit.metadata} for hit in hits} == strip_vectors(
                self.rows.values()
            )

        def teardown(self):
            self.index.close()

    machine_settings = settings(
        max_examples=1 if SERVER else 4, stateful_step_count=12, suppress_health_check=list(HealthCheck)
    )
    run_state_machine_as_test(CollectionModel, settings=machine_settings)

    model = CollectionModel()  # run each rule once, in case Hypothesis skipped it
    for step in (
        lambda: model.swap("phh", 16, [21, 45]),
        lambda: model.write_concurrently([22, 23, 46], seed=1, should_swap=True),
        lambda: model.delete([24, 45]),
        model.reopen,
        model.roll_back,
    ):
        step()
        model.assert_search_matches_brute_force()
    model.teardown()
