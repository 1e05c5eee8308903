"""Video jobs: their files, their bounds, and several frontends."""

from contextlib import contextmanager

import httpx
import numpy as np
import psutil
import pytest

from omni_entrypoints import video_to_ndarrays
from omni_entrypoints.inputs.media.sources import Access
from omni_entrypoints.server.images import jobs
from omni_entrypoints.server.settings import Settings
from testing.harness.serving import attached, forked, refusal, until
from testing.media.media_files import image_bytes, noise

PATH = "/v1/videos"
ASKED = {"prompt": "a cat", "seed": 1, "num_inference_steps": 3, "num_frames": 5}
FORM = ASKED | {"size": "48x32", "fps": 10}
LONG = FORM | {"num_inference_steps": 200, "size": "256x256"}


@pytest.fixture
def http(filmer):
    with attached(filmer, "tiny") as client:
        yield client


def created(http, form=FORM):
    return f"{PATH}/{http.post(PATH, data=form).raise_for_status().json()['id']}"


def reaches(http, url, *statuses):
    return until(
        lambda: (job := http.get(url).json())["status"] in (statuses or ("completed", "failed")) and job
    )


@contextmanager
def paused(omni):
    omni.pause_generation(mode="keep")
    try:
        yield
    finally:
        omni.resume_generation()


def test_a_job_gives_the_video_of_a_direct_call(http, direct, monkeypatch, tmp_path):
    monkeypatch.setattr(jobs, "READ_BYTES", 1000)
    job = reaches(http, url := created(http))
    assert job.items() >= {"status": "completed", "progress": 100, "size": "48x32", "seconds": "0.5"}.items()
    assert job["expires_at"] == job["completed_at"] + 3600
    content, at_once = http.get(f"{url}/content"), http.post(f"{PATH}/sync", json=FORM)
    assert content.headers["content-type"] == "video/mp4" and content.content == at_once.content
    (tmp_path / "video.mp4").write_bytes(content.content)
    frames = video_to_ndarrays(tmp_path / "video.mp4")
    # The file halves the resolution of colour, of which these frames are full.
    errors = [
        np.abs(
            (frames - direct("wan", **ASKED | {"seed": seed}, height=32, width=48)) @ [0.21, 0.72, 0.07]
        ).mean()
        for seed in (1, 2)
    ]
    assert errors[0] < errors[1] / 4


def test_jobs_are_listed_in_pages(http):
    ids = [created(http).rpartition("/")[2] for _ in range(3)]
    first = http.get(PATH, params={"limit": 2}).json()
    rest = http.get(PATH, params={"after": first["last_id"]}).json()
    assert [job["id"] for job in first["data"] + rest["data"]] == ids[::-1]
    assert (first["has_more"], rest["has_more"]) == (True, False)
    assert http.get(PATH, params={"order": "asc"}).json()["first_id"] == ids[0]
    assert "limit" in refusal(http.get(PATH, params={"limit": 101}))
    assert "id of a video" in refusal(http.get(PATH, params={"after": "1"}))
    assert http.delete(f"{PATH}/{ids[1]}").is_success  # As a client does that deletes while it lists.
    for order, next_id in (("desc", ids[0]), ("asc", ids[2])):
        page = http.get(PATH, params={"after": ids[1], "order": order}).json()
        assert [job["id"] for job in page["data"]] == [next_id]


def test_a_job_is_cancelled_when_it_is_deleted(http, filmer):
    assert 0 <= reaches(http, url := created(http, LONG), "in_progress")["progress"] < 100
    assert http.get(f"{url}/content").status_code == 404
    assert http.delete(url).json()["deleted"] and http.get(url).status_code == 404
    assert filmer._engine.orchestrator.request_counts() == (0, 0)


def test_a_job_that_a_pause_aborts_has_failed(http, filmer):
    reaches(http, url := created(http, LONG), "in_progress")
    filmer.pause_generation()
    filmer.resume_generation()
    assert "aborted" in reaches(http, url)["error"]["message"]
    assert http.get(f"{url}/content").status_code == 422


def test_a_bad_request_leaves_no_job(http):
    for fields, cause in (
        ({"num_frames": 10_000}, "num_frames"),
        ({"num_outputs_per_prompt": 2}, "must be 1"),
        ({"generate_sound": True}, "generate_sound"),
        ({"input_reference[file_id]": "file-1"}, "file_id"),
    ):
        assert cause in refusal(http.post(PATH, data=FORM | fields))
    assert "takes none" in refusal(
        http.post(PATH, data=FORM, files={"input_reference": image_bytes(noise())})
    )
    assert "/v1/videos" in refusal(http.post("/v1/images/generations", json={"prompt": "a cat"}))
    assert http.post(PATH, data=FORM, headers={"origin": "http://other.test"}).status_code == 403
    assert http.get(PATH).json()["data"] == []


def test_jobs_are_bounded_and_none_is_dropped_for_another(http, filmer, monkeypatch):
    with monkeypatch.context() as patch, paused(filmer):
        patch.setattr(jobs, "MAX_UNFINISHED", 1)
        url = created(http)
        assert http.post(PATH, data=FORM).status_code == 429
    size = reaches(http, url)["file_size"]
    for limit, value in (("MAX_JOBS", 1), ("MAX_BYTES", size)):
        with monkeypatch.context() as patch:
            patch.setattr(jobs, limit, value)
            assert http.post(PATH, data=FORM).status_code == 429
    monkeypatch.setattr(jobs, "MAX_BYTES", size + 1)
    assert "does not fit" in reaches(http, created(http))["error"]["message"]
    assert len(http.get(f"{url}/content").content) == size
    http.delete(url)
    assert reaches(http, created(http))["status"] == "completed"


def test_a_file_has_no_name_and_is_closed_when_it_expires(http, monkeypatch, tmp_path):
    files, to_disk = [], jobs._to_disk
    monkeypatch.setattr(jobs, "_to_disk", lambda data: files.append(to_disk(data)) or files[-1])
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(jobs, "LIFETIME_SECONDS", 1)
    url = created(http)
    until(lambda: files)
    assert not [*tmp_path.iterdir()]
    until(lambda: http.get(url).status_code == 404)
    assert files[0].closed


def test_a_job_outlives_the_frontend_that_took_it(filmer):
    settings = Settings(model="tiny", names=("tiny",), access=Access(None))
    with (
        forked(filmer._engine, settings, 2) as server,
        httpx.Client(
            base_url=f"http://127.0.0.1:{server.port}", headers={"connection": "close"}, timeout=60
        ) as http,
    ):
        reaches(http, created(http))  # The frontends' replacements are forks of a process that has encoded.
        with paused(filmer):
            url = created(http)
            assert "num_frames" in refusal(http.post(PATH, data=FORM | {"num_frames": 10_000}))
            first = [psutil.Process(one.pid) for one in server._processes.values()]
            for frontend in first:
                frontend.kill()
            until(lambda: not any(frontend.is_running() for frontend in first))
        job = reaches(http, url)
        assert len(http.get(f"{url}/content").content) == job["file_size"] > 0
        assert http.get(f"/v1/omni/requests/{job['id']}").is_success
        assert http.delete(url).is_success and http.get(url).status_code == 404
