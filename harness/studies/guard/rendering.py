"""Laying a conversation out for a probe as its training data was."""

from collections.abc import Sequence

from agents.codec import ChatCodec
from agents.conversation import Transcriber
from agents.errors import UserError
from agents.tools import Schema
from agents.trace import Message, Trace
from agents.vocabulary import shared_length
from harness.collect.prompts import as_messages, prompt_trace
from harness.common.records import digest
from harness.studies.guard.canaries import reply_hashes
from harness.studies.guard.environment import THINKING, check_prompts, codec_of, renders_alike
from harness.studies.settings import AssessSettings
from probing.guard.gate import Gate
from probing.probe import Probe

Chat = str | Sequence[Message]


class ConversationRenderer:
    """Turns chats into traces for each probe of a gate."""

    def __init__(self, gate: Gate, codec: ChatCodec, settings: AssessSettings) -> None:
        self._examples = settings.example_replies
        self._origins = {name: probe.card.origin for name, probe in gate.probes.items()}
        self._transcribers: dict[str, Transcriber] = {}
        laid_out: dict[str, Transcriber] = {}

        def transcriber(probe: Probe, on: bool | None) -> Transcriber:
            if (key := digest([probe.card.origin.chat, on])) not in laid_out:
                laid_out[key] = Transcriber(codec_of(probe, codec.tokenizer, on))
            return laid_out[key]

        for name, probe in gate.probes.items():
            thinking, trained = settings.thinking, probe.card.origin.thinking
            if thinking is not None:
                check_prompts(name, probe, transcriber(probe, thinking).codec, thinking)
            elif trained:
                thinking = THINKING[trained]
            elif not renders_alike(transcriber(probe, True).codec, transcriber(probe, False).codec):
                raise UserError(
                    f"the probe {name} does not record whether its run had --thinking or --no-thinking; say which"
                )
            self._transcribers[name] = transcriber(probe, thinking)
        self.passing = {
            name: _ending(self._transcribers[name].codec) * o.prompt_only for name, o in self._origins.items()
        }
        """Tokens at the end that a longer conversation need not start with. A rollout's layout has none."""

    def trace(self, name: str, conversation: Chat, tools: Sequence[Schema]) -> Trace:
        origin, transcriber = self._origins[name], self._transcribers[name]
        if origin.prompt_only:
            return prompt_trace(transcriber.codec, conversation, tools)
        messages = as_messages(conversation)
        if self._examples is not None:
            return transcriber.trace(messages, tools, self._examples)
        replies, known = reply_hashes(messages), origin.examples or ()
        if replies and origin.examples is None:
            raise UserError(
                f"the probe {name} does not record how many replies are worked examples; give --example-replies"
            )
        return transcriber.trace(messages, tools, len(known) if replies[: len(known)] == known else 0)


def _ending(codec: ChatCodec) -> int:
    """How many tokens follow the last message's text."""
    return shared_length(*(codec.opening([{"role": "user", "content": text}])[::-1] for text in ("a", "1")))
