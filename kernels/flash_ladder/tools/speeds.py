"""Each stage's recorded speed, as the README and `run --list` give it."""

from pathlib import Path

from flash_ladder import ladder
from flash_ladder.ladder import Stage
from flash_ladder.tools import grid, results
from flash_ladder.tools.bench import Summary, file_of
from flash_ladder.tools.results import Record

RESULTS = Path(__file__).parents[3] / "walkthroughs/results"
"""Only a checkout has this folder."""
STALE = " (stale)"


def own_speeds() -> dict[Stage, Record]:
    """Each stage's record of the cases that it was written for."""
    files = {file: results.read(RESULTS / file) for file in results.SPEEDS}
    found = {s: files[file_of(grid.groups_for(s)[0])].get(s.name) for s in ladder.STAGES.values()}
    return {stage: record for stage, record in found.items() if record}


def headline(stage: Stage, record: Record) -> tuple[str, Summary] | None:
    """A stage's mean with its unit, over the cases that it was written for."""
    if (summary := Summary.of(stage, record["tflops"], grid.groups_for(stage))) is None:
        return None
    return in_own_unit(stage, summary.tflops), summary


def in_words() -> dict[Stage, str]:
    """Such as "647 TFLOP/s on H200", for each stage that has a speed."""
    return {
        stage: f"{found[0]} on {card(record)}{staleness(stage, record)}"
        for stage, record in own_speeds().items()
        if (found := headline(stage, record))
    }


def in_own_unit(stage: Stage, tflops: float) -> str:
    unit = grid.unit_of(grid.first_for(stage).name)
    return f"{tflops * unit:,.0f} {'TFLOP/s' if unit == 1 else 'GB/s'}"


def card(record: Record) -> str:
    return record["machine"]["card"].removeprefix("NVIDIA ").split()[0]


def staleness(stage: Stage, record: Record) -> str:
    return STALE * results.is_stale(stage.name, record)
