import pytest

from tests.knowledge.textures import train_clip


@pytest.fixture(scope="session")
def clip_directory(tmp_path_factory):
    """The directory of a CLIP that was trained on the synthetic textures, as a value for `encoder`."""
    return str(train_clip(tmp_path_factory.mktemp("texture_clip")))
