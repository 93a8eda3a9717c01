"""How often pg.equivalence gives each verdict, on autocorrelated runs of known distributions."""

from tests.simulated_runs import (
    AUTOCORRELATION,
    CHAINS,
    ESS,
    OTHER_SHAPES,
    TARGETED,
    count_verdicts,
)


def main(repeats: int = 300) -> None:
    print(
        f"Verdicts on pairs of runs, each of {CHAINS} AR(1) chains with "
        f"autocorrelation {AUTOCORRELATION} and an ESS of {ESS:,}.\n"
    )
    print("| Runs | Parameters | Pairs | Equivalent | Inconclusive | Different |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, (sizes, *changes) in (TARGETED | OTHER_SHAPES).items():
        pair_count = repeats if name in TARGETED else repeats // 3
        for size in sizes:
            counts = count_verdicts(size, *changes, pair_count)
            percentages = (
                f"{counts[v] / pair_count:.1%}" for v in ("equivalent", "inconclusive", "different")
            )
            print(f"| {name} | {size} | {pair_count} | {' | '.join(percentages)} |", flush=True)


if __name__ == "__main__":
    main()
