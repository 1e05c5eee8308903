"""`omni verify`. `trial` records and transcribes speech, `checks` judges it, and `report` makes the table."""

import logging
from typing import Annotated, Any

from typer import Argument, Exit, Option

from omni_entrypoints.cli import flags
from omni_entrypoints.cli.logs import log_to_stderr
from omni_entrypoints.config.options import DEFAULT_MODEL

WHISPER = "openai/whisper-small"
WAV2VEC2 = "facebook/wav2vec2-base-960h"


@flags.with_engine_flags
def verify(
    model: Annotated[str, Argument(help=flags.MODEL_HELP)] = DEFAULT_MODEL,
    *,
    whisper: Annotated[str, Option(help="The Whisper model that listens. It runs on the CPU.")] = WHISPER,
    wav2vec2: Annotated[str, Option(help="The wav2vec2 model that listens to numbers.")] = WAV2VEC2,
    voice: flags.Voice = None,
    instructions: flags.Instructions = None,
    ref_audio: flags.RefAudio = None,
    ref_text: flags.RefText = None,
    seed: Annotated[int, Option(help="Of every request.")] = 0,
    keywords: dict[str, Any],
) -> None:
    """Check that a model speaks well, and print a table for a bug report."""
    from omni_entrypoints.cli.verify import checks, report, trial

    log_to_stderr(logging.WARNING)
    evidence = trial.run(
        model, keywords, whisper, wav2vec2, trial.VoiceOptions(voice, instructions, ref_audio, ref_text, seed)
    )
    results = checks.judge(evidence)
    print(report.markdown(evidence, results), flush=True)
    if checks.failed(results):
        raise Exit(1)
