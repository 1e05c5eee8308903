"""A text model's one stage with its processor, driven by direct calls."""

from omni_core import Deployment, SamplingParams, StageOptions
from omni_core.outputs import Finished, Text
from omni_core.request import Request
from omni_core.stage import Job
from omni_models.text import family
from testing.checkpoints import tiny_caller, tiny_text
from testing.harness import stages

END = 257
"""The end token of `write_babbler`'s model."""


def write_babbler(folder):
    """Random weights behind `tiny_caller`'s tokenizer of bytes and tags, with a few ids that it lacks."""
    tiny_caller.write(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    return tiny_text.write(folder, vocab_size=288, eos_token_id=END, max_position_embeddings=1024, **sizes)


class TextStage:
    def __init__(self, folder, **options):
        deployment = Deployment(defaults=StageOptions(load_format=options.get("load_format", "auto")))
        pipeline = family.pipeline(family.fetch(str(folder), deployment), deployment)
        self.runner = stages.start(pipeline.stages[0], **{"dtype": "float32"} | options)
        self.processor, self._count = pipeline.processor(), 0

    def job(self, request=None, **sampling):
        """`request` has the fields of a `Request`, or is a prompt's ids."""
        fields = request if isinstance(request, dict) else {"prompt_token_ids": request or [40, 41, 42]}
        request = Request(sampling=[SamplingParams(**sampling).checked()], **fields)
        [leg] = self.processor.plan(request, {"thinker": 1024}).legs
        self._count += 1
        return Job(self._count, leg.input, leg.sampling, stage="thinker")

    def run(self, *jobs):
        stages.drive(self.runner, jobs)
        return jobs

    def answer(self, request=None, **sampling):
        [job] = self.run(self.job(request, **sampling))
        for error in stages.notices(job, Exception):
            raise error
        return job


def tokens_of(job):
    return [token for chunk in stages.notices(job, Text) for token in chunk.token_ids]


def text_of(job):
    return "".join(chunk.text for chunk in stages.notices(job, Text))


def reason_of(job):
    assert not stages.notices(job, Exception), stages.notices(job, Exception)
    return stages.notices(job, Finished)[0].reason
