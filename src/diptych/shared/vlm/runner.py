"""What is asked of a way to run a model. Shapes: N tokens of replies, vocabulary V."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from diptych.models.decoding import Hypothesis, Rules
from diptych.shared.vlm.template import Prompt

OnToken = Callable[[int, int], None]  # gets a prompt's number and its next token


@dataclass(frozen=True)
class Search:
    rules: Rules
    beams: int = 1
    length_penalty: float = 0.0
    draws: Tensor | None = None  # [prompts,max_length+1] uniform numbers, if it samples
    temperature: float = 1.0
    top_p: float = 1.0


class Runner(ABC):
    @abstractmethod
    def length(self, prompt: Prompt) -> int:
        """In tokens, with its images'."""

    @abstractmethod
    def reply_logits(self, prompts: Sequence[Prompt]) -> Tensor:
        """[N,V] that predict the tokens of their replies, and no others."""

    @abstractmethod
    def write(self, prompts: Sequence[Prompt], search: Search, on_token: OnToken | None = None) -> list[Hypothesis]:
        """A greedy reply's score is its log-probability. Only one beam can be streamed."""
