import numpy as np
import pytest
from PIL import Image

from paceline.models.data.dataset import Schema
from paceline.models.data.loading import load, read_inputs
from paceline.models.data.source import Files
from paceline.models.errors import InputError
from tests.models.data import saving

GREY, COLOUR = Schema((1, 5, 7), (0, 1)), Schema((3, 5, 7), (0, 1))


@pytest.fixture
def root(tmp_path):
    x, y = saving.sample(12)
    return saving.folder(tmp_path / "set", x, np.array(["", "car", "train", "bus"])[y])


def loaded(path):
    return load(Files(path=str(path)))[0]


def test_clutter_and_upper_case_change_nothing(root):
    expected = loaded(root)
    assert expected.schema.classes == ("bus", "car", "train")
    clutter = [".DS_Store", "car/.DS_Store", "car/._0.png", "car/Thumbs.db", "__MACOSX/car/0.png", "notes.txt"]
    saving.written(root, [(name, b"\0junk") for name in clutter])
    Image.open(root / "car/0.png").save(root / "car/0.BMP")
    (root / "car/0.png").unlink()
    assert loaded(root).fingerprint == expected.fingerprint


def test_split_folders_are_never_taken_for_classes(tmp_path):
    members = [*saving.pictures(*saving.sample(6), "train/"), *saving.pictures(*saving.sample(6), "extra/")]
    with pytest.raises(InputError, match="extra is not one of train, validation or test"):
        loaded(saving.zipped(tmp_path / "set.zip", members))


def test_one_colour_image_makes_all_colour(root):
    Image.new("RGB", (7, 5), (1, 2, 3)).save(root / "train/z.png")
    dataset, test = load(Files(path=str(root)))
    x = np.concatenate([dataset.x, test().x])
    assert x.shape == (13, 3, 5, 7) and (x[:, 0] != x[:, 2]).any(axis=(1, 2)).sum() == 1


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("car/wide.png", saving.png_bytes(np.zeros((5, 8), np.uint8)), "is 8 wide and 5 high"),
        ("car/deep.png", saving.png_bytes(np.zeros((5, 7), np.uint16)), "bits per pixel"),
        ("car/cut.png", saving.png_bytes(saving.sample()[0][0])[:60], "cannot be read"),
        ("car/huge.png", saving.png_bytes(np.zeros((2049, 2048), bool)), "pixels are over the limit"),
        ("car/photo.heic", b"heic", "is not an image"),
        ("loose.png", saving.png_bytes(np.zeros((5, 7), np.uint8)), "has no class"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_image_is_named(root, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        loaded(saving.written(root, [(name, content)]))


def test_image_is_read_as_a_viewer_shows_it(tmp_path):
    pixels, path = saving.sample()[0][0], tmp_path / "one.png"
    exif = Image.Exif()
    exif[0x0112] = 6  # turn clockwise to view
    Image.fromarray(np.rot90(pixels)).save(path, exif=exif)
    assert np.array_equal(read_inputs(path, GREY)[0, 0], pixels)
    assert np.array_equal(read_inputs(path, COLOUR)[0], [pixels] * 3)
    Image.fromarray(np.dstack([pixels * 0] * 3 + [pixels])).save(path)  # black ink on nothing
    assert np.array_equal(read_inputs(path, GREY)[0, 0], 255 - pixels)
    Image.fromarray(pixels.astype(np.uint16) * 200).save(path)
    assert np.array_equal(read_inputs(path, GREY)[0, 0], pixels * 200.0)


def test_flat_folder_is_read_in_order_of_names(tmp_path):
    x = saving.sample(3)[0]
    saving.written(tmp_path / "new", [(f"{name}.png", saving.png_bytes(x[row])) for row, name in enumerate("cab")])
    assert np.array_equal(read_inputs(tmp_path / "new", GREY)[:, 0], x[[1, 2, 0]])
