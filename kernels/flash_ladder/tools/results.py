"""Recorded results: for each stage, what was found, on which machine, and for which source."""

import json
from pathlib import Path
from typing import Any

from flash_ladder import ladder
from flash_ladder.compiling import fingerprint
from flash_ladder.tools import machine

VERSION = 1
PARITY, PROOFS, BREAKS = "parity.json", "proofs.json", "breaks.json"
SPEED, MODELS, MODS = "speed.json", "models.json", "mods.json"
OPTIONS, WIDE = "options.json", "wide.json"
SPEEDS = SPEED, MODELS, MODS, OPTIONS, WIDE

Record = dict[str, Any]


def read(path: Path) -> dict[str, Record]:
    """The records by stage name. A file that does not exist has none."""
    if not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
        version, records = content["version"], content["stages"]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is not a file of results: {error!r}") from error
    if version != VERSION:
        raise ValueError(f"{path} has format {version}, and this version reads {VERSION}")
    return records


def stamped(records: dict[ladder.Stage, Record], here: Record | None = None) -> dict[str, Record]:
    """`here` describes the machine, if its GPU is not what matters."""
    here = here or machine.describe()
    return {
        stage.name: {"fingerprint": fingerprint.of_stage(stage), "machine": here, **record}
        for stage, record in records.items()
    }


def dumps(records: dict[str, Record]) -> str:
    return json.dumps({"version": VERSION, "stages": records}, indent=1) + "\n"


def update(path: Path, records: dict[ladder.Stage, Record], here: Record | None = None) -> None:
    """Replace these stages' records, and keep the others."""
    write(path, read(path) | stamped(records, here))


def write(path: Path, records: dict[str, Record]) -> None:
    text = dumps(records)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".draft")
    draft.write_text(text)
    draft.replace(path)


def is_stale(name: str, record: Record) -> bool:
    return record["fingerprint"] != fingerprint.of_stage(ladder.STAGES[name])
