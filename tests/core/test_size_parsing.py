import pytest

from repvit_deploy.core.spec import parse_size


@pytest.mark.parametrize("text", ["640x480", "640,480", "640X480", " 640, 480"])
def test_parse_size_returns_height_then_width(text):
    assert parse_size(text) == (640, 480)
