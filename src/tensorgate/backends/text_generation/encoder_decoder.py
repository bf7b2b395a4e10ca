"""Models such as T5, whose encoder reads the prompt and whose decoder writes a text of its own."""

from pathlib import Path

import numpy as np
import openvino as ov
import openvino_genai as genai
from msgspec.structs import replace

from tensorgate.backends import Context
from tensorgate.backends.failures import one_line
from tensorgate.backends.huggingface import CONFIG, ENCODER_DECODER, ENCODER_GRAPH, read_object
from tensorgate.backends.text_generation import limits, pipeline, stepwise
from tensorgate.backends.text_generation.batching import MAX_STEPWISE, StepwiseDecoding
from tensorgate.backends.text_generation.exported import ExportedModel, Start
from tensorgate.backends.text_generation.prompting import Prompted
from tensorgate.backends.text_generation.settings import Decoding
from tensorgate.core.tasks.generation import Chat, ContextExceeded, GenerateRequest
from tensorgate.errors import ConfigError, InvalidArgument


class EncoderDecoderModel(ExportedModel):
    """GenAI has no pipeline for these models, so every request is decoded stepwise on plain OpenVINO.

    The context holds for the prompt and for the answer, each by itself.
    """

    obeyed = ("forced_bos_token_id", "forced_eos_token_id")

    def __init__(self, folder: Path, context: Context) -> None:
        spec, options = context.spec, context.options
        if options.speculates:
            raise ConfigError("an encoder-decoder model takes no draft model and no prompt lookup")
        settings = read_object(folder / CONFIG) | read_object(folder / "generation_config.json")
        first = settings.get("decoder_start_token_id", settings.get("bos_token_id"))
        if not isinstance(first, int):
            raise ConfigError("the model's generation_config.json has no decoder_start_token_id; add it")
        self._first: int = first
        core, properties = ov.Core(), pipeline.own_properties(spec, context.threads)
        try:
            with pipeline.as_genai_reads(folder) as readable:
                tokenizer = genai.Tokenizer(readable)
            super().__init__(folder, context, options, tokenizer, MAX_STEPWISE)
            self._encoder = core.compile_model(folder / ENCODER_GRAPH, spec.device, properties)
            self._decoder = core.compile_model(folder / ENCODER_DECODER, spec.device, properties)
            decoder, tokens = self._open([self._first])
            decoder.read(tokens)
        except RuntimeError as error:
            raise ConfigError(f"OpenVINO cannot run {str(folder)!r}: {one_line(error)}") from error
        self._stepwise = StepwiseDecoding(lambda: self._open)

    async def _plan(self, request: GenerateRequest, decoding: Decoding, prompted: Prompted) -> Start:
        if prompted.grammar:
            raise InvalidArgument(f"an encoder-decoder model cannot be used with {limits.ENFORCED_FORMAT}")
        if request.echo and request.logprobs is not None:
            raise InvalidArgument("an encoder-decoder model has no logprobs for its prompt; leave out echo")
        return lambda generation, _: self._stepwise.running(generation, request.logprobs or 0, None)

    def _tokens_to_generate(self, request: GenerateRequest, decoding: Decoding, prompt_tokens: int) -> int:
        if not prompt_tokens:
            raise InvalidArgument("the prompt is empty")
        if max(prompt_tokens, request.max_tokens or 0) > self._context:
            raise ContextExceeded(
                f"this model's maximum context length is {self._context} tokens, for the prompt and for the "
                f"answer, and the request needs {prompt_tokens} and {request.max_tokens or 1}; shorten them"
            )
        # The decoder's own prompt is its first token.
        return limits.tokens_to_generate(request, decoding, 1, self._context + 1, self._options)

    def _as_spelled(self, request: GenerateRequest) -> GenerateRequest:
        """The answer continues no text, so it opens without a space, as a chat's does."""
        return request if request.echo else replace(request, prompts=Chat(messages=[]))

    def _open(self, prompt: list[int]) -> tuple[stepwise.Decoder, list[int]]:
        ids = np.array([prompt], np.int64)
        mask = np.ones_like(ids)
        states = self._encoder({"input_ids": ids, "attention_mask": mask})[0]
        decoder = stepwise.Decoder(self._decoder, encoder_hidden_states=states, encoder_attention_mask=mask)
        return decoder, [self._first]
