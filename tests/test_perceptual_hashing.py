import numpy as np
from PIL import Image
from support import save_edited_copy

from milvus_phh.features.perceptual_hashing import compute_hash_agreement, compute_perceptual_hash, hash_image_file


def test_edited_copy_hash_is_nearest_to_original(image_directory):
    paths = sorted(image_directory.glob("*.jpg"))
    perceptual_hashes = np.array([hash_image_file(str(path)) for path in paths])
    nearest_indices = [
        compute_hash_agreement(hash_image_file(save_edited_copy(path, "copy.jpg")), perceptual_hashes).argmax()
        for path in paths
    ]
    assert np.mean(nearest_indices == np.arange(len(paths))) > 0.85


def test_uniform_image_hash_has_zero_agreement():
    uniform_hash = compute_perceptual_hash(Image.new("RGB", (50, 50), "grey"))
    assert compute_hash_agreement(uniform_hash, np.array([uniform_hash, 5])).tolist() == [0, 0]
