"""Ingest of directories that are moved, nested or unmounted, or whose file names collide."""

import shlex
import shutil
from pathlib import Path

import pytest
from commands import run_command
from support import make_records

from milvus_phh import ImageIndex
from milvus_phh.errors import InputError


@pytest.fixture
def album(image_directory):
    """A function that copies the numbered test images to a directory as 0.jpg, 1.jpg, ..., with tag sidecars."""

    def write_album(directory, *image_numbers):
        Path(directory).mkdir(parents=True, exist_ok=True)
        for index, number in enumerate(image_numbers):
            shutil.copy(image_directory / f"{number:03}.jpg", f"{directory}/{index}.jpg")
            Path(f"{directory}/{index}.json").write_text(f'{{"tags": ["picture {number}"]}}')

    return write_album


def get_outcome(summary):
    return summary.stored, summary.unchanged, summary.removed, [error.id for error in summary.rejects]


@pytest.mark.parametrize("is_unmounted", [False, True])
@pytest.mark.parametrize("visual", ["sift", "none"])
def test_ingest_rejects_different_image_with_same_file_name(album, visual, is_unmounted):
    album("first", 0, 1, 2)
    album("second", 6, 1)
    Path("second/list.csv").write_text("file,tags\n0.jpg,other\n")
    with ImageIndex() as index:
        index.ingest("first", visual=visual)
        if is_unmounted:
            shutil.rmtree("first")
        assert get_outcome(index.ingest("second/list.csv")) == (0, 0, 0, ["0.jpg"])
        assert get_outcome(index.ingest("second", prune=True)) == (1, 0, 0, ["0.jpg"])  # 1.jpg is an identical copy
        assert (index.get("0.jpg").tags, len(index)) == (["picture 0"], 3)
        assert index.ingest([{"id": "0.jpg", "file": "second/0.jpg"}]).stored == 1  # an explicit id overwrites


def test_ingest_updates_vector_records_from_another_directory(monkeypatch):
    with ImageIndex() as index:
        for seed in (0, 1):
            Path(str(seed)).mkdir()
            monkeypatch.chdir(str(seed))
            rows = [{"file": f"{row.pop('id')}.jpg"} | row for row in make_records(30, seed=seed)]
            assert get_outcome(index.ingest(rows)) == (30, 0, 0, [])


@pytest.mark.milvus
def test_ingest_of_nested_directories_stores_each_image_once(index_options, album):
    album("old/a", 0, 1, 2)
    album("old/b", 3, 4)
    album("old", 5)
    with ImageIndex(**index_options) as index:
        index.ingest("old/a", visual="sift")
        assert (get_outcome(index.ingest("old")), len(index)) == ((6, 0, 2, []), 6)
        assert [index.get(record_id).tags for record_id in ("0.jpg", "a/0.jpg")] == [["picture 5"], ["picture 0"]]
        with pytest.raises(InputError, match="stored twice"):
            index.ingest("old/b")

        Path("old").rename("new")
        Path("new/a/2.jpg").unlink()
        Path("new/b/0.jpg").write_text("damaged")
        Path("new/b/1.json").write_text("{}")
        summary = index.ingest("new", prune=True)
        assert (get_outcome(summary), summary.untagged, len(index)) == ((4, 0, 0, ["b/0.jpg"]), 1, 6)
        assert summary.unreachable == ["a/2.jpg", "b/0.jpg"]  # their old root may only be unmounted


def test_parent_ingest_keeps_record_of_rejected_image(album):
    album("all/a", 0, 1)
    with ImageIndex() as index:
        index.ingest("all/a", visual="sift")
        Path("all/a/1.jpg").write_text("damaged")
        assert get_outcome(index.ingest("all", prune=True)) == (1, 0, 1, ["a/1.jpg"])
        assert index.get("1.jpg").tags == ["picture 1"]


def test_parent_ingest_keeps_record_with_extra_metadata(album):
    album("all/a", 0, 1)
    with ImageIndex() as index:
        index.ingest(
            [{"id": f"{n}.jpg", "file": f"all/a/{n}.jpg", "tags": f"picture {n}", "year": n or None} for n in (0, 1)],
            visual="sift",
        )
        assert get_outcome(index.ingest("all")) == (2, 0, 1, [])
        assert index.get("1.jpg").metadata == {"year": 1}


@pytest.mark.parametrize(
    "layout", ["link", "linked image", "mount point", "mount point with stray files", "other root"]
)
def test_prune_keeps_unreachable_record_and_logs_delete_command(album, caplog, layout):
    album("lib", 0, 1)
    album("lib/deleted", 2)
    drive_path = Path("lib/ext" if layout.startswith("mount") else "drive")
    album(drive_path / "it's", 3)
    if layout == "link":
        Path("lib/ext").symlink_to(drive_path.resolve())
    elif layout == "linked image":
        Path("lib/link.jpg").symlink_to(drive_path.resolve() / "it's/0.jpg")
    with ImageIndex("my photos.db") as index:
        index.ingest("lib", visual="none")
        if layout == "other root":
            index.ingest("drive")
        shutil.rmtree(drive_path), shutil.rmtree("lib/deleted"), Path("lib/1.jpg").unlink()
        if layout.startswith("mount"):
            drive_path.mkdir()
        if layout.endswith("stray files"):
            (drive_path / "NOT_MOUNTED").touch(), (drive_path / "empty").mkdir()
        summary = index.ingest("lib", prune=True)
        assert (summary.removed, len(summary.unreachable), len(index)) == (2, 1, 2)
        run_command(*shlex.split(caplog.messages[-1].splitlines()[-1])[1:])
        assert (len(index), index.get("0.jpg").tags) == (1, ["picture 0"])


def test_parent_ingest_keeps_record_with_user_vector(album):
    album("all/a", 0, 1)
    with ImageIndex() as index:
        index.ingest([{"id": f"{n}.jpg", "file": f"all/a/{n}.jpg", "embedding": [n, 1]} for n in (0, 1)])
        assert get_outcome(index.ingest("all")) == (2, 0, 0, [])


def test_prune_keeps_record_ingested_only_from_table(album):
    album("lib", 0, 1)
    with ImageIndex() as index:
        index.ingest([{"id": "9.jpg", "file": "lib/9.jpg", "tags": "later"}], visual="none")
        assert index.ingest("lib", prune=True).unreachable == ["9.jpg"]


def test_prune_transfers_edits_to_moved_image(index_options, image_directory):
    Path("lib/Trip").mkdir(parents=True)
    for image_path in sorted(image_directory.glob("*.jpg"))[:8]:
        shutil.copy2(image_path, "lib")
    with ImageIndex(**index_options) as index:
        index.ingest("lib", visual="sift")
        index.update("001.jpg", tags=["mum"], title="Home", metadata={"stars": 5})
        index.update("002.jpg", tags=["gone"])
        Path("lib/001.jpg").rename("lib/Trip/mum.jpg"), Path("lib/002.jpg").unlink()
        assert index.ingest("lib", prune=True).removed == 2
        assert index.ingest("lib", prune=True).unchanged == 7
        edited_records = [(hit.id, hit.tags, hit.title, hit.metadata) for hit in index.scan() if hit.tags]
        assert edited_records == [("Trip/mum.jpg", ["mum"], "Home", {"album": "Trip", "stars": 5})]
