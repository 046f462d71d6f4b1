"""The result of `explain` and the schema of `explanation.json`."""

from mtlcc_keras.core.records import Kind, Record, VersionedRecord
from mtlcc_keras.reporting.tables import format_text_table

RESULT_FILE = "explanation.json"
PAGE_FILE = "explanation.html"


class CloudShare(Record):
    """The share of the gradient magnitude or of the attention weights on cloudy dates.

    Attributes:
        head: The one-based index, for a single attention head.
        share: The mean over pixels or parcels.
        even: The share under a uniform distribution over the dates.
        ratio: `share / even`. Below 1, cloudy dates are down-weighted.
        low: The lower bound of the ratio's 95 % bootstrap interval over examples. NaN with fewer than 5 examples.
        untrained: The ratio of the same architecture with random weights, as a control.
    """

    name: str
    head: int | None = None
    share: float
    even: float
    ratio: float
    low: float
    high: float
    untrained: float = float("nan")


class CloudChange(Record):
    """The effect of one perturbation of the series on the predictions.

    Attributes:
        changed: The fraction of pixels or parcels whose predicted class changes.
        probability_shift: The mean absolute change in the probability of the originally predicted class.
        accuracy: Over the labeled pixels or parcels.
    """

    name: str
    changed: float
    probability_shift: float
    accuracy: float


class CloudCell(Record):
    """The gate or state of a recurrent cell that is most correlated with clouds. `cell` is zero-based."""

    layer: str
    cell: int
    signal: str
    correlation: float


class CloudTest(Record):
    """The result of the cloud test.

    Attributes:
        source: A description of the source of the cloud labels.
        observations: The number of valid observations (one pixel or parcel on one date) with a cloud label.
        unknown: The number without a cloud label. They are excluded from the shares and are never removed.
        cells: The ten recurrent cells with the highest absolute correlation with clouds.
        untrained_correlation: The highest absolute correlation in the same architecture with random weights.
    """

    source: str
    observations: int
    unknown: int
    cloudy_share: float
    shares: tuple[CloudShare, ...]
    changes: tuple[CloudChange, ...]
    cells: tuple[CloudCell, ...]
    untrained_correlation: float

    def __str__(self) -> str:
        lines = [f"Cloudy by {self.source}: {self.cloudy_share:.1%} of {self.observations:,} observations"]
        if rows := [list(share.model_dump(exclude={"head"}).values()) for share in self.shares if not share.head]:
            lines.append(
                format_text_table(["on clouds", "share", "if uniform", "ratio", "95 % from", "to", "untrained"], rows)
            )
        changes = [[change.name, change.changed, change.accuracy] for change in self.changes]
        lines.append(format_text_table(["series", "classes changed", "accuracy"], changes))
        for cell in self.cells[:1]:
            lines.append(
                f"Most correlated with clouds: {cell.signal} of cell {cell.cell} in {cell.layer}, "
                f"r = {cell.correlation:.2f} (untrained: up to {self.untrained_correlation:.2f})"
            )
        return "\n".join(lines)


class Explanation(VersionedRecord):
    """The return value of `explain`.

    Attributes:
        examples: The number of tiles or parcels in the sample.
        shown: The id and season of each plotted example. Their files are numbered from 1.
        clouds: None if the cloud test was skipped. `notes` then gives the reason.
        figures: The names of the PNG files in `figures/`.
    """

    model: str
    kind: Kind
    split: str
    simulated: bool
    examples: int
    shown: tuple[tuple[str, str], ...]
    clouds: CloudTest | None
    notes: tuple[str, ...]
    figures: tuple[str, ...]

    def __str__(self) -> str:
        data = f"{self.examples:,} {'simulated ' * self.simulated}{self.kind}"
        source = "all splits" if self.split == "all" else f"the {self.split} split"
        lines = [f"{self.model} on {data} of {source}: {len(self.figures)} figures"]
        return "\n".join(
            [*lines, *([str(self.clouds)] if self.clouds else []), *(f"Note: {note}" for note in self.notes)]
        )
