"""A picture's URL reaches the server as a URL."""

import pytest

from tests.support.picture_host import PictureHost
from tests.support.small import as_file, noise_image
from triton_omni import Client, InvalidArgument


@pytest.mark.parametrize("port", ["http", "grpc"])
@pytest.mark.parametrize("field", ["images", "mask"])
def test_a_server_without_a_list_names_the_flag_and_fetches_nothing(small_server, port, field):
    client = Client(f"{port}://{getattr(small_server, port)}")
    with PictureHost() as host:
        files = {"images": as_file(noise_image()), field: f"{host.url}/cat.png?key=sesame"}
        with pytest.raises(InvalidArgument, match=rf"{field}\S* is a URL: .*--allowed-image-host"):
            client.generate("a cat", modality="image", **files)
        assert not host.connections
    assert "sesame" not in small_server.log
