"""What a trial leaves to be judged."""

from dataclasses import dataclass, field

import numpy as np

from omni_core import Deployment, StageOptions
from omni_entrypoints.config.options import FrontendOptions


@dataclass
class Take:
    """One request's speech."""

    text: str
    """The expected words: the text that was given, or else the one that the model wrote."""
    samples: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))
    codes: np.ndarray | None = None
    chunks: int = 0
    cut_off: bool = False
    error: str = ""
    heard: str = ""
    """Whisper's transcript. Empty for a take with the same text and codes as its unbatched one."""

    def follows(self, other: "Take") -> bool:
        """Whether both sampled the same words and codes, and so have to sound alike."""
        return self.text == other.text and np.array_equal(self.codes, other.codes)  # type: ignore[arg-type]


@dataclass(kw_only=True)
class Evidence:
    model: str
    whisper: str
    wav2vec2: str
    deployment: Deployment
    options: FrontendOptions
    stages: dict[str, StageOptions]
    """Each stage's effective settings."""
    task: str
    """A description of what the model was asked to do."""
    rate: int
    single: list[Take]
    """The takes that were streamed one request at a time."""
    batched: list[Take]
    whole: list[tuple[Take, Take]]
    """Takes of `single`, each with its whole counterpart."""
    whole_method: str
    numbers: Take
    """A sentence with a price and a year, heard by a recogniser that writes letters only."""
    whole_is_exact: bool = True
    """False for a vocoder whose streamed audio only approximates its whole decode."""

    @property
    def is_exact(self) -> bool:
        """Whether Omni promises that a result does not depend on the batch."""
        return all(stage.dtype == "float32" and not stage.uses_vllm for stage in self.stages.values())
