"""A stub for a stage that is left out, so that the other stages keep their numbers."""

from typing import NoReturn

from omni_core.runners.oneshot import OneShotModel, OneShotRunner
from omni_core.stage import Job, StageContext


class LeftOutModel(OneShotModel):
    def run(self, item: object) -> NoReturn:
        raise RuntimeError("This stage was left out.")

    def deliver(self, job: Job, result: object) -> None:
        pass


def build(context: StageContext) -> OneShotRunner:
    return OneShotRunner(context, LeftOutModel)
