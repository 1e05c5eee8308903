"""The examples that make a video from text. docs/guide/migration.md says which need a change."""

import pytest

from omni_entrypoints import video_to_ndarrays
from programs import Checkout
from releases import VIDEO_EXAMPLES

SMALL = ["--height", "32", "--width", "64", "--num-frames", "5", "--num-inference-steps", "3"]
SERVING = "0.20.0/examples/online_serving/text_to_video"


def saved(checkout):
    frames = video_to_ndarrays(checkout.folder / "wan22_output.mp4")
    assert frames.std()
    return frames.shape[:3]


@pytest.mark.parametrize("name", [name for name in VIDEO_EXAMPLES if name.endswith(".py")])
def test_the_offline_script_runs_once_it_expects_a_video(name, checkout):
    script = checkout.copy(name)
    before, after = script.read_text().split('final_output_type != "image"')
    script.write_text(f'{before}final_output_type != "video"{after}')
    assert checkout.run("python", script, *SMALL, seconds=300) == 0, checkout.output
    assert saved(checkout) == (5, 32, 64)


def test_the_launcher_serves_the_curl_client(checkout, tmp_path_factory, environment):
    client = Checkout(tmp_path_factory.mktemp("client"), environment, checkout.port)
    with checkout.started("bash", checkout.copy(f"{SERVING}/run_server.sh")) as server:
        checkout.wait_for(server, f"http://127.0.0.1:{checkout.port}/health")
        script = client.copy(f"{SERVING}/run_curl_text_to_video.sh")
        assert client.run("bash", script, seconds=300) == 0, client.output
    assert saved(client) == (32, 480, 832)
