"""The counts that a compiled function keeps."""

from dataclasses import dataclass, field


@dataclass
class CompileStats:
    """How the calls of a compiled function were served.

    Attributes
    ----------
    recordings : int
        Calls that ran eagerly and were recorded.
    replays : int
        Calls that a plan served.
    eager_calls : int
        Calls that ran eagerly and gave no plan.
    reasons : list of str
        Why they did, each reason once.
    """

    recordings: int = 0
    replays: int = 0
    eager_calls: int = 0
    reasons: list[str] = field(default_factory=list)
