"""What `lorafleet verify` found, and how it says so."""

from dataclasses import dataclass

from lorafleet_cluster.tools.answers import Comparison

MOST_SHOWN = 2  # of each kind, since one cause shows in most prompts


@dataclass(frozen=True)
class Gaps:
    """The largest differences from PEFT's log-probabilities in float32."""

    num_compared: int
    error: float
    tolerance: float
    base_error: float  # for the base model alone


@dataclass(frozen=True)
class Verdict:
    label: str
    conditions: list[str]  # what it was compared with
    gaps: Gaps
    answers: Comparison

    @property
    def is_exact(self) -> bool:
        gaps = self.gaps
        return gaps.error <= gaps.tolerance < gaps.base_error and not self.answers.differences

    def __str__(self) -> str:
        gaps, answers = self.gaps, self.answers
        ties = f", following the fleet at {answers.num_ties} near-ties" if answers.num_ties else ""
        lines = [
            f"{self.label} {self._finding}.",
            *self.conditions,
            f"Over {gaps.num_compared} log-probabilities the fleet is at most {gaps.error:.1e} "
            f"away, and may be {gaps.tolerance:.1e}. The base model is {gaps.base_error:.1e} away.",
            f"Prompt ids, text and stop were compared for {answers.num_texts} texts, "
            f"{answers.num_chats} chats and {answers.num_forced} forced tokens{ties}. "
            f"Answers that differ: {len(answers.differences)}.",
        ]
        for kind in self._kinds:
            lines += [str(each) for each in answers.differences if each.kind == kind][:MOST_SHOWN]
        return "\n".join(lines)

    @property
    def _kinds(self) -> list[str]:
        return sorted({difference.kind for difference in self.answers.differences})

    @property
    def _finding(self) -> str:
        others = ["log-probabilities"] * (self.gaps.error > self.gaps.tolerance) + self._kinds
        if others:
            return f"does NOT match PEFT and transformers: other {', other '.join(others)}"
        if self.is_exact:
            return "matches PEFT and transformers"
        return "cannot be told from its base on these prompts. Try others with --prompt"
