"""An intake's splits as MLflow's data sets."""

import json
from collections.abc import Sequence
from pathlib import PurePosixPath

from mlflow.entities import Dataset, DatasetInput, InputTag

from filterloop.config.task import DataConfig, ValidationSet, is_generated, is_url
from filterloop.privacy import without_credentials
from filterloop.records.intake import Splits
from filterloop.store.digests import Digests

_CONTEXTS = {"train": "training", "validation": "validation", "test": "test"}
_DIGEST_LENGTH = 32
_LONGEST_NAME = 200
_MOST_SOURCES = 20


def dataset_inputs(data: DataConfig, splits: Splits, digests: Digests) -> list[DatasetInput]:
    """Each digest covers the samples that intake kept, so it also reflects limits and rows set aside."""
    report, inputs = splits.report, []
    counts = {"train": report.train, "validation": sum(report.validation.values()), "test": report.test}
    specs: dict[str, list[ValidationSet | None]] = {
        "train": [data.train],
        "validation": list(data.validation.values()),
        "test": [data.test],
    }
    for split in filter(counts.get, counts):
        # A count or a share is held out of the training files.
        files = (source for spec in specs[split] for source in (spec if isinstance(spec, list) else data.train))
        sources = list(dict.fromkeys(map(_public, files))) or [_public(data.train[0])]
        more = f" and {len(sources) - 1} more" if len(sources) > 1 else ""
        name = f"{PurePosixPath(sources[0]).name[:_LONGEST_NAME]}{more} ({split})"
        digest = digests.file(splits.file(split))[:_DIGEST_LENGTH]
        dataset = Dataset(name, digest, *_source(sources), profile=json.dumps({"num_rows": counts[split]}))
        inputs.append(DatasetInput(dataset, [InputTag("mlflow.data.context", _CONTEXTS[split])]))
    return inputs


def _public(source: str) -> str:
    if not is_url(source):
        return source
    address, mark, split = source.partition("#") if source.startswith("hf://") else (source, "", "")
    return "::".join(map(without_credentials, address.split("::"))) + mark + split


def _source(sources: Sequence[str]) -> tuple[str, str]:
    """Return the source's type and JSON. MLflow holds one address, under a key that depends on the type."""
    first = sources[0]
    kind = first.partition(":")[0].replace("https", "http") if is_url(first) or is_generated(first) else "local"
    return kind[:_DIGEST_LENGTH], json.dumps(
        {"url" if kind == "http" else "uri": first, "all": sources[:_MOST_SOURCES]}
    )
