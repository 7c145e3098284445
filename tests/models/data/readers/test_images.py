import numpy as np
import pytest
from PIL import Image

from paceline.models.data import limits
from paceline.models.data.dataset import Schema
from paceline.models.data.loading import check_upload, conform, load, read_inputs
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
        ("car/cut.png", saving.png_bytes(saving.sample()[0][0])[:60], "cannot be read"),
        ("car/huge.png", saving.png_bytes(np.zeros((40, 30), bool)), "pixels are over the limit"),
        ("car/photo.heic", b"heic", "is not an image"),
        ("loose.png", saving.png_bytes(np.zeros((5, 7), np.uint8)), "has no class"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_image_is_named(root, name, content, message, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PHOTO", 1000)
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


def photo(path, width, height, mode="RGB", turned=False):
    """Its central square is dark on the left and bright on the right. The rest is grey."""
    pixels, side = np.full((height, width), 128, np.uint8), min(width, height)
    pixels[(height - side) // 2 :, (width - side) // 2 :][:side, :side] = np.where(np.arange(side) < side / 2, 20, 220)
    exif = Image.Exif()
    exif[0x0112] = 6 if turned else 1
    pixels = np.rot90(pixels) if turned else pixels
    image = Image.fromarray(pixels.astype(np.uint16) * 257) if mode == "I;16" else Image.fromarray(pixels).convert(mode)
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, exif=exif)
    return path


@pytest.fixture
def photos(tmp_path):
    kinds = {
        "wide.jpg": (1600, 900),
        "tall.jpg": (300, 700, "CMYK"),
        "turned.jpg": (400, 200, "L", True),
        "small.png": (40, 40, "RGBA"),
        "deep.png": (100, 80, "I;16"),
        "palette.gif": (90, 120, "P"),
    }
    return [photo(tmp_path / "set" / label / name, *kinds[name]) for label in "ab" for name in sorted(kinds)]


@pytest.mark.parametrize(
    ("shape", "expected"), [(None, (3, 64, 64)), ((16, 16), (3, 16, 16)), ((1, 32, 32), (1, 32, 32))]
)
def test_photos_of_any_size_are_cropped_alike_in_training_and_prediction(photos, tmp_path, shape, expected):
    for path in photos[6:]:  # equal rows would share a split
        path.unlink()
    for number in range(6):
        Image.new("RGB", (70 + number, 99), (number, 0, 0)).save(tmp_path / "set" / "b" / f"{number}.png")
    check_upload(tmp_path / "set")
    dataset, test = load(Files(path=str(tmp_path / "set"), shape=shape))
    assert (dataset.schema.input_shape, dataset.x.dtype) == (expected, np.uint8)
    assert any("cropped to 64x64" in note for note in dataset.reading.notes) == (shape is None)
    x, quarter = read_inputs(tmp_path / "set", dataset.schema), expected[2] // 4
    assert sorted(map(bytes, x)) == sorted(map(bytes, [*dataset.x, *test().x]))
    assert np.allclose(x[:6, :, 1:-1, 1:quarter], 20, atol=6) and np.allclose(x[:6, :, 1:-1, -quarter:-1], 220, atol=6)
    assert np.array_equal(conform([*map(str, photos[:6])], dataset.schema), x[:6])
    with Image.open(photos[4]) as image:
        assert np.allclose(conform(image, dataset.schema), x[4:5], atol=20)


@pytest.mark.parametrize("suffix", ["png", "jpg", "tiff", "webp"])
def test_images_of_one_upright_size_keep_it(tmp_path, suffix):
    for split in "train", "val", "test":
        for label in "ab":
            photo(tmp_path / split / label / f"0.{suffix}", 150, 120, turned=label == "a")
    dataset = loaded(tmp_path)
    assert dataset.schema.input_shape == (3, 120, 150) and "a smaller data.shape" in dataset.reading.notes[0]


def test_small_images_of_several_sizes_are_not_enlarged_to_the_default(root):
    assert loaded(saving.written(root, [("car/wide.png", saving.png_bytes(np.zeros((5, 8), np.uint8)))])).x.shape[
        1:
    ] == (1, 5, 5)
