"""Video jobs. They run and are kept in the process that has the workers, so every frontend knows all of
them, and none is lost with a frontend."""

import asyncio
import errno
import itertools
import logging
import os
import re
import secrets
import shutil
import tempfile
import time
from typing import IO, Any, Literal

import msgspec

from omni_core import OmniError
from omni_core.outputs import Progress
from omni_core.request import Diffusion, Lora, Request, RgbImage
from omni_entrypoints.engine.engine import Engine
from omni_entrypoints.images.files import size_of, video_file
from omni_entrypoints.images.result import finish
from omni_entrypoints.server.http.errors import INTERNAL, HttpError
from omni_entrypoints.server.http.spool import SPARE_BYTES

LIFETIME_SECONDS = 3600
"""How long a job is kept after its end."""
MAX_UNFINISHED = 64
MAX_JOBS = 1024
MAX_BYTES = 4 << 30
READ_BYTES = 256 << 10
FREE_SOME = "Delete some with DELETE /v1/videos/ID, or wait until they expire."
log = logging.getLogger("omni")


class JobError(msgspec.Struct):
    code: str
    message: str


class VideoJob(msgspec.Struct, kw_only=True):
    """A job as its client sees it."""

    id: str
    object: str = "video"
    model: str
    prompt: str
    status: Literal["queued", "in_progress", "completed", "failed"] = "queued"
    progress: int = 0
    size: str | None = None
    seconds: str | None = None
    seed: int | None = None
    created_at: int
    completed_at: int | None = None
    expires_at: int | None = None
    error: JobError | None = None
    media_type: str = "video/mp4"
    file_name: str | None = None
    file_size: int = 0
    inference_time_s: float | None = None


class VideoJobs:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._jobs: dict[str, VideoJob] = {}
        """Oldest first, which is also the order of their ids."""
        self._numbers = itertools.count()
        self._tasks: dict[str, asyncio.Task[None]] = {}
        """Each runs its job, and then waits for it to expire. The job is forgotten when its task ends."""
        self._files: dict[str, IO[bytes]] = {}
        """They have no names, so none is left behind, however the server ends."""

    async def create(
        self, asked: Diffusion, images: list[RgbImage], lora: Lora | None, model: str
    ) -> VideoJob:
        """Returns once the request is checked and queued. One that is refused leaves no job."""
        self._require_room()
        sampling = self._engine.default_sampling_params_list
        request = Request(sampling=sampling, diffusion=asked, images=images, lora=lora)
        job = VideoJob(
            id=f"video_{next(self._numbers):08x}{secrets.token_hex(12)}",
            model=model,
            prompt=asked.prompt,
            size=f"{asked.width}x{asked.height}" if asked.width and asked.height else None,
            seconds=f"{asked.seconds:g}" if asked.seconds else None,
            created_at=int(time.time()),
        )
        refusal: asyncio.Future[OmniError | None] = asyncio.get_running_loop().create_future()
        self._jobs[job.id] = job
        task = self._tasks[job.id] = asyncio.create_task(self._live(job, [request], refusal))
        task.add_done_callback(lambda _: self._forget(job.id))
        either: list[asyncio.Future[Any]] = [refusal, task]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if refusal.done() and (error := refusal.result()):
            raise error
        return job

    async def get(self, id: str) -> VideoJob:
        if id not in self._jobs:
            message = f"There is no video {id!r:.80}. One is kept for {LIFETIME_SECONDS // 60} minutes."
            raise HttpError(404, message, "id")
        return self._jobs[id]

    async def page(self, after: str | None, limit: int, newest_first: bool) -> tuple[list[VideoJob], bool]:
        """Some jobs, and whether more follow. The job `after` may have been deleted, or have expired."""
        jobs = [*self._jobs.values()][:: -1 if newest_first else 1]
        if after is not None:
            if not re.fullmatch("video_[0-9a-f]{32}", after):
                raise HttpError(400, f"after must be the id of a video; got {after!r:.80}.", "after")
            jobs = [job for job in jobs if (job.id < after if newest_first else job.id > after)]
        return jobs[:limit], len(jobs) > limit

    async def read(self, id: str, offset: int) -> bytes:
        """A piece of a completed job's file."""
        await self.get(id)
        return os.pread(self._files[id].fileno(), READ_BYTES, offset)

    async def delete(self, id: str) -> None:
        await self.get(id)
        self._tasks[id].cancel()
        await asyncio.wait([self._tasks[id]])

    async def _live(
        self, job: VideoJob, requests: list[Request], refusal: asyncio.Future[OmniError | None]
    ) -> None:
        """It takes the request out of its list, so that a job that has ended holds no input."""
        try:
            await self._run(job, requests.pop(), refusal)
        except Exception as error:
            if not isinstance(error, OmniError):
                log.exception("Job %s met an internal error.", job.id)
                error = HttpError(500, INTERNAL)
            if not refusal.done():
                return refusal.set_result(error)
            job.status, job.error = "failed", JobError(error.error_type, str(error))
        job.completed_at = int(time.time())
        job.expires_at = job.completed_at + LIFETIME_SECONDS
        await asyncio.sleep(LIFETIME_SECONDS)

    async def _run(self, job: VideoJob, request: Request, refusal: asyncio.Future[OmniError | None]) -> None:
        def show(done: Progress) -> None:
            job.status, job.progress = "in_progress", 99 * done.step // done.steps

        began = time.monotonic()
        with self._engine.call(job.id) as call:
            await call.start(request, follows=True)  # A job is not refused for the length of its wait.
            refusal.set_result(None)
            [video] = (await finish(call, show)).videos
            data = await video_file(video)
            if self._stored() + len(data) > MAX_BYTES:
                raise HttpError(
                    429, f"The video does not fit in the {MAX_BYTES >> 20} MiB that are kept. {FREE_SOME}"
                )
            job.file_size = len(data)
            try:
                self._files[job.id] = await asyncio.to_thread(_to_disk, data)
            except OSError as error:
                job.file_size = 0
                raise HttpError(
                    503, f"The server cannot store the video ({error.strerror}). See its TMPDIR."
                ) from None
        job.status, job.progress, job.inference_time_s = "completed", 100, time.monotonic() - began
        job.size, job.seconds = size_of(video.pixels), f"{len(video.pixels) / video.fps:g}"
        job.seed, job.file_name = video.seed, f"{job.id}.mp4"

    def _require_room(self) -> None:
        if sum(job.completed_at is None for job in self._jobs.values()) >= MAX_UNFINISHED:
            raise HttpError(429, f"The server has {MAX_UNFINISHED} unfinished videos. Try again later.")
        if len(self._jobs) >= MAX_JOBS or self._stored() >= MAX_BYTES:
            raise HttpError(429, f"The server keeps {MAX_JOBS} videos, or {MAX_BYTES >> 20} MiB. {FREE_SOME}")

    def _stored(self) -> int:
        return sum(job.file_size for job in self._jobs.values())

    def _forget(self, id: str) -> None:
        del self._jobs[id], self._tasks[id]
        if file := self._files.pop(id, None):
            file.truncate(0)  # A frontend that was forked meanwhile holds it open too.
            file.close()


def _to_disk(data: bytes) -> IO[bytes]:
    if shutil.disk_usage(tempfile.gettempdir()).free < len(data) + SPARE_BYTES:
        raise OSError(errno.ENOSPC, "its disk is nearly full")
    file = tempfile.TemporaryFile()  # noqa: SIM115
    file.write(data)
    file.flush()
    return file
