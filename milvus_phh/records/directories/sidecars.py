"""Matching of images to sidecar files, by the naming conventions of photo managers, Google Takeout and Flickr."""

import json
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path

from milvus_phh.records.locations import Location

CAPTION_SUFFIXES = (".txt", ".caption")
FLICKR_SIDECAR_PATTERN = re.compile(r"photo_(\d+)\.json")
TAKEOUT_SUFFIX, MIN_TRUNCATED_LENGTH = ".supplemental-metadata", 45
"""Takeout truncates a sidecar's stem, including `TAKEOUT_SUFFIX`, to about 46 characters."""
_EDITED_SUFFIX_PATTERN = re.compile(
    "-(edited|effects|smile|mix|bearbeitet|bewerkt|edytowane|modifié|modificato|ha editado|editado|editat|redigert"
    "|redigeret|redigerad|muokattu|upraveno|szerkesztve|düzenlendi|измененный|изменено|編集済み|已修改|已編輯|수정됨)"
    r"(?=(\(\d+\))?$)"
)
_COPY_SUFFIX_PATTERN = re.compile(r"(.*?)(\(\d+\))?", re.DOTALL)


class SidecarIndex:
    """Finds the sidecars of the images in one directory.

    Args:
        directory: The directory that contains the images.
        file_names: The names of all its files.
        get_flickr_sidecars: Returns sidecar paths by Flickr photo id, as Flickr exports them to other directories.
    """

    def __init__(
        self, directory: Location, file_names: list[str], get_flickr_sidecars: Callable[[], Mapping[str, Location]]
    ) -> None:
        self._paths = {_normalize_name(name): directory / name for name in file_names}
        self._get_flickr_sidecars = get_flickr_sidecars
        self._json_paths: dict[str, dict[str, Location]] = {}  # by base name, then by copy suffix
        for name in (name for name in self._paths if name.endswith(".json")):
            base_name, copy_suffix = _split_copy_suffix(name.removesuffix(".json"))
            self._json_paths.setdefault(base_name, {})[copy_suffix] = self._paths[name]

    def find_sidecars(self, image_name: str) -> list[Location]:
        """Return the paths of the image's sidecars, in increasing order of precedence."""
        image = Path(_normalize_name(image_name))
        txt_paths, caption_paths, xmp_paths, json_paths = (
            [self._paths[name] for name in (image.stem + suffix, image.name + suffix) if name in self._paths]
            for suffix in (*CAPTION_SUFFIXES, ".xmp", ".json")
        )
        export_path = next(chain(self._find_takeout_sidecars(image), self._find_flickr_sidecars(image)), None)
        return [
            *txt_paths,
            *caption_paths,
            *xmp_paths,
            *([export_path] if export_path and export_path not in json_paths else []),
            *json_paths,
        ]

    def _find_takeout_sidecars(self, image: Path) -> Iterator[Location]:
        """Yield the matching Takeout sidecars, best match first.

        A copy suffix moves to the end, so a(1).jpg has a.jpg(1).json. An edited image shares its original's sidecar.
        """
        for stem in dict.fromkeys([image.stem, _EDITED_SUFFIX_PATTERN.sub("", image.stem)]) if self._json_paths else ():
            for base_name, copy_suffix in dict.fromkeys([(stem, ""), _split_copy_suffix(stem)]):
                file_name = base_name + image.suffix
                for length in range(len(file_name + TAKEOUT_SUFFIX), min(len(file_name), MIN_TRUNCATED_LENGTH) - 1, -1):
                    candidates = self._json_paths.get((file_name + TAKEOUT_SUFFIX)[:length], {})
                    if length < len(base_name):  # other names may truncate to the same prefix, so compare titles
                        suffixes = sorted(candidates, key=lambda suffix: suffix != copy_suffix)
                        yield from (
                            candidates[suffix]
                            for suffix in suffixes
                            if _read_takeout_title(candidates[suffix]).startswith(_sanitize_name(base_name))
                        )
                    elif copy_suffix in candidates:
                        yield candidates[copy_suffix]

    def _find_flickr_sidecars(self, image: Path) -> Iterator[Location]:
        """Return the sidecars of the Flickr photo ids in a name such as TITLE_ID_o.jpg or ID_SECRET_o.jpg."""
        flickr_ids = [part for part in image.stem.split("_")[::-1] if part.isdecimal() and len(part) > 4]
        return (
            self._get_flickr_sidecars()[flickr_id]
            for flickr_id in flickr_ids
            if flickr_id in self._get_flickr_sidecars()
        )


def _split_copy_suffix(stem: str) -> tuple[str, str]:
    """Split "a(1)" into "a" and "(1)". The suffix is empty if there is none."""
    match = _COPY_SUFFIX_PATTERN.fullmatch(stem)
    assert match
    return match[1], match[2] or ""


def _read_takeout_title(sidecar_path: Location) -> str:
    """Return the sanitized `title`, which is the image's untruncated file name, or "" if it can't be read."""
    with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        return _sanitize_name(_normalize_name(json.loads(sidecar_path.read_bytes())["title"]))
    return ""


def _sanitize_name(name: str) -> str:
    """Replace all non-word characters with underscores, since Takeout replaces some of them in file names."""
    return re.sub(r"\W", "_", name)


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).lower()
