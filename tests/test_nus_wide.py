import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq

FILE_CONTENTS = {
    "ImageList/Imagelist.txt": "actor\\1_11.jpg\r\nsky\\2_22.jpg\r\nsea\\1_11.jpg\r\n",
    "BoW_int.dat": "1 0 2 \r\n0 0 0 \r\n3\t4 5\r\n\r\n",
    "Tags/AllTags1k.txt": "1\t0\t\n0\t0\t\n1\t1\t\n",
    "Tags/TagList1k.txt": "blue\r\nred\r\n",
    "Concepts81.txt": "sky\r\nlake\r\n",
    "AllLabels/Labels_sky.txt": "0\n1\n1\n",
    "AllLabels/Labels_lake.txt": "-1\n0\n1\n",
    "subset.txt": "C:\\ImageData\\Flickr\\sky\\2_22.jpg\r\n",
}


def test_nus_wide_script_converts_files_to_records():
    for path, text in FILE_CONTENTS.items():
        Path(path).parent.mkdir(exist_ok=True)
        Path(path).write_bytes(text.encode())
    command = [sys.executable, Path(__file__).parents[1] / "benchmarks/nus_wide.py", ".", "out.parquet"]
    subprocess.run(command, check=True)
    assert pq.read_table("out.parquet").to_pylist() == [
        {"id": "actor/1_11.jpg", "tags": ["blue"], "labels": [], "bow": [1, 0, 2]},
        {"id": "sky/2_22.jpg", "tags": [], "labels": ["sky"], "bow": [0, 0, 0]},
        {"id": "sea/1_11.jpg", "tags": ["blue", "red"], "labels": ["sky", "lake"], "bow": [3, 4, 5]},
    ]
    subprocess.run([*command, "--subset", "subset.txt"], check=True)
    assert pq.read_table("out.parquet")["id"].to_pylist() == ["sky/2_22.jpg"]
