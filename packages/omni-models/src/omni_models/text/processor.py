"""Plans requests for a model that reads and writes only text."""

from collections.abc import Mapping

from omni_core.deployment import Deployment
from omni_core.errors import InvalidRequestError
from omni_core.pipeline import Processor
from omni_core.request import Leg, Plan, Request
from omni_models.processing.chat import PromptBuilder, check_sampling
from omni_models.text.config import Config
from omni_models.text.messages import ThinkerInput


class TextProcessor(Processor):
    def __init__(self, config: Config, deployment: Deployment) -> None:
        self._builder = PromptBuilder(
            config.tokenizer_folder, config.model.vocab_size, deployment.default_chat_template_kwargs
        )

    @property
    def tokenizer(self) -> object:
        return self._builder.tokenizer

    @property
    def calls_tools(self) -> bool:
        return self._builder.calls_tools

    def plan(self, request: Request, max_model_len: Mapping[str, int]) -> Plan:
        if request.modalities is not None and set(request.modalities) != {"text"}:
            raise InvalidRequestError(
                "This model only writes text: modalities must be ['text'].", "modalities"
            )
        (sampling,) = request.sampling
        check_sampling(sampling)
        ids = self._builder.ids(request, max_model_len["thinker"])
        input = ThinkerInput(ids=ids, constraints=self._builder.constraints(request, ids))
        return Plan(
            legs=[Leg("thinker", input, sampling, output=True)],
            prompt_token_ids=ids,
            reply_prefix=self._builder.reply_prefix(request, ids),
        )
