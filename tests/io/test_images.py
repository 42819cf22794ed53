import numpy as np
import pytest
from PIL import Image

from oddconv.io import read_image

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)


def test_resizing_and_normalising_match_torchvision(tmp_path):
    transforms = pytest.importorskip("torchvision.transforms")
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    mean, std = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    steps = transforms.Compose([transforms.Resize((4, 5)), transforms.ToTensor(), transforms.Normalize(mean, std)])
    image = read_image(tmp_path / "a.png", size=(4, 5), mean=mean, std=std)
    np.testing.assert_allclose(image, steps(Image.fromarray(PIXELS)).numpy(), atol=1e-6)


def test_the_mean_follows_the_channel_order(tmp_path):
    Image.new("RGBA", (1, 1), (10, 20, 30, 40)).save(tmp_path / "a.png")
    assert read_image(tmp_path / "a.png", channels="bgr", pixel_max=255, mean=(3, 2, 1)).ravel().tolist() == [27, 18, 9]


@pytest.mark.parametrize("grey", [np.uint8(51), np.uint16(13107)])
@pytest.mark.parametrize(("channels", "count"), [("rgb", 3), ("gray", 1)])
def test_grey_of_either_depth(tmp_path, grey, channels, count):
    Image.fromarray(np.full((2, 3), grey)).save(tmp_path / "a.png")
    np.testing.assert_allclose(read_image(tmp_path / "a.png", channels=channels), np.full((count, 2, 3), 0.2))


def test_a_photo_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(PIXELS).save(tmp_path / "a.jpg", exif=exif)
    assert read_image(tmp_path / "a.jpg").shape == (3, 8, 6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"std": (0,)}, "positive"),
        ({"mean": (1, 2)}, "mean"),
        ({"channels": "cmyk"}, "channels"),
        ({"size": (10**7, 10**7)}, "GiB"),
        ({}, r"cannot read .*a\.png"),
    ],
)
def test_bad_input_is_refused(tmp_path, options, message):
    (tmp_path / "a.png").write_text("no picture")
    with pytest.raises(ValueError, match=message):
        read_image(tmp_path / "a.png", **options)
