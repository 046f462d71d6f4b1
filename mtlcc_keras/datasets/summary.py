"""The text summary of a dataset."""

import numpy as np

from mtlcc_keras.core.errors import format_list
from mtlcc_keras.datasets.metadata import DatasetMetadata, Split
from mtlcc_keras.reporting.tables import format_text_table


def summarize_dataset(metadata: DatasetMetadata) -> str:
    """Return the summary that `prepare` and `info` print."""
    size_suffix = f" of {metadata.tile_size} px" if metadata.tile_size else ""
    unit = "pixels" if metadata.kind == "tiles" else "parcels"
    splits = metadata.splits
    class_counts = {split: summary.class_counts for split, summary in splits.items()}
    lines = [
        f"{'Simulated dataset' if metadata.simulated else 'Dataset'} of {metadata.kind}{size_suffix}, "
        f"from {metadata.source}",
        f"Splits: {format_list(f'{split} {summary.size:,}' for split, summary in splits.items())}",
        f"Bands: {', '.join(metadata.bands)}" + (f" ({metadata.level})" if metadata.level else ""),
        f"Seasons: {format_list(f'{season.name} ({season.start} to {season.end})' for season in metadata.seasons)}",
        f"Dates: up to {max(summary.most_dates for summary in splits.values())}",
        *([f"Scenes were read with {metadata.filters}"] if metadata.filters else []),
        format_text_table(
            ["id", "class", *(f"{split} {unit}" for split in splits)],
            [
                [str(crop.id), crop.name, *(int(count[index]) for count in class_counts.values())]
                for index, crop in enumerate(metadata.classes)
            ],
        ),
        *(f"Note: {count:,} {note}" for note, count in metadata.notes.items()),
    ]
    total_counts = np.sum(list(class_counts.values()), axis=0)
    messages: dict[Split, str] = {
        "train": "no training labels for {}, which therefore cannot be learned",
        "test": "no test labels for {}, whose recall therefore cannot be measured",
    }
    for split, message in messages.items():
        if split in class_counts and len(missing := np.flatnonzero((total_counts > 0) & (class_counts[split] == 0))):
            lines.append(f"Note: {message.format(format_list(metadata.classes[index].name for index in missing))}")
    return "\n".join(lines)
